#include "python/reads.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/csrc/autograd/python_variable.h>

#include <bit>

namespace fxq {
namespace {

namespace py = pybind11;

py::object borrowed(PyObject* object) { return py::reinterpret_borrow<py::object>(object); }

py::object stolen(PyObject* object) {
  if (!object) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
    PyErr_Clear();
  }
  return py::reinterpret_steal<py::object>(object);
}

py::object item_at(PyObject* sequence, PyObject* key) {
  const Py_ssize_t size = PySequence_Fast_GET_SIZE(sequence), given = PyLong_AsSsize_t(key);
  const Py_ssize_t index = given < 0 ? given + size : given;
  return borrowed(0 <= index && index < size ? PySequence_Fast_GET_ITEM(sequence, index) : nullptr);
}

bool is_equal(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_Check(a)) {  // which tells the two zeros apart, and lets NaN equal itself
    return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(a)) ==
           std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(b));
  }
  return py::handle(a).equal(py::handle(b));
}

bool is_small_int(PyObject* value) {
  int overflow = 0;
  if (!PyLong_CheckExact(value)) return false;
  const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
  return !overflow && number == int32_t(number);
}

}  // namespace

Read::Read(const py::handle& fields)
    : access(Access(fields[py::int_(0)].cast<int>())),
      parent(fields[py::int_(1)].cast<int>()),
      key(fields[py::int_(2)].ptr()),
      key_read(fields[py::int_(3)].cast<std::optional<int>>()),
      expectation(Expectation(fields[py::int_(4)].cast<int>())),
      expected(fields[py::int_(5)].ptr()),
      number(fields[py::int_(6)].cast<int>()) {
  if (THPDtype_Check(expected)) dtype = reinterpret_cast<THPDtype*>(expected)->scalar_type;
}

py::object perform(const Read& read, const Found& found, PyObject* const* given) {
  if (read.access == Access::kGiven) return borrowed(given[read.parent]);
  if (read.access == Access::kConstant) return borrowed(read.key);
  // An earlier read has checked the parent's type.
  PyObject *parent = found[read.parent], *key = read.key_read ? found[*read.key_read] : read.key;
  switch (read.access) {
    case Access::kItem:
      return borrowed(PyDict_GetItem(parent, key));
    case Access::kIndex:
      return item_at(parent, key);
    case Access::kVars:
      return stolen(PyObject_GenericGetDict(parent, nullptr));
    case Access::kAttribute:
      return stolen(PyType_Check(parent) ? PyObject_GetAttr(parent, key)
                                         : PyObject_GenericGetAttr(parent, key));
    case Access::kClassAttribute:
      return borrowed(_PyType_Lookup(reinterpret_cast<PyTypeObject*>(parent), key));
    case Access::kType:
      return borrowed(reinterpret_cast<PyObject*>(Py_TYPE(parent)));
    case Access::kLength:
      return py::int_(PyDict_Check(parent) ? PyDict_GET_SIZE(parent)
                                           : PySequence_Fast_GET_SIZE(parent));
    case Access::kKeys:
      return stolen(PyAnySet_Check(parent) ? PyFrozenSet_New(parent) : PySequence_Tuple(parent));
    case Access::kCall:
      return stolen(PyObject_Call(parent, key, nullptr));
    case Access::kAssumption:
      return stolen(PyObject_CallOneArg(key, parent));
    default:
      return py::int_(Py_REFCNT(parent));
  }
}

bool is_as_expected(const Read& read, PyObject* value, const Found& found) {
  if (!value) return read.expectation == Expectation::kAbsent;
  switch (read.expectation) {
    case Expectation::kAnything:
      return true;
    case Expectation::kAbsent:
      return false;
    case Expectation::kIdentical:
      return value == read.expected;
    case Expectation::kEqual:
      return is_equal(value, read.expected);
    case Expectation::kInstance:
    case Expectation::kObject:
      return read.expected == Py_None ||
             reinterpret_cast<PyObject*>(Py_TYPE(value)) == read.expected;
    case Expectation::kSame:
      return value == found[read.number];
    case Expectation::kInt:
      return is_small_int(value);
    case Expectation::kTensor: {
      if (!THPVariable_CheckExact(value)) return false;
      const at::Tensor& x = THPVariable_Unpack(value);
      return is_plain(x) && x.scalar_type() == read.dtype && x.dim() == read.number;
    }
    default:
      return THPVariable_CheckExact(value) && !is_plain(THPVariable_Unpack(value));
  }
}

bool is_plain(const at::Tensor& x) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kUsual({DispatchKey::CPU, DispatchKey::ADInplaceOrView,
                                        DispatchKey::AutogradCPU, DispatchKey::AutocastCPU});
  return kUsual.isSupersetOf(x.key_set()) && !(c10::GradMode::is_enabled() && x.requires_grad());
}

bool is_watched() {
  // Dispatch modes, the tracer and function transforms each add a key.
  const c10::DispatchKeySet keys = c10::impl::tls_local_dispatch_key_set().included_;
  return (keys | c10::default_included_set) != c10::default_included_set ||
         at::impl::torch_function_mode_enabled() ||
         torch::autograd::ForwardADLevel::try_get_by_idx(0);
}

bool is_autocasting() {
  return !c10::impl::tls_local_dispatch_key_set().excluded_.has(c10::DispatchKey::AutocastCPU);
}

}  // namespace fxq
