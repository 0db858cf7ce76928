// The activations that are no clamp. ops/definitions.py has the same steps in order.
#pragma once

#include "kernels/simd/simd.h"

namespace fxq::kernels::FXQ_ISA {

template <typename... Terms>
FXQ_INLINE inline F32 polynomial(F32 x, float highest, Terms... rest) {
  F32 sum = splat(highest);
  ((sum = sum * x + rest), ...);
  return sum;
}

// By a rational fit to the normal distribution.
FXQ_INLINE inline F32 gelu(F32 x) {
  const F32 reach = splat(5.5f);
  const F32 kept = x < -reach ? -reach : x;  // not max(), so that NaN passes through
  const F32 near = min(kept, reach), square = near * near;
  const F32 above = polynomial(square, 1.11910765e-10f, -2.2320839e-8f, 3.3265633e-6f,
                               1.7665046e-4f, 4.546372e-3f, 3.6492057e-2f, 0.398942f);
  const F32 below =
      polynomial(square, 6.4588916e-5f, 1.8651655e-3f, 2.9424222e-2f, 0.25813523f, 1.0f);
  return kept * (near * above / below + 0.5f);
}

// For finite values. The exponential is a power of two times a cubic, which is ample for 8 bits.
FXQ_INLINE inline F32 silu(F32 x) {
  const F32 power = min(max(x * -1.442695f, splat(-100.0f)), splat(100.0f));
  const F32 shifted = power + kRoundingShift, rest = power - (shifted - kRoundingShift);
  const F32 fraction = polynomial(rest, 0.05517167f, 0.24261113f, 0.69326097f, 0.99992806f);
  return x / ((F32)((U32)fraction + ((U32)shifted << 23)) + 1.0f);
}

// For finite values.
FXQ_INLINE inline F32 hardswish(F32 x) {
  return x * min(max(x * 0.16666667f + 0.5f, F32{}), splat(1.0f));
}

template <Curve kCurve>
FXQ_INLINE inline F32 curve(F32 x) {
  return kCurve == kSilu ? silu(x) : kCurve == kHardswish ? hardswish(x) : gelu(x);
}

}  // namespace fxq::kernels::FXQ_ISA
