// The parameters of the kernels that round and stay in float.
#pragma once

#include "kernels/basics.h"

namespace fxq::kernels {

// A fake quantizer's qparams: y = clamp(round_half_even(x * inverse), low, high) * scale, and NaN
// for NaN. A scale of zero stands for no rounding, and leaves x as it is.
struct Steps {
  const float* scale;
  const float* inverse;
  const float* low;
  const float* high;
  bool vary;  // the arrays hold a value for each element, and not one for all
};

// Bit i % 8 of a mask's byte i / 8 belongs to element i. Spare bits of the last byte are zero.
inline constexpr int kMaskBits = 8;

// Values to clamp to [min, max], which is the activation, and then to round. A value's gradient
// passes if it lies strictly within those two, and it is not clipped.
struct Rounding {
  const void* x;
  int64_t n;
  float min;
  float max;
  Steps steps;
};

// One output's weights, to round to 4 bits in groups whose size is a multiple of 8.
struct GroupRounding {
  const void* x;
  void* y;
  int64_t n;
  int64_t group_size;
  bool symmetric;
  const float* smoothing;   // null, or what divides each weight first and multiplies it afterwards
  const float* scale;       // for each group, or null for those that cover it
  const float* zero_point;  // given with `scale`
};

// A result that would not stay in the cache can bypass it, which saves reading its lines first. It
// must then be float32 on a 32-byte boundary, and the caller must fence.
struct Output {
  void* data;
  bool bypasses_cache;
};

}  // namespace fxq::kernels
