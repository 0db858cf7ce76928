// Tells whether any of many dicts and lists has changed, sooner than Python could look at one.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "python/watch.h"

namespace fxq {

// Calls see(object) for each key, value and item, and then for their container. A class holds its
// `forward` and `__call__`, and any other object its class.
template <typename See>
void walk(const std::vector<PyObject*>& containers, See see) {
  for (const pybind11::handle container : containers) {
    if (PyDict_Check(container.ptr())) {
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(container.ptr(), &at, &key, &value);)
        see(key), see(value);
    } else if (PyList_Check(container.ptr())) {
      for (Py_ssize_t at = 0; at < PyList_GET_SIZE(container.ptr()); ++at) {
        see(PyList_GET_ITEM(container.ptr(), at));
      }
    } else if (PyAnySet_Check(container.ptr())) {
      for (const pybind11::handle item : container) see(item.ptr());
    } else if (PyType_Check(container.ptr())) {
      static PyObject* const names[] = {PyUnicode_InternFromString("forward"),
                                        PyUnicode_InternFromString("__call__")};
      for (PyObject* name : names) see(container.attr(name).ptr());
    } else {
      see(reinterpret_cast<PyObject*>(Py_TYPE(container.ptr())));
    }
    see(container.ptr());
  }
}

// It owns no reference, since the garbage collector could not see one. Its caller keeps `held`.
class Snapshot {
 public:
  // Fills `held` with the containers and all that is in them.
  Snapshot(const pybind11::list& containers, pybind11::list held) {
    for (const pybind11::handle container : containers) {
      (PyDict_Check(container.ptr()) ? dicts_ : lists_).containers.push_back(container.ptr());
    }
    for (Group* group : {&dicts_, &lists_}) {
      walk(group->containers, [&](PyObject* object) {
        held.append(pybind11::handle(object));
        group->seen.push_back(object);
      });
    }
    watch_dicts();
  }

  // Whether the containers hold the very objects that they did.
  bool matches() {
    if (!lists_.matches()) return false;
    if (writes_.is_unchanged()) return true;
    return dicts_.matches() && (watch_dicts(), true);
  }

 private:
  struct Group {
    std::vector<PyObject*> containers, seen;

    bool matches() const {
      size_t at = 0;
      bool same = true;
      walk(containers,
           [&](PyObject* object) { same = same && at < seen.size() && seen[at++] == object; });
      return same && at == seen.size();
    }
  };

  void watch_dicts() {
    writes_.clear();
    for (PyObject* dict : dicts_.containers) writes_.add_version_of(dict);
  }

  Group dicts_, lists_;
  Watch writes_;
};

}  // namespace fxq
