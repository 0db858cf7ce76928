// The types that all kinds of kernel take.
#pragma once

#include <cstdint>

namespace fxq::kernels {

using std::int16_t;
using std::int32_t;
using std::int64_t;
using std::int8_t;
using std::uint16_t;
using std::uint32_t;
using std::uint8_t;

// Indexes the per-type entries of `Kernels`. Every type is rounded to float32 as it is loaded.
enum FloatType { kFloat32, kFloat64, kBFloat16, kFloat16, kFloatTypes };

// The finite values seen so far; min > max when there are none.
struct Range {
  float min = __builtin_inff();
  float max = -__builtin_inff();
  int64_t skipped = 0;  // NaN and infinity
};

// x falls in bin trunc(x * inverse_width) - first. Anything else falls in the extra bin `count`.
struct Bins {
  float inverse_width;
  int32_t first;
  int32_t count;
};
// Each bin has several adjacent counters, so that a run of equal values (half of a ReLU's output is
// zero) does not wait on one memory location.
inline constexpr int kCountersPerBin = 4;

// Where a rounded value lands: clamp(round_half_even(v) + zero_point, min, max).
struct Target {
  int32_t zero_point;
  int32_t min;
  int32_t max;
};

// An 8-bit operand stands for float32(q - zero_point) * multiplier.
struct Operand {
  const uint8_t* data;
  int32_t zero_point;
  float multiplier;
};

}  // namespace fxq::kernels
