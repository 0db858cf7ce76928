// Weight-only layers multiply 16-bit activations. This has what both widths share, and the 4-bit
// product. Its layout is in kernels.h.
#pragma once

#include "kernels/simd/simd.h"

namespace fxq::kernels::FXQ_ISA {

template <typename T>
void quantize_wide(const void* data, int64_t n, float inverse_scale, int16_t* y) {
  const T* x = static_cast<const T*>(data);
  const Rounder round({0, -kWideLimit, kWideLimit});
  for_each_vector(n, [&](int64_t i, int lanes) FXQ_INLINE {
    const I32 qdata = round(zero_if_nan(load_floats(x + i, lanes) * inverse_scale));
    if (lanes == kLanes) return store_halves(y + i, (U32)qdata & 0xffff);
    for (int lane = 0; lane < lanes; ++lane) y[i + lane] = int16_t(qdata[lane]);
  });
}

FXQ_INLINE inline void finish_wide(const WideProduct& p, int64_t row, int64_t column, int lanes,
                                   F32 sums) {
  F32 v = sums * p.row_scales[row];
  if (p.bias) v += load_floats(p.bias + column, lanes);
  store_floats(p.y + row * p.y_stride + column, clamp(v, splat(p.min), splat(p.max)), lanes);
}

// A lane is an output, so a group's sums are scaled without adding across lanes.
template <int kRows>
void int4_tile(const WideProduct& p, const Int4Weights w, int64_t row, int64_t panel) {
  constexpr int kVectors = kPanelColumns / kLanes, kWordBytes = 4;
  const int64_t depth = p.depth, groups = depth / w.group_size;
  const int16_t* x = p.x + row * depth;
  const uint8_t* qdata = w.qdata + panel * kPanelColumns * depth / 2;
  F32 totals[kRows][kVectors] = {};
  for (int64_t group = 0; group < groups; ++group) {
    PairSums sums[kRows][kVectors] = {};
    for (const int16_t* end = x + w.group_size; x < end; x += kInt4PerWord) {
      __builtin_prefetch(qdata + 2048);
      FXQ_UNROLL
      for (int pair = 0; pair < kInt4PerWord / 2; ++pair) {
        I32 weights[kVectors];
        FXQ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          weights[v] = (I32)(load<U32>(qdata + v * kVectorBytes) >> 4 * pair & 0x000f000f);
        }
        FXQ_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const I32 both = splat(load<int32_t>(x + r * depth + 2 * pair));
          FXQ_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[r][v] = add_pairs(sums[r][v], both, weights[v]);
        }
      }
      qdata += kPanelColumns * kWordBytes;
    }
    FXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = (panel * groups + group) * kPanelColumns + v * kLanes;
      const F32 scale = load_floats(reinterpret_cast<const BFloat16*>(w.scales) + at);
      const I32 zero_point =
          w.zero_points ? load_bytes(w.zero_points + at) & 15 : splat(int32_t{8});
      FXQ_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const I32 offset = zero_point * w.group_sums[(row + r) * groups + group];
        totals[r][v] += to_float(pair_lanes(sums[r][v]) - offset) * scale;
      }
    }
  }
  const int64_t first = panel * kPanelColumns;
  for (int r = 0; r < kRows; ++r) {
    for_each_vector(lesser(kPanelColumns, p.columns - first), [&](int64_t c, int lanes) FXQ_INLINE {
      finish_wide(p, row + r, first + c, lanes, totals[r][c / kLanes]);
    });
  }
}

template <int kRows>
void int4_rows(const WideProduct& p, const Int4Weights& w, int64_t row, int64_t panel) {
  for (; row + kRows <= p.rows; row += kRows) int4_tile<kRows>(p, w, row, panel);
  if constexpr (kRows > 1) int4_rows<kRows - 1>(p, w, row, panel);
}

inline void weight_only_4(const WideProduct& p, const Int4Weights& w) {
  for (int64_t panel = 0; panel * kPanelColumns < p.columns; ++panel) {
    int4_rows<kInt4Rows>(p, w, 0, panel);
  }
}

}  // namespace fxq::kernels::FXQ_ISA
