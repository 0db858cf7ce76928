// Weight-only layers multiply 16-bit activations. This has what both widths share, and the 4-bit
// product. Its layout is in kernels.h.
#pragma once

#include "kernels/loops/tile.h"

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

// One core reads memory a quarter faster as several long strands than as one.
inline constexpr int kStrands = 4, kLine = 64, kAhead = 256;

FXQ_INLINE inline void fetch_weights(const void* weights) { __builtin_prefetch(weights); }

inline constexpr int kInt4Vectors = kPanelColumns / kLanes, kInt4Pairs = kInt4PerWord / 2;

// Two inputs of each lane's output, as int16.
FXQ_INLINE inline I32 int4_pair(const uint8_t* words, int pair) {
  return (I32)(load<U16>(words) >> 4 * pair & 15);
}

// Where a panel's part of the weights is.
struct Int4Panel {
  Int4Panel(const Int4Weights& w, int64_t depth, int64_t panel)
      : qdata(w.qdata + panel * kPanelColumns * depth / 2),
        first_group(panel * (depth / w.group_size)) {}

  FXQ_INLINE F32 scale(const Int4Weights& w, int64_t group, int v) const {
    return load_floats(reinterpret_cast<const BFloat16*>(w.scales) + at(group, v));
  }
  FXQ_INLINE I32 zero_point(const Int4Weights& w, int64_t group, int v) const {
    return w.zero_points ? load_bytes(w.zero_points + at(group, v)) & 15 : splat(int32_t{8});
  }
  FXQ_INLINE int64_t at(int64_t group, int v) const {
    return (first_group + group) * kPanelColumns + v * kLanes;
  }

  const uint8_t* qdata;
  int64_t first_group;
};

FXQ_INLINE inline void finish_panel(const WideProduct& p, int64_t row, int64_t panel,
                                    const F32* totals) {
  const int64_t first = panel * kPanelColumns;
  for_each_vector(lesser(kPanelColumns, p.columns - first), [&](int64_t c, int lanes) FXQ_INLINE {
    finish_wide(p, row, first + c, lanes, totals[c / kLanes]);
  });
}

// A lane is an output, so a group's sums are scaled without adding across lanes.
template <int kRows>
FXQ_INLINE inline void add_int4_group(const WideProduct& p, const Int4Weights& w, int64_t row,
                                      const Int4Panel panel, int64_t group, int64_t groups,
                                      F32 (&totals)[kRows][kInt4Vectors]) {
  const int16_t* x = p.x + row * p.depth + group * w.group_size;
  const uint8_t* qdata = panel.qdata + group * w.group_size * kPanelColumns / 2;
  PairSums sums[kRows][kInt4Vectors] = {};
  for (const int16_t* end = x + w.group_size; x < end; x += kInt4PerWord, qdata += kLine) {
    fetch_weights(qdata + 2 * kAhead);
    FXQ_UNROLL
    for (int pair = 0; pair < kInt4Pairs; ++pair) {
      I32 weights[kInt4Vectors];
      FXQ_UNROLL
      for (int v = 0; v < kInt4Vectors; ++v) weights[v] = int4_pair(qdata + v * kVectorBytes, pair);
      FXQ_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const I32 both = splat(load<int32_t>(x + r * p.depth + 2 * pair));
        FXQ_UNROLL
        for (int v = 0; v < kInt4Vectors; ++v) sums[r][v] = add_pairs(sums[r][v], both, weights[v]);
      }
    }
  }
  fetch_weights(w.scales + panel.at(group + 8, 0));
  if (w.zero_points) fetch_weights(w.zero_points + panel.at(group + 12, 0));
  FXQ_UNROLL
  for (int v = 0; v < kInt4Vectors; ++v) {
    const F32 scale = panel.scale(w, group, v);
    const I32 zero_point = panel.zero_point(w, group, v);
    FXQ_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const I32 offset = zero_point * w.group_sums[(row + r) * groups + group];
      totals[r][v] += to_float(pair_lanes(sums[r][v]) - offset) * scale;
    }
  }
}

// Takes a group of each of some panels in turn.
template <int kRows, int kPanels>
void int4_tile(const WideProduct p, const Int4Weights w, int64_t row, int64_t first,
               int64_t apart) {
  const int64_t groups = p.depth / w.group_size;
  const Int4Panel start(w, p.depth, first), step(w, p.depth, apart);
  F32 totals[kPanels][kRows][kInt4Vectors] = {};
  for (int64_t group = 0; group < groups; ++group) {
    Int4Panel panel = start;
    FXQ_UNROLL
    for (int i = 0; i < kPanels;
         ++i, panel.qdata += step.qdata - w.qdata, panel.first_group += step.first_group) {
      add_int4_group(p, w, row, panel, group, groups, totals[i]);
    }
  }
  for (int i = 0; i < kPanels * kRows; ++i)
    finish_panel(p, row + i % kRows, first + i / kRows * apart, totals[i / kRows][i % kRows]);
}

// For many rows, part of a panel is first unpacked to int16, less its zero points.
class UnpackedPanel {
 public:
  static constexpr int64_t kDepth = 512;

  UnpackedPanel(const Int4Weights& w, const Int4Panel panel, int64_t first, int64_t groups)
      : first_(first), groups_(groups), size_(w.group_size) {
    const uint8_t* qdata = panel.qdata + first * size_ * kPanelColumns / 2;
    I32* to = weights_;
    for (int64_t group = 0; group < groups; ++group) {
      I16 zero_points[kInt4Vectors];
      for (int v = 0; v < kInt4Vectors; ++v) {
        const I32 zero_point = panel.zero_point(w, first + group, v);
        zero_points[v] = (I16)(zero_point | zero_point << 16),
        scales_[group][v] = panel.scale(w, first + group, v);
      }
      for (int64_t k = 0; k < size_; k += kInt4PerWord, qdata += kLine) {
        fetch_weights(qdata + 8 * kAhead);
        FXQ_UNROLL
        for (int i = 0; i < kInt4Pairs * kInt4Vectors; ++i) {
          const int v = i % kInt4Vectors;
          *to++ =
              (I32)((I16)int4_pair(qdata + v * kVectorBytes, i / kInt4Vectors) - zero_points[v]);
        }
      }
    }
  }

  template <int kRows>
  FXQ_NOINLINE void add(const int16_t* x, int64_t stride, F32 (*totals)[kInt4Vectors]) const {
    const I32* weights = weights_;
    x += first_ * size_;
    for (int64_t group = 0; group < groups_; ++group) {
      PairSums sums[kRows][kInt4Vectors] = {};
      const int16_t* end = x + size_;
      do {
        FXQ_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const I32 both = splat(load<int32_t>(x + r * stride));
          FXQ_UNROLL
          for (int v = 0; v < kInt4Vectors; ++v)
            sums[r][v] = add_pairs(sums[r][v], both, weights[v]);
        }
      } while (weights += kInt4Vectors, (x += 2) != end);
      FXQ_UNROLL
      for (int i = 0; i < kRows * kInt4Vectors; ++i) {
        const int r = i / kInt4Vectors, v = i % kInt4Vectors;
        totals[r][v] += to_float(pair_lanes(sums[r][v])) * scales_[group][v];
      }
    }
  }

 private:
  int64_t first_, groups_, size_;
  I32 weights_[kDepth / 2 * kInt4Vectors];
  F32 scales_[kDepth / kInt4PerWord][kInt4Vectors];
};

inline void int4_unpacked(const WideProduct& p, const Int4Weights& w, int64_t panel) {
  const int64_t groups = p.depth / w.group_size, at_once = UnpackedPanel::kDepth / w.group_size;
  F32 totals[kStoredRows][kInt4Vectors] = {};
  for (int64_t first = 0; first < groups; first += at_once) {
    const UnpackedPanel part(w, Int4Panel(w, p.depth, panel), first,
                             lesser(at_once, groups - first));
    for_each_height<kInt4Rows + (kLanes == 8)>(p.rows, [&](auto height, int64_t row, int64_t end) {
      for (; row < end; row += height.value)
        part.add<height.value>(p.x + row * p.depth, p.depth, totals + row);
    });
  }
  for (int64_t row = 0; row < p.rows; ++row) finish_panel(p, row, panel, totals[row]);
}

inline void weight_only_4(const WideProduct& p, const Int4Weights& w) {
  const int64_t panels = (p.columns + kPanelColumns - 1) / kPanelColumns;
  const int64_t length = p.rows == 1 ? panels / kStrands : 0;
  for (int64_t panel = 0; panel < length; ++panel) int4_tile<1, kStrands>(p, w, 0, panel, length);
  for (int64_t panel = length * kStrands; panel < panels; ++panel) {
    if (p.rows > 2 * kInt4Rows && w.group_size <= UnpackedPanel::kDepth) {
      int4_unpacked(p, w, panel);
      continue;
    }
    for_each_height<kInt4Rows>(p.rows, [&](auto height, int64_t row, int64_t end) {
      for (; row < end; row += height.value) int4_tile<height.value, 1>(p, w, row, panel, 0);
    });
  }
}

}  // namespace fxq::kernels::FXQ_ISA
