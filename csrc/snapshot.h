// Tells whether any of many dicts and lists has changed, sooner than Python could look at one.
// A snapshot is a plain list, so the garbage collector sees all that it holds.
#pragma once

#include <pybind11/pybind11.h>

namespace fxq {

// Calls see(object) for each key, value and item, and then for their container.
template <typename See>
void walk(const pybind11::list& containers, See see) {
  for (const pybind11::handle container : containers) {
    if (PyDict_Check(container.ptr())) {
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(container.ptr(), &at, &key, &value);)
        see(key), see(value);
    } else if (PyList_Check(container.ptr())) {
      for (Py_ssize_t at = 0; at < PyList_GET_SIZE(container.ptr()); ++at) {
        see(PyList_GET_ITEM(container.ptr(), at));
      }
    } else {
      throw pybind11::type_error("a snapshot is of dicts and lists");
    }
    see(container.ptr());
  }
}

inline pybind11::list snapshot(const pybind11::list& containers) {
  pybind11::list seen;
  walk(containers, [&](PyObject* object) { seen.append(pybind11::handle(object)); });
  return seen;
}

inline bool matches(const pybind11::list& containers, const pybind11::list& seen) {
  const Py_ssize_t size = PyList_GET_SIZE(seen.ptr());
  Py_ssize_t at = 0;
  bool same = true;
  walk(containers, [&](PyObject* object) {
    same = same && at < size && PyList_GET_ITEM(seen.ptr(), at++) == object;
  });
  return same && at == size;
}

}  // namespace fxq
