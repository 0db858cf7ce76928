// Tells whether any of many dicts and lists has changed, sooner than Python could look at one.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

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

// A number that moves whenever one of some dicts is written to. Reading it touches no entry, which
// matters once a model has swept the cache.
class DictWrites {
 public:
#if PY_VERSION_HEX >= 0x030C0000
  void add(PyObject* dict) {
    static const int watcher = PyDict_AddWatcher([](PyDict_WatchEvent event, auto...) {
      count_ += event != PyDict_EVENT_DEALLOCATED;
      return 0;
    });
    if (watcher < 0 || PyDict_Watch(watcher, dict) < 0) PyErr_Clear(), is_blind_ = true;
  }

  uint64_t now() const { return is_blind_ ? ++count_ : count_; }

 private:
  static inline uint64_t count_ = 0;
  bool is_blind_ = false;  // Python has room for only a few watchers
#else
  void add(PyObject* dict) { dicts_.push_back(reinterpret_cast<PyDictObject*>(dict)); }

  uint64_t now() const {
    uint64_t sum = 0;
    for (const PyDictObject* dict : dicts_) sum += dict->ma_version_tag;
    return sum;
  }

 private:
  std::vector<PyDictObject*> dicts_;
#endif
};

// It owns no reference, since the garbage collector could not see one. Its caller keeps `held`.
class Snapshot {
 public:
  // Fills `held` with the containers and all that is in them.
  Snapshot(const pybind11::list& containers, pybind11::list held) {
    for (const pybind11::handle container : containers) {
      (PyDict_Check(container.ptr()) ? dicts_ : lists_).containers.push_back(container.ptr());
      if (PyDict_Check(container.ptr())) writes_.add(container.ptr());
    }
    for (Group* group : {&dicts_, &lists_}) {
      walk(group->containers, [&](PyObject* object) {
        held.append(pybind11::handle(object));
        group->seen.push_back(object);
      });
    }
    checked_at_ = writes_.now();
  }

  // Whether the containers hold the very objects that they did.
  bool matches() {
    const uint64_t now = writes_.now();
    if (!lists_.matches() || (now != checked_at_ && !dicts_.matches())) return false;
    checked_at_ = now;
    return true;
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

  Group dicts_, lists_;
  DictWrites writes_;
  uint64_t checked_at_;
};

}  // namespace fxq
