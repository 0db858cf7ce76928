// Rounds weights to 4 bits in groups, and stays in float. python/fxq/ops/neutral/weights.py defines
// the arithmetic.
#pragma once

#include "kernels/simd/simd.h"

namespace fxq::kernels::FXQ_ISA {

// Every lane gets the largest.
template <typename V>
FXQ_INLINE inline V spread_max(V v) {
  if constexpr (sizeof v == 8 * sizeof(float)) {
    v = max(v, __builtin_shufflevector(v, v, 4, 5, 6, 7, 0, 1, 2, 3));
    v = max(v, __builtin_shufflevector(v, v, 2, 3, 0, 1, 6, 7, 4, 5));
    return max(v, __builtin_shufflevector(v, v, 1, 0, 3, 2, 5, 4, 7, 6));
  } else {
    v = max(v, __builtin_shufflevector(v, v, 2, 3, 0, 1));
    return max(v, __builtin_shufflevector(v, v, 1, 0, 3, 2));
  }
}

FXQ_INLINE inline F32 whole(F32 v) { return (v + kRoundingShift) - kRoundingShift; }

FXQ_INLINE inline F32 as_stored_scale(F32 scale) {
  const U32 bits = (U32)max(scale, splat(0x1p-126f));
  return (F32)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);  // to bfloat16
}

template <typename T, bool kSmoothed>
void round_groups_with(const GroupRounding& row) {
  const T* const x = static_cast<const T*>(row.x);
  T* const y = static_cast<T*>(row.y);
  const float* const smoothing = row.smoothing;
  const auto read = [&](int64_t i, int lanes) FXQ_INLINE {
    const F32 value = load_floats(x + i, lanes);
    return kSmoothed ? value / load_floats(smoothing + i, lanes) : value;
  };
  // A group's qparams are a long chain of dependent steps, so those of several are found at once.
  constexpr int64_t kAtOnce = 8;
  const int64_t n = row.n, size = row.group_size;
  for (int64_t first = 0; first * size < n; first += kAtOnce) {
    F32 scales[kAtOnce], zero_points[kAtOnce];
    for (int64_t g = 0, at = first * size; g < kAtOnce && at < n; ++g, at += size) {
      if (row.scale) {
        scales[g] = splat(row.scale[first + g]), zero_points[g] = splat(row.zero_point[first + g]);
        continue;
      }
      F32 below{}, above{};
      for_each_vector(lesser(size, n - at), [&](int64_t i, int lanes) FXQ_INLINE {
        __builtin_prefetch(x + at + i + 512);
        const F32 value = read(at + i, lanes), finite = zero_unless(is_finite(value), value);
        below = max(-finite, below), above = max(finite, above);
      });
      if (row.symmetric) {
        scales[g] = as_stored_scale(spread_max(max(below, above)) * float(1 / 7.5));
        zero_points[g] = splat(8.0f);
      } else {
        below = spread_max(below);
        scales[g] = as_stored_scale(spread_max(above) / 15.0f + below / 15.0f);
        zero_points[g] = min(whole(below / scales[g]), splat(15.0f));
      }
    }
    for (int64_t g = 0, at = first * size; g < kAtOnce && at < n; ++g, at += size) {
      const F32 scale = scales[g], low = -zero_points[g], high = 15.0f - zero_points[g];
      for_each_vector(lesser(size, n - at), [&](int64_t i, int lanes) FXQ_INLINE {
        F32 value = clamp(whole(read(at + i, lanes) / scale), low, high) * scale;
        if constexpr (kSmoothed) value *= load_floats(smoothing + at + i, lanes);
        store_floats(y + at + i, value, lanes);
      });
    }
  }
}

template <typename T>
void round_groups(const GroupRounding& row) {
  (row.smoothing ? round_groups_with<T, true> : round_groups_with<T, false>)(row);
}

}  // namespace fxq::kernels::FXQ_ISA
