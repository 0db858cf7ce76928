// fxq._C. Loading it registers torch.ops.fxq.*, and the rest is bound here.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <string>
#include <vector>

#if defined(__GLIBC__)
#include <malloc.h>
#endif

#include "engines/engine.h"
#include "engines/stored.h"
#include "kernels/dispatch.h"
#include "ops/program.h"
#include "ops/weight_cache.h"
#include "ops/writes.h"
#include "python/gate.h"
#include "python/mapping.h"
#include "python/replay.h"
#include "python/snapshot.h"
#include "python/training_step.h"

namespace {

std::vector<std::string> engines() {
  std::vector<std::string> names;
  for (const auto& engine : fxq::engines::usable()) names.emplace_back(engine.name);
  return names;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto* table : fxq::kernels::supported()) names.emplace_back(table->name);
  return names;
}

// glibc keeps freed blocks of up to 32 MB, as most weights are, for the process's own reuse.
void release_freed_memory() {
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

fxq::ops::Step step_from(const pybind11::handle& fields) {
  auto [op, overload, arguments, results] =
      fields.cast<std::tuple<std::string, std::string, std::vector<int>, std::vector<int>>>();
  return {op, overload, arguments, results};
}

fxq::ops::Program program_from(int values, const pybind11::list& given_constants,
                               const pybind11::list& given_steps,
                               const pybind11::dict& given_undoing, const std::vector<int>& results,
                               bool counts_writes) {
  std::vector<c10::IValue> constants;
  std::vector<fxq::ops::Step> steps;
  std::vector<std::pair<size_t, fxq::ops::Step>> undoing;
  for (const auto value : given_constants) constants.push_back(fxq::constant_from(value));
  for (const auto fields : given_steps) steps.push_back(step_from(fields));
  for (const auto [index, fields] : given_undoing)
    undoing.emplace_back(index.cast<size_t>(), step_from(fields));
  return {values, std::move(constants), steps, undoing, results, counts_writes};
}

void bind_executor(pybind11::module_& module) {
  namespace py = pybind11;
  py::class_<fxq::ops::Program>(module, "Program").def(py::init(&program_from));
  py::class_<fxq::Recording>(module, "Recording")
      .def(py::init<py::list, py::list, std::vector<int>, const fxq::ops::Program*, py::tuple,
                    py::tuple>());
  py::class_<fxq::Binding>(module, "Binding")
      .def(py::init<const fxq::Recording&, py::handle, py::list>())
      .def("holds", &fxq::Binding::holds)
      .def("run", &fxq::Binding::run);
  module.def("is_plain_tensor", [](py::handle x) {
    return THPVariable_CheckExact(x.ptr()) && fxq::is_plain(THPVariable_Unpack(x.ptr()));
  });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("engines", engines, "The usable engines, best first.");
  module.def("uses_own_kernels", [](std::string_view name) {
    const auto* engine = fxq::engines::find(name);
    return engine && fxq::engines::uses_own_kernels(*engine);
  });
  module.def("instruction_sets", instruction_sets, "The usable instruction sets, best first.");
  module.def("instruction_set", [] { return fxq::kernels::active().name; }, "The one in use.");
  module.def("force_instruction_set", fxq::kernels::force, pybind11::arg("name"),
             "Use this one in the whole process. False if it is not usable here.");
  module.def("forget_packed", fxq::ops::forget_packed, pybind11::arg("storage"),
             "Drop what was packed from the storage at this address.");
  module.def("release_freed_memory", release_freed_memory, "Give it back to the system.");
  module.attr("LARGE_LAYER") = fxq::engines::kLargeLayer;
  module.def("packed_count", fxq::ops::packed_count, "How many live weights have a packed form.");
  module.def("packed_methods", fxq::ops::packed_methods,
             "How the storage at this address is packed.");
  pybind11::class_<fxq::Snapshot>(module, "Snapshot")
      .def(pybind11::init<const pybind11::list&, pybind11::list>())
      .def("matches", &fxq::Snapshot::matches);
  pybind11::class_<fxq::Mapping>(module, "Mapping", pybind11::buffer_protocol())
      .def(pybind11::init<int, int64_t, int64_t>())
      .def_buffer(&fxq::Mapping::buffer)
      .def("release", &fxq::Mapping::release);

  using fxq::ops::TensorWatch;
  pybind11::class_<TensorWatch>(module, "TensorWatch")
      .def(pybind11::init<const std::vector<uintptr_t>&>())
      .def("is_unchanged", &TensorWatch::is_unchanged)
      .def("storages", &TensorWatch::storages);
  pybind11::class_<fxq::Gate>(module, "Gate")
      .def(pybind11::init<std::vector<fxq::Snapshot*>, const TensorWatch*, bool>())
      .def("admits", &fxq::Gate::admits);
  static PyMethodDef plain[] = {
      {"training_step", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(fxq::training_step)),
       METH_FASTCALL, nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), plain) < 0) throw pybind11::error_already_set();
  bind_executor(module);
}
