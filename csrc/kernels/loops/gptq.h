// GPTQ's inner loop. ops/neutral/gptq.py has the same steps in order.
#pragma once

#include "kernels/simd/simd.h"

namespace fxq::kernels::FXQ_ISA {

// Each sum is a chain of additions, so several vectors go through together to hide its latency.
template <int kVectors>
FXQ_INLINE inline void round_vectors_in_turn(const GptqTile& tile, int64_t first, int lanes) {
  F32 errors[kGptqTile][kVectors];
  for (int64_t i = 0; i < tile.inputs; ++i) {
    const int64_t row = i * tile.stride + first;
    const float* feedback = tile.feedback + i * tile.inputs;
    F32 targets[kVectors];
    FXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      targets[v] = load_floats(tile.targets + row + v * kLanes, lanes);
    }
    for (int64_t j = 0; j < i; ++j) {
      FXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) targets[v] += errors[j][v] * feedback[j];
    }
    FXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = row + v * kLanes;
      const F32 step = load_floats(tile.step + at, lanes);
      const F32 steps = clamp(zero_if_nan(targets[v] / step), load_floats(tile.low + at, lanes),
                              load_floats(tile.high + at, lanes));
      const F32 rounded = (steps + kRoundingShift) - kRoundingShift;
      errors[i][v] = load_floats(tile.weight + at, lanes) - rounded * step;
      store_floats(tile.steps + at, rounded, lanes);
      store_floats(tile.errors + at, errors[i][v], lanes);
    }
  }
}

inline void round_in_turn(const GptqTile& tile) {
  constexpr int kVectors = 4;
  int64_t first = 0;
  for (; first + kVectors * kLanes <= tile.outputs; first += kVectors * kLanes) {
    round_vectors_in_turn<kVectors>(tile, first, kLanes);
  }
  for_each_vector(tile.outputs - first, [&](int64_t i, int lanes) FXQ_INLINE {
    round_vectors_in_turn<1>(tile, first + i, lanes);
  });
}

}  // namespace fxq::kernels::FXQ_ISA
