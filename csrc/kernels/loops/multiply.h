// The multiply-accumulate loops of the native engine. Weight layouts are in kernels.h.
#pragma once

#include "kernels/simd/simd.h"

namespace fxq::kernels::FXQ_ISA {

template <int kRows>
void gemm_block(const Gemm& g, int64_t row, const int8_t* panel, int32_t* out) {
  constexpr int kVectors = kPanelColumns / kLanes;
  I32 acc[kRows][kVectors];
  const uint8_t* a[kRows];
  FXQ_UNROLL
  for (int r = 0; r < kRows; ++r) {
    a[r] = g.a + (row + r) * g.a_stride;
    FXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      acc[r][v] = kDotIsSigned ? load<I32>(panel + v * kVectorBytes) : I32{};
    }
  }
  const int8_t* weights = panel + kPanelColumns * sizeof(int32_t);
  const int64_t depth = g.depth, stride = g.acc_stride;
  for (int64_t k = 0; k < depth; k += kDepthStep, weights += kPanelColumns * kDepthStep) {
    FXQ_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const I32 quad = load_quad(a[r] + k);
      FXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        acc[r][v] = dot4(acc[r][v], quad, load<I32>(weights + v * kVectorBytes));
      }
    }
  }
  FXQ_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) store(out + (row + r) * stride + v * kLanes, acc[r][v]);
  }
}

// Covers the rows from `row` on with the tallest blocks that fit.
template <int kRows>
void gemm_rows(const Gemm& g, int64_t row, const int8_t* panel, int32_t* out) {
  for (; row + kRows <= g.rows; row += kRows) gemm_block<kRows>(g, row, panel, out);
  if constexpr (kRows > 1) gemm_rows<kRows - 1>(g, row, panel, out);
}

inline void gemm(const Gemm& g) {
  const int64_t panel_bytes = kPanelColumns * (int64_t(sizeof(int32_t)) + g.depth);
  for (int64_t p = 0; p < g.panel_count; ++p) {
    gemm_rows<kGemmRows>(g, 0, g.panels + p * panel_bytes, g.acc + p * kPanelColumns);
  }
}

template <bool kNarrow>
void depthwise_pixels(const Depthwise d) {
  constexpr int kVectors = kChannelBlock / kLanes;
  for (int64_t pixel = 0; pixel < d.pixels; ++pixel) {
    const uint8_t* const* taps = d.taps + pixel * 2 * d.tap_pairs;
    const int16_t* weights = d.weights;
    for (int64_t block = 0; block < d.channels; block += kChannelBlock) {
      const int64_t c = kNarrow ? 0 : lesser(block, d.channels - kChannelBlock);
      I32 acc[kVectors] = {};
      for (int64_t t = 0; t < 2 * d.tap_pairs; t += 2, weights += 2 * kChannelBlock) {
        if constexpr (kNarrow) {
          uint8_t a[kChannelBlock] = {}, b[kChannelBlock] = {};
          __builtin_memcpy(a, taps[t], d.channels);
          __builtin_memcpy(b, taps[t + 1], d.channels);
          add_tap_pair(acc, a, b, weights);
        } else {
          add_tap_pair(acc, taps[t] + c, taps[t + 1] + c, weights);
        }
      }
      FXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(d.acc + pixel * d.acc_stride + c + v * kLanes, acc[v]);
      }
    }
  }
}

inline void depthwise(const Depthwise& d) {
  d.channels < kChannelBlock ? depthwise_pixels<true>(d) : depthwise_pixels<false>(d);
}

}  // namespace fxq::kernels::FXQ_ISA
