#include "python/gate.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

namespace fxq {

bool Gate::is_plain(PyObject* argument) const {
  if (!THPVariable_CheckExact(argument)) {
    return argument == Py_None || PyLong_Check(argument) || PyFloat_Check(argument);
  }
  const at::Tensor& x = THPVariable_Unpack(argument);
  const bool wants_gradient = is_converted_ && x.requires_grad() && c10::GradMode::is_enabled();
  return !wants_gradient && !x._fw_grad(0).defined();
}

bool Gate::admits(const pybind11::tuple& args, const pybind11::dict& kwargs) const {
  // Dispatch modes, the tracer and function transforms each add a key.
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const bool is_watched = (keys.included_ | c10::default_included_set) != c10::default_included_set;
  const bool is_autocasting = !keys.excluded_.has(c10::DispatchKey::AutocastCPU);
  if (is_watched || at::impl::torch_function_mode_enabled() || (is_converted_ && is_autocasting)) {
    return false;
  }
  for (const pybind11::handle argument : args) {
    if (!is_plain(argument.ptr())) return false;
  }
  for (const auto& item : kwargs) {
    if (!is_plain(item.second.ptr())) return false;
  }
  return std::ranges::all_of(snapshots_, &Snapshot::matches) && tensors_->is_unchanged();
}

}  // namespace fxq
