// Runs a recorded forward: its reads, then its program, and only then its writes.
//
// Nothing here owns a reference, since the garbage collector could not see one. The caller keeps
// whatever it has passed in.
#pragma once

#include "ops/program.h"
#include "ops/writes.h"
#include "python/reads.h"
#include "python/watch.h"

namespace fxq {

// What any number of modules may share. executor/assembly.py describes the arguments.
struct Recording {
  Recording(const pybind11::list& statics, const pybind11::list& dynamics, std::vector<int> inputs,
            const ops::Program* program, const pybind11::tuple& writes,
            const pybind11::tuple& result);

  std::vector<Read> statics, dynamics;
  std::vector<int> inputs;      // the read that gives each of the program's first values
  const ops::Program* program;  // null if such calls are for Python
  PyObject *writes, *result;
};

// A recording's static reads, as one module answers them.
class Binding {
 public:
  // The first four are `Outcome`'s.
  enum Miss { kUnlike = 1, kDiverged, kRaised, kForPython, kStale };

  // Fills `held` with what it has found.
  Binding(const Recording& recording, const pybind11::handle& module, pybind11::list held);

  bool holds() const { return holds_; }

  // Returns the forward's result in a tuple of one, or else a Miss.
  pybind11::object run(const pybind11::tuple& args, const pybind11::dict& kwargs) const;

 private:
  bool add(const Read& read, PyObject* module, pybind11::list& held);
  bool is_current() const;
  bool read_all(PyObject* const* given, std::vector<pybind11::object>& dynamics) const;

  const Recording& recording_;
  std::vector<PyObject*> statics_, objects_;
  std::vector<size_t> tensors_;  // among the statics. They can change in place
  Watch watch_;
  std::vector<const ops::TensorWatch*> assumed_;
  bool holds_;
};

c10::IValue constant_from(const pybind11::handle& value);

}  // namespace fxq
