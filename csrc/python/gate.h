// Tells in one call whether a graph may run as it last did, with none of the checks in Python.
#pragma once

#include <vector>

#include "ops/writes.h"
#include "python/snapshot.h"

namespace fxq {

// Its caller keeps what it is made of.
class Gate {
 public:
  Gate(std::vector<Snapshot*> snapshots, const ops::TensorWatch* tensors, bool is_converted)
      : snapshots_(std::move(snapshots)), tensors_(tensors), is_converted_(is_converted) {}

  bool admits(const pybind11::tuple& args, const pybind11::dict& kwargs) const;

 private:
  bool is_plain(PyObject* argument) const;

  std::vector<Snapshot*> snapshots_;
  const ops::TensorWatch* tensors_;
  bool is_converted_;
};

}  // namespace fxq
