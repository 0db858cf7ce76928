// Repeats what a recorded forward read from Python's objects, and checks that it finds the same.
#pragma once

#include <ATen/core/Tensor.h>
#include <pybind11/pybind11.h>

#include <vector>

namespace fxq {

// executor/trace.py has the same two lists, and says what each entry means.
enum class Access {
  kGiven,
  kConstant,
  kItem,
  kIndex,
  kVars,
  kAttribute,
  kClassAttribute,
  kType,
  kLength,
  kKeys,
  kCall,
  kAssumption,
  kReferences
};
enum class Expectation {
  kAnything,
  kAbsent,
  kIdentical,
  kEqual,
  kInstance,
  kObject,
  kSame,
  kInt,
  kTensor,
  kOtherTensor
};

// Static reads start from the module, and hold until something is written to. Static read i has
// the number ~i. The others are repeated on each call.
struct Read {
  explicit Read(const pybind11::handle& fields);

  Access access;
  int parent;
  PyObject* key;
  std::optional<int> key_read;  // in place of `key`
  Expectation expectation;
  PyObject* expected;
  int number;  // the read that is the same, or a tensor's rank
  at::ScalarType dtype = at::kFloat;
};

// What reads have found, with null for what is absent.
struct Found {
  PyObject* operator[](int number) const {
    return number < 0 ? statics[~number] : dynamics[number].ptr();
  }

  PyObject* const* statics;
  const pybind11::object* dynamics;
};

// Null if there is no such thing.
pybind11::object perform(const Read& read, const Found& found, PyObject* const* given);

bool is_as_expected(const Read& read, PyObject* value, const Found& found);

// Dense, on the CPU, and in no need of a gradient.
bool is_plain(const at::Tensor& x);

// Whether a tracer, a mode, a function transform or forward AD is on, which must see each op.
bool is_watched();
bool is_autocasting();

}  // namespace fxq
