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

// Takes one step for all the vectors before the next. A CPU cannot look far enough ahead to
// overlap such long chains by itself, and a compiler would put them back in a row.
template <int kCount, typename Step>
FXQ_INLINE inline void in_lockstep(F32 (&values)[kCount], const Step& step) {
  FXQ_UNROLL
  for (int i = 0; i < kCount; ++i) {
    values[i] = step(i);
#if defined(__AVX2__)
    asm volatile("" : "+v"(values[i]));
#endif
  }
}

// For finite values, as relu(x) - |x| / (1 + exp(|x|)). The exponential is the eighth power of a
// quadratic, which takes half the steps of a usual one and leaves the result within 0.0015.
template <int kCount>
FXQ_INLINE inline void silu(F32 (&x)[kCount]) {
  F32 size[kCount], y[kCount];
  in_lockstep(size, [&](int i) FXQ_INLINE { return (F32)((U32)x[i] & 0x7fffffffu); });
  in_lockstep(y, [&](int i) FXQ_INLINE { return size[i] * 0.009943237f + 0.12242493f; });
  in_lockstep(y, [&](int i) FXQ_INLINE { return y[i] * size[i] + 1.0f; });
  FXQ_UNROLL
  for (int turn = 0; turn < 3; ++turn)
    in_lockstep(y, [&](int i) FXQ_INLINE { return y[i] * y[i]; });
  in_lockstep(y, [&](int i) FXQ_INLINE { return size[i] / (y[i] + 1.0f); });
  in_lockstep(x, [&](int i) FXQ_INLINE { return max(x[i], F32{}) - y[i]; });
}

// For finite values.
FXQ_INLINE inline F32 hardswish(F32 x) {
  return x * min(max(x * 0.16666667f + 0.5f, F32{}), splat(1.0f));
}

template <Curve kCurve, int kCount>
FXQ_INLINE inline void apply_curve(F32 (&x)[kCount]) {
  if constexpr (kCurve == kSilu) silu(x);
  if constexpr (kCurve == kHardswish)
    in_lockstep(x, [&](int i) FXQ_INLINE { return hardswish(x[i]); });
  if constexpr (kCurve == kGelu) in_lockstep(x, [&](int i) FXQ_INLINE { return gelu(x[i]); });
}

}  // namespace fxq::kernels::FXQ_ISA
