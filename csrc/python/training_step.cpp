// With small batches a step is bound by the host, and Python would take three times the op's time.
#include "python/training_step.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/python_variable.h>

#include "ops/checks.h"

namespace fxq {
namespace {

namespace py = pybind11;
using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Axis = std::optional<int64_t>;
using Rate = std::optional<double>;

constexpr Py_ssize_t kRemembered = 16;  // as in observers/recomputing.py

#define FXQ_ITEM(dict, name)                                       \
  [](PyObject* table) {                                            \
    static PyObject* const key = PyUnicode_InternFromString(name); \
    return table ? PyDict_GetItem(table, key) : nullptr;           \
  }(dict)

// Borrowed, since the object keeps it.
PyObject* attributes_of(PyObject* object) {
  PyObject* const dict = PyObject_GenericGetDict(object, nullptr);
  if (!dict) throw py::error_already_set();
  Py_DECREF(dict);
  return dict;
}

const Tensor* plain(PyObject* object) {
  return object && THPVariable_CheckExact(object) ? &THPVariable_Unpack(object) : nullptr;
}

bool is_set(PyObject* value) { return value && value != Py_None && value != Py_False; }

template <typename T>
std::optional<T> optional(PyObject* value) {
  return value && value != Py_None ? std::optional(py::cast<T>(value)) : std::nullopt;
}

template <typename Signature>
auto find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

struct Observer {
  explicit Observer(PyObject* module) : attributes(attributes_of(module)) {
    PyObject* const buffers = FXQ_ITEM(attributes, "_buffers");
    min = plain(FXQ_ITEM(buffers, "min_val")), max = plain(FXQ_ITEM(buffers, "max_val"));
    seen = plain(FXQ_ITEM(buffers, "seen")), skipped = plain(FXQ_ITEM(buffers, "skipped"));
    axis = optional<int64_t>(FXQ_ITEM(attributes, "ch_axis"));
    rate = optional<double>(FXQ_ITEM(attributes, "averaging_constant"));
  }

  bool is_ready_for(const Tensor& x) const {
    const bool fits =
        !axis || (min && -x.dim() <= *axis && *axis < x.dim() && x.size(*axis) == min->numel());
    return min && max && seen && skipped && fits && min->device() == x.device() &&
           !is_set(FXQ_ITEM(attributes, "peaks"));
  }

  PyObject* attributes;
  const Tensor *min, *max, *seen, *skipped;
  Axis axis;
  Rate rate;
};

void observe(const Tensor& x, const Observer& observer, const Tensor& observing) {
  static const auto op =
      find_op<void(const Tensor&, const Tensor&, const Tensor&, const Tensor&, Axis, Rate,
                   const OptionalTensor&, const OptionalTensor&)>("fxq::observe_min_max");
  const py::gil_scoped_release unlocked;
  op.call(x, *observer.min, *observer.max, *observer.skipped, observer.axis, observer.rate,
          *observer.seen, observing);
}

struct Rounded {
  Tensor y, qparams;
};

Rounded observe_and_round(const Tensor& x, const Tensor* residual, std::string_view activation,
                          const Observer& observer, const Tensor& observing,
                          const Tensor& rounding) {
  static const auto op = find_op<std::tuple<Tensor, Tensor, Tensor>(
      const Tensor&, const Tensor&, const Tensor&, const Tensor&, const Tensor&,
      const OptionalTensor&, const Tensor&, const OptionalTensor&, Axis, Rate, int64_t, int64_t,
      bool, double, std::string_view, const OptionalTensor&)>("fxq::observe_fake_quantize");
  PyObject* const settings = observer.attributes;
  const auto first = py::cast<int64_t>(FXQ_ITEM(settings, "quant_min"));
  const auto last = py::cast<int64_t>(FXQ_ITEM(settings, "quant_max"));
  const auto scheme = py::cast<std::string_view>(FXQ_ITEM(settings, "qscheme"));
  const auto least_scale = py::cast<double>(FXQ_ITEM(settings, "eps"));
  const py::gil_scoped_release unlocked;
  auto [y, mask, qparams] = op.call(
      x, *observer.min, *observer.max, *observer.seen, *observer.skipped, observing, rounding, {},
      observer.axis, observer.rate, first, last, scheme.ends_with("symmetric"), least_scale,
      activation, residual ? OptionalTensor(*residual) : std::nullopt);
  return {std::move(y), std::move(qparams)};
}

py::object wrapped(const Tensor& x) {
  PyObject* const object = THPVariable_Wrap(x);
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

void remember(PyObject* memory, int64_t when, const Tensor& qparams) {
  if (PyList_GET_SIZE(memory) >= kRemembered) PyList_SetSlice(memory, 0, 1, nullptr);
  py::reinterpret_borrow<py::list>(memory).append(py::make_tuple(when, wrapped(qparams)));
}

bool are_alike(const Tensor& a, const Tensor* b) {
  return b && a.sizes() == b->sizes() && a.dtype() == b->dtype() && a.device() == b->device();
}

py::object step(PyObject* module, PyObject* input, std::string_view activation, PyObject* stock) {
  PyObject* const attributes = attributes_of(module);
  if (FXQ_ITEM(attributes, "training") != Py_True || is_set(FXQ_ITEM(attributes, "calibrating")) ||
      torch::autograd::get_current_graph_task_id() != -1) {
    return py::none();
  }
  const bool is_sum = PyTuple_CheckExact(input) && PyTuple_GET_SIZE(input) == 2;
  const Tensor* const x = plain(is_sum ? PyTuple_GET_ITEM(input, 0) : input);
  const Tensor* const residual = is_sum ? plain(PyTuple_GET_ITEM(input, 1)) : nullptr;
  if (!x || !x->numel() || !x->is_floating_point() || (is_sum && !are_alike(*x, residual))) {
    return py::none();
  }
  PyObject* const children = FXQ_ITEM(attributes, "_modules");
  PyObject* const buffers = FXQ_ITEM(attributes, "_buffers");
  PyObject* const child = FXQ_ITEM(children, "activation_post_process");
  const Tensor* const observing = plain(FXQ_ITEM(buffers, "observer_enabled"));
  const Tensor* const rounding = plain(FXQ_ITEM(buffers, "fake_quant_enabled"));
  // Any other child or buffer, such as a step's range or smoothing factors, needs Python.
  if (!child || !observing || observing->device() != x->device() || PyDict_Size(children) != 1 ||
      PyDict_Size(buffers) != (rounding ? 2 : 1) ||
      PySequence_Contains(stock, reinterpret_cast<PyObject*>(Py_TYPE(child))) != 1) {
    return py::none();
  }
  const Observer observer(child);
  if (!observer.is_ready_for(*x)) return py::none();
  if (!rounding) {
    if (is_sum) return py::none();
    observe(*x, observer, *observing);
    return py::reinterpret_borrow<py::object>(input);
  }
  const int64_t now = int64_t(at::sequence_number::peek()) - !c10::GradMode::is_enabled();
  const Rounded result =
      observe_and_round(*x, residual, activation, observer, *observing, *rounding);
  PyObject* const memory = FXQ_ITEM(attributes, "_grids");
  if (memory && PyList_Check(memory)) remember(memory, now, result.qparams);
  return wrapped(result.y);
}

}  // namespace

PyObject* training_step(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 3 || count == 4, "training_step takes 3 or 4 arguments");
  const auto activation = count == 4 ? py::cast<std::string_view>(arguments[3]) : "none";
  py::object result = step(arguments[1], arguments[2], activation, arguments[0]);
  static PyObject* const otherwise = PyUnicode_InternFromString("forward");
  return result.is_none() ? PyObject_VectorcallMethod(otherwise, arguments + 1, count - 1, nullptr)
                          : result.release().ptr();
  END_HANDLE_TH_ERRORS
}

}  // namespace fxq
