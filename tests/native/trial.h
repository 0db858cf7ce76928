// One run of one test case on one kernel table: the memory that it is lent, and what it leaves.
#pragma once

#include <algorithm>
#include <cstddef>
#include <set>
#include <string>
#include <type_traits>
#include <vector>

#include "kernels/kernels.h"

namespace fxq::tests {

using namespace kernels;

// The address of each table entry that some trial has called.
using Entries = std::set<const void*>;

struct Shape {
  int64_t rows;
  int64_t columns;
  int64_t stride;

  // The last row has no padding, as in a tile at the end of a tensor.
  int64_t size() const { return rows ? (rows - 1) * stride + columns : 0; }
};

// Trials share their input memory, so a trial's inputs last only until the next one starts.
class Trial {
 public:
  Trial(const Kernels& table, Entries& called) : table(table), called_(called) {}

  const Kernels& table;

  // Calls an entry of `table`. Going through here is what counts the entry as tested.
  template <typename Result, typename... Parameters>
  Result call(Result (*const& entry)(Parameters...),
              std::type_identity_t<Parameters>... arguments) {
    called_.insert(&entry);
    return entry(arguments...);
  }

  // A copy of `values` that ends at an unreadable page, so that reading too far crashes.
  template <typename T>
  const T* input(const std::vector<T>& values) {
    return static_cast<const T*>(fenced_copy(values.data(), values.size() * sizeof(T)));
  }

  // Memory that must end up the same on every table. Nothing before it, after it or between its
  // rows may be written.
  template <typename T>
  T* output(Shape shape) {
    return static_cast<T*>(add_output(shape, sizeof(T), std::is_same_v<T, float>));
  }
  template <typename T>
  T* output(int64_t n) {
    return output<T>({1, n, n});
  }

  // The same, for an argument that a kernel reads as well as writes.
  template <typename T>
  T* output_from(const std::vector<T>& values) {
    T* copy = output<T>(values.size());
    std::copy(values.begin(), values.end(), copy);
    return copy;
  }

  template <typename T>
  void record(T value) {
    *output<T>(1) = value;
  }

  void expect(bool holds, const char* otherwise) {
    if (!holds && complaint_.empty()) complaint_ = otherwise;
  }

  // Empty if this trial kept to its memory, met its expectations and agrees with `reference`.
  std::string fault(const Trial& reference) const;

 private:
  struct Output {
    Shape shape;
    int64_t element_size;
    bool is_float;
    std::vector<uint8_t> memory;

    bool is_fenced_in() const;
    std::string difference(const Output& reference) const;
  };

  const void* fenced_copy(const void* data, std::size_t bytes);
  void* add_output(Shape shape, int64_t element_size, bool is_float);

  Entries& called_;
  std::size_t inputs_ = 0;
  std::vector<Output> outputs_;
  std::string complaint_;
};

}  // namespace fxq::tests
