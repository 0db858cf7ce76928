// What follows every conv and linear, on every engine, while the tile is still in cache.
#pragma once

#include "kernels/simd/simd.h"

namespace fxq::kernels::FXQ_ISA {

enum class Residual { kNone, kBytes, kFloats };

// `e` is a copy, so that the compiler knows that stores to the output do not change it.
template <Residual kResidual, bool kFloatOutput, bool kRowGrids = false>
void finish_tile(const Epilogue e) {
  const Rounder round(e.target);
  const F32 low = splat(e.float_min), high = splat(e.float_max);
  for (int64_t row = 0; row < e.rows; ++row) {
    const int32_t* acc = e.acc + row * e.acc_stride;
    const RowGrid own = kRowGrids ? e.row_grids[row] : RowGrid{1, 1};
    for_each_vector(e.columns, [&](int64_t c, int lanes) FXQ_INLINE {
      const int64_t at = row * e.stride + c;
      // Either term may have wrapped around; their sum has not.
      const I32 sum =
          (I32)(load<U32>(acc + c) + load<U32>(e.offset + c) * uint32_t(own.zero_point));
      F32 v = to_float(sum) * (load<F32>(e.multiplier + c) * own.scale);
      if constexpr (kFloatOutput) v += load<F32>(e.float_bias + c);
      if constexpr (kResidual == Residual::kBytes) v += load_operand(e.residual, at, lanes);
      if constexpr (kResidual == Residual::kFloats) {
        v += load_floats(e.float_residual + at, lanes) * e.residual.multiplier;
        if constexpr (!kFloatOutput) v = zero_if_nan(v);
      }
      if constexpr (kFloatOutput) {
        v = v < low ? low : v;  // not max(), so that NaN passes through as it does in float
        store_floats(e.floats + at, v > high ? high : v, lanes);
      } else {
        store_bytes(e.bytes + at, round(v), lanes);
      }
    });
  }
}

template <Residual kResidual>
void finish_tile(const Epilogue& e) {
  if (e.row_grids) return finish_tile<kResidual, true, true>(e);
  e.floats ? finish_tile<kResidual, true>(e) : finish_tile<kResidual, false>(e);
}

inline void epilogue(const Epilogue& e) {
  if (e.residual.data) return finish_tile<Residual::kBytes>(e);
  if (e.float_residual) return finish_tile<Residual::kFloats>(e);
  finish_tile<Residual::kNone>(e);
}

}  // namespace fxq::kernels::FXQ_ISA
