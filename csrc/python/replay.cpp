#include "python/replay.h"

#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

namespace fxq {
namespace {

namespace py = pybind11;
using c10::IValue;

bool has_identity(const Read& read) {
  return read.expectation == Expectation::kObject || read.expectation == Expectation::kTensor;
}

// Builds the objects that templates describe. executor/assembly.py has the same list of forms.
class Builder {
 public:
  Builder(const Found& found, const IValue* values) : found_(found), values_(values) {}

  py::object operator()(PyObject* form) {
    enum { kConstant, kFound, kValue, kCall };
    PyObject* detail = PyTuple_GET_ITEM(form, 1);
    switch (PyLong_AsLong(PyTuple_GET_ITEM(form, 0))) {
      case kConstant:
        return py::reinterpret_borrow<py::object>(detail);
      case kFound:
        return py::reinterpret_borrow<py::object>(found_[int(PyLong_AsLong(detail))]);
      case kValue:
        return object_for(values_[PyLong_AsLong(detail)]);
      default:
        const py::object items = each(PyTuple_GET_ITEM(form, 2));
        return detail == reinterpret_cast<PyObject*>(&PyTuple_Type) ? items
                                                                    : py::handle(detail)(items);
    }
  }

  py::tuple each(PyObject* forms) {
    py::tuple items(PyTuple_GET_SIZE(forms));
    for (size_t i = 0; i < items.size(); ++i) items[i] = (*this)(PyTuple_GET_ITEM(forms, i));
    return items;
  }

 private:
  static py::object object_for(const IValue& value) {
    if (value.isInt()) return py::int_(value.toInt());
    if (value.isDouble()) return py::float_(value.toDouble());
    PyObject* tensor = THPVariable_Wrap(value.toTensor());
    if (!tensor) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(tensor);
  }

  const Found& found_;
  const IValue* values_;
};

// Each is a list and an item to append, or a dict, a key and a value.
void apply(const py::tuple& writes) {
  for (const py::handle write : writes) {
    PyObject** parts = PySequence_Fast_ITEMS(write.ptr());
    // Writing what is there already would only make those who watch the dict look again.
    if (PyTuple_GET_SIZE(write.ptr()) == 3 && PyDict_GetItem(parts[0], parts[1]) == parts[2])
      continue;
    const int status = PyTuple_GET_SIZE(write.ptr()) == 2
                           ? PyList_Append(parts[0], parts[1])
                           : PyObject_SetItem(parts[0], parts[1], parts[2]);
    if (status < 0) throw py::error_already_set();
  }
}

}  // namespace

IValue constant_from(const py::handle& value) {
  PyObject* object = value.ptr();
  if (value.is_none()) return {};
  if (PyBool_Check(object)) return object == Py_True;
  if (PyLong_Check(object)) return value.cast<int64_t>();
  if (PyFloat_Check(object)) return value.cast<double>();
  if (PyUnicode_Check(object)) return value.cast<std::string>();
  if (THPDtype_Check(object)) return reinterpret_cast<THPDtype*>(object)->scalar_type;
  if (THPLayout_Check(object)) return reinterpret_cast<THPLayout*>(object)->layout;
  if (THPDevice_Check(object)) return reinterpret_cast<THPDevice*>(object)->device;
  if (THPMemoryFormat_Check(object))
    return reinterpret_cast<THPMemoryFormat*>(object)->memory_format;
  if (THPVariable_Check(object)) return THPVariable_Unpack(object);
  c10::List<int64_t> list;
  for (const py::handle item : value) list.push_back(item.cast<int64_t>());
  return list;
}

Recording::Recording(const py::list& static_reads, const py::list& dynamic_reads,
                     std::vector<int> given, const ops::Program* steps, const py::tuple& effects,
                     const py::tuple& returned)
    : inputs(std::move(given)), program(steps), writes(effects.ptr()), result(returned.ptr()) {
  for (const py::handle fields : static_reads) statics.emplace_back(fields);
  for (const py::handle fields : dynamic_reads) dynamics.emplace_back(fields);
}

Binding::Binding(const Recording& recording, const py::handle& module, py::list held)
    : recording_(recording) {
  holds_ = std::ranges::all_of(recording.statics,
                               [&](const Read& read) { return add(read, module.ptr(), held); });
  // What were two objects in the recording must not be one, or `is` and writes would differ.
  std::ranges::sort(objects_);
  holds_ = holds_ && std::ranges::adjacent_find(objects_) == objects_.end();
}

bool Binding::add(const Read& read, PyObject* module, py::list& held) {
  const Found found{statics_.data(), nullptr};
  py::object value = perform(read, found, &module);
  if (read.access == Access::kAssumption && value) {
    // It gives its verdict, and then the containers and the tensors that this rests on.
    held.append(value);
    for (const py::handle container : value[py::int_(1)]) watch_.add(container.ptr());
    assumed_.push_back(value[py::int_(2)].cast<const ops::TensorWatch*>());
    value = value[py::int_(0)];
  } else if (read.access != Access::kGiven && read.access != Access::kConstant) {
    watch_.add(found[read.parent]);
  }
  if (!is_as_expected(read, value.ptr(), found)) return false;
  if (value) held.append(value);
  if (has_identity(read)) objects_.push_back(value.ptr());
  if (read.expectation == Expectation::kObject) watch_.add_class_of(value.ptr());
  if (read.access == Access::kVars) watch_.add_vars_of(found[read.parent]);
  if (read.expectation == Expectation::kTensor || read.expectation == Expectation::kOtherTensor)
    tensors_.push_back(statics_.size());
  statics_.push_back(value.ptr());
  return true;
}

bool Binding::is_current() const {
  const auto is_alike = [&](size_t i) {
    return is_as_expected(recording_.statics[i], statics_[i], {});
  };
  // The weights have swept all this from the cache, so it is fetched for many tensors at a time.
  for (const size_t i : tensors_) __builtin_prefetch(statics_[i]);
  for (const size_t i : tensors_) {
    const auto* fields =
        reinterpret_cast<const char*>(THPVariable_Unpack(statics_[i]).unsafeGetTensorImpl());
    for (size_t at = 0; at < sizeof(c10::TensorImpl); at += 64) __builtin_prefetch(fields + at);
  }
  for (const size_t i : tensors_) {
    __builtin_prefetch(THPVariable_Unpack(statics_[i])
                           .unsafeGetTensorImpl()
                           ->unsafe_storage()
                           .unsafeGetStorageImpl());
  }
  return watch_.is_unchanged() && std::ranges::all_of(tensors_, is_alike) &&
         std::ranges::all_of(assumed_, &ops::TensorWatch::is_unchanged);
}

bool Binding::read_all(PyObject* const* given, std::vector<py::object>& dynamics) const {
  const Found found{statics_.data(), dynamics.data()};
  c10::SmallVector<PyObject*, 32> objects;
  for (size_t i = 0; i < dynamics.size(); ++i) {
    const Read& read = recording_.dynamics[i];
    PyObject* value = (dynamics[i] = perform(read, found, given)).ptr();
    if (!is_as_expected(read, value, found)) return false;
    if (!has_identity(read)) continue;
    if (std::ranges::count(objects, value) || std::ranges::binary_search(objects_, value))
      return false;
    objects.push_back(value);
  }
  return true;
}

py::object Binding::run(const py::tuple& args, const py::dict& kwargs) const {
  const auto missed = [](int why) { return py::int_(why); };
  if (is_watched() || is_autocasting()) return missed(kForPython);
  if (!is_current()) return missed(kStale);
  std::vector<py::object> dynamics(recording_.dynamics.size());
  PyObject* const given[] = {nullptr, args.ptr(), kwargs.ptr()};
  if (!read_all(given, dynamics)) return missed(kUnlike);
  if (!recording_.program) return missed(kForPython);

  const Found found{statics_.data(), dynamics.data()};
  std::vector<IValue> values(recording_.program->size());
  for (size_t i = 0; i < recording_.inputs.size(); ++i) {
    PyObject* input = found[recording_.inputs[i]];
    values[i] = PyLong_CheckExact(input) ? IValue(int64_t{PyLong_AsLong(input)})
                                         : THPVariable_Unpack(input);
  }
  const ops::Outcome outcome = [&] {
    const py::gil_scoped_release unlocked;
    return recording_.program->run(values.data());
  }();
  if (outcome != ops::Outcome::kDone) return missed(int(outcome));
  Builder build(found, values.data());
  py::object result = build.each(recording_.result);
  apply(build.each(recording_.writes));
  return result;
}

}  // namespace fxq
