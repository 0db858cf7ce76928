// GELU by a rational fit to the normal distribution. ops/definitions.py has the same steps in
// order.
#pragma once

#include "kernels/simd/simd.h"

namespace fxq::kernels::FXQ_ISA {

template <typename... Terms>
FXQ_INLINE inline F32 polynomial(F32 x, float highest, Terms... rest) {
  F32 sum = splat(highest);
  ((sum = sum * x + rest), ...);
  return sum;
}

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

}  // namespace fxq::kernels::FXQ_ISA
