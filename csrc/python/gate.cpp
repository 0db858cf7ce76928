#include "python/gate.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "python/reads.h"

namespace fxq {

bool Gate::is_plain(PyObject* argument) const {
  if (!THPVariable_CheckExact(argument)) {
    return argument == Py_None || PyLong_Check(argument) || PyFloat_Check(argument);
  }
  const at::Tensor& x = THPVariable_Unpack(argument);
  return !(is_converted_ && x.requires_grad() && c10::GradMode::is_enabled());
}

bool Gate::admits(const pybind11::tuple& args, const pybind11::dict& kwargs) const {
  if (is_watched() || (is_converted_ && is_autocasting())) return false;
  for (const pybind11::handle argument : args) {
    if (!is_plain(argument.ptr())) return false;
  }
  for (const auto& item : kwargs) {
    if (!is_plain(item.second.ptr())) return false;
  }
  return std::ranges::all_of(snapshots_, &Snapshot::matches) && tensors_->is_unchanged();
}

}  // namespace fxq
