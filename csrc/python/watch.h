// Tells whether any of some Python objects has been written to, from a few words of each.
#pragma once

#include <pybind11/pybind11.h>

#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace fxq {

// Its caller keeps the objects alive. It reads no entry of a dict, which matters once a model has
// swept the cache.
class Watch {
 public:
  // Watches what a container, a cell, a function or a class holds.
  void add(PyObject* object) {
    if (!objects_.insert(object).second) return;
    if (PyDict_Check(object)) {
      add_version_of(object);
    } else if (PyList_Check(object)) {
      // The items come after what says that they are still there.
      auto* list = reinterpret_cast<PyListObject*>(object);
      add_fields(list->ob_base.ob_size, list->ob_item);
      for (Py_ssize_t i = 0; i < PyList_GET_SIZE(object); ++i) add_fields(list->ob_item[i]);
    } else if (PyAnySet_Check(object)) {
      auto* set = reinterpret_cast<PySetObject*>(object);
      add_fields(set->mask, set->table);
      for (Py_ssize_t i = 0; i <= set->mask; ++i) add_fields(set->table[i].key);
    } else if (PyCell_Check(object)) {
      add_fields(reinterpret_cast<PyCellObject*>(object)->ob_ref);
    } else if (PyFunction_Check(object)) {
      auto* function = reinterpret_cast<PyFunctionObject*>(object);
      add_fields(function->func_code, function->func_defaults, function->func_kwdefaults);
    } else if (PyType_Check(object)) {
      for (const auto base : pybind11::handle(reinterpret_cast<PyTypeObject*>(object)->tp_mro)) {
        auto* type = reinterpret_cast<PyTypeObject*>(base.ptr());
        if (!PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE)) add(type->tp_dict);
      }
    }
  }

  void add_class_of(PyObject* object) {
    if (!PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_IMMUTABLETYPE)) add_fields(object->ob_type);
  }

  // Which dict holds its attributes.
  void add_vars_of(PyObject* object) {
    if (PyObject** place = _PyObject_GetDictPtr(object)) add_fields(*place);
  }

#if PY_VERSION_HEX >= 0x030C0000
  // Dicts no longer count their writes, but report them.
  void add_version_of(PyObject* dict) {
    static auto* const writes = new std::unordered_map<PyObject*, uintptr_t>;
    static const int watcher =
        PyDict_AddWatcher([](PyDict_WatchEvent event, PyObject* written, PyObject*, PyObject*) {
          if (event == PyDict_EVENT_DEALLOCATED) {
            writes->erase(written);
          } else {
            ++(*writes)[written];
          }
          return 0;
        });
    if (watcher < 0 || PyDict_Watch(watcher, dict) < 0) PyErr_Clear(), is_blind_ = true;
    add_fields((*writes)[dict]);
  }
#else
  void add_version_of(PyObject* dict) {
    add_fields(reinterpret_cast<PyDictObject*>(dict)->ma_version_tag);
  }
#endif

  void clear() { words_.clear(), objects_.clear(); }

  bool is_unchanged() const {
    for (const auto& [place, value] : words_) {
      if (read(place) != value) return false;
    }
    return !is_blind_;
  }

 private:
  static uintptr_t read(const void* place) {
    uintptr_t word;
    std::memcpy(&word, place, sizeof word);
    return word;
  }

  void add_fields(const auto&... fields) {
    static_assert(((sizeof fields == sizeof(uintptr_t)) && ...));
    (words_.emplace_back(&fields, read(&fields)), ...);
  }

  std::vector<std::pair<const void*, uintptr_t>> words_;
  std::unordered_set<PyObject*> objects_;
  bool is_blind_ = false;  // Python has room for only a few watchers
};

}  // namespace fxq
