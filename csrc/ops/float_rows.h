// The rows of a float tensor as float32, whatever its dtype and its strides.
#pragma once

#include "engines/support.h"
#include "kernels/dispatch.h"
#include "ops/checks.h"

namespace fxq::ops {

class FloatRows {
 public:
  // `x` is broadcast to `sizes`, whose last is the length of a row.
  FloatRows(const Check& check, const char* name, const Tensor& x, at::IntArrayRef sizes);

  // Each of these may use `spare`, which has room for `count` values.
  const float* read(int64_t row, int64_t count, float* spare) const {
    if (type_ == kernels::kFloat32) return reinterpret_cast<const float*>(at(row));
    kernels::active().of[type_].widen(at(row), count, spare);
    return spare;
  }

  // Has fill(values) make them. The tensor must be a new one.
  template <typename Fill>
  void write(int64_t row, int64_t count, float* spare, const Fill& fill) const {
    char* to = const_cast<char*>(at(row));
    if (type_ == kernels::kFloat32) return fill(reinterpret_cast<float*>(to));
    fill(spare);
    kernels::active().of[type_].narrow(spare, count, to);
  }

  bool is_float32() const { return type_ == kernels::kFloat32; }
  // Whether each row follows the last, so that several can be taken at once.
  bool is_packed() const { return is_packed_; }

 private:
  const char* at(int64_t row) const;

  kernels::FloatType type_;
  Tensor x_;
  const char* data_;
  c10::SmallVector<std::pair<int64_t, int64_t>, 4>
      axes_;  // sizes and strides in bytes, innermost first
  bool is_packed_;
};

// A new tensor of this shape. Its rows are in the order of those of `x`, as torch's ops leave them.
Tensor empty_with_rows_like(const Tensor& x, int64_t row_length, at::ScalarType dtype);

// Raises what a program takes for a failed check, unless the axes of `x` lie in their own order.
void expect_in_order(const Tensor& x);

// Room for this thread, until it next asks.
float* spare_floats(int64_t count);

}  // namespace fxq::ops
