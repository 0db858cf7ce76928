// Winograd's F(4x4, 3x3) in integers, at the points 0, 1, -1, 2, -2 and infinity.
//
// Transformed inputs stay within 255 * 100 and transformed weights within 128 * 144, so both are
// int16. Everything after that is right modulo 2^32, and ends at 576 times the conv's own sum.
#pragma once

#include "kernels/loops/tile.h"

namespace fxq::kernels::FXQ_ISA {

// `at(i)` reads one of six values, and put(i, value) takes one of their transform.
template <typename At, typename Put>
FXQ_INLINE inline void transform_input(const At& at, const Put& put) {
  const U16 a = at(0), b = at(1), c = at(2), d = at(3), e = at(4), f = at(5);
  const U16 even = e - (c << 2), odd = d - (b << 2), outer = e - c, inner = d - b;
  put(0, ((a - c) << 2) + outer);
  put(1, even + odd);
  put(2, even - odd);
  put(3, outer + (inner + inner));
  put(4, outer - (inner + inner));
  put(5, f - d - (inner << 2));
}

// From six to four. The last weight was scaled by 6, where the others were by 24.
template <typename At, typename Put>
FXQ_INLINE inline void transform_output(const At& at, const Put& put) {
  const U32 b = at(1), c = at(2), d = at(3), e = at(4);
  const U32 near_sum = b + c, near_gap = b - c, far_sum = d + e, far_gap = (d - e) << 1;
  put(0, at(0) + near_sum + far_sum);
  put(1, near_gap + far_gap);
  put(2, near_sum + (far_sum << 2));
  put(3, near_gap + ((far_gap + at(5)) << 2));
}

inline void winograd_input(const WinogradInput& arguments) {
  const WinogradInput w = arguments;
  for (int64_t patch = 0; patch < w.count; ++patch) {
    for (int64_t c = 0; c < w.channels; c += 2 * kLanes) {
      const uint8_t* line = w.patches[patch] + c;
      U16 half_done[kPatchSide][kPatchSide];
      for (int y = 0; y < kPatchSide; ++y, line += w.line_stride) {
        transform_input([&](int x) FXQ_INLINE { return (U16)load_widened(line + x * w.channels); },
                        [&](int x, U16 v) FXQ_INLINE { half_done[y][x] = v; });
      }
      int16_t* to = w.points + patch * w.depth + c;
      for (int x = 0; x < kPatchSide; ++x, to += w.point_stride) {
        transform_input([&](int y) FXQ_INLINE { return half_done[y][x]; },
                        [&](int y, U16 v)
                            FXQ_INLINE { store(to + y * kPatchSide * w.point_stride, v); });
      }
    }
  }
}

// Row kRow of kWeightTransform, times three taps.
template <int kRow>
FXQ_INLINE inline U16 mixed(U16 a, U16 b, U16 c) {
  constexpr auto& kBy = kWeightTransform[kRow];
  return a * uint16_t(kBy[0]) + b * uint16_t(kBy[1]) + c * uint16_t(kBy[2]);
}

// Transformed weights are eight times as large, so they are made as they are needed.
template <int kRow>
FXQ_NOINLINE void transform_weights(const int8_t* taps, int64_t depth, int64_t width, int16_t* to) {
  const int64_t row = 2 * width, point = depth * width;
  for (int64_t pair = 0; pair < depth / 2; ++pair, taps += 8 * row) {
    for (const int8_t* end = taps + row; taps < end; taps += 2 * kLanes, to += 2 * kLanes) {
      const auto tap = [&](int i) FXQ_INLINE { return (U16)load_widened(taps + i * row); };
      const auto column = [&](int x)
                              FXQ_INLINE { return mixed<kRow>(tap(x), tap(3 + x), tap(6 + x)); };
      const U16 a = column(0), b = column(1), c = column(2);
      const U16 near = -(a + c) << 2, far = a + (c << 2), twice = b + b;
      store(to, a * 6);
      store(to + point, near - (twice + twice));
      store(to + 2 * point, near + (twice + twice));
      store(to + 3 * point, far + twice);
      store(to + 4 * point, far - twice);
      store(to + 5 * point, c * 6);
    }
  }
}

struct PointProduct {
  const int16_t* points;
  int64_t depth;
  const int16_t* weights;
  int32_t* sums;
};

template <int kRows, int kVectors>
FXQ_NOINLINE void point_tile(const PointProduct& p, int64_t row, Fetcher& shared_fetcher) {
  Fetcher fetcher = shared_fetcher;
  PairSums sums[kRows][kVectors] = {};
  const uint8_t* rows[kRows];
  FXQ_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = reinterpret_cast<const uint8_t*>(p.points + (row + r) * p.depth);
  }
  const auto* weights = reinterpret_cast<const int8_t*>(p.weights);
  accumulate<Pairs>(sums, rows, 0, 2 * p.depth, weights, fetcher);
  store_tile<Pairs>(p.sums + row * kVectors * kLanes, sums);
  shared_fetcher.next = fetcher.next;
}

template <int kVectors>
void write_tiles(const Winograd& w, int64_t point_stride) {
  constexpr uint32_t kNinth = 0x38e38e39;  // times 9 it is 1, modulo 2^32
  const Finisher finish = finisher_for<kVectors>(w.out);
  for (int64_t tile = 0; tile < w.count; ++tile) {
    I32 sums[kTileSide][kTileSide][kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const int32_t* from = w.scratch + (tile * kVectors + v) * kLanes;
      U32 half_done[kPatchSide][kTileSide];
      FXQ_UNROLL
      for (int y = 0; y < kPatchSide; ++y, from += kPatchSide * point_stride) {
        transform_output([&](int x) FXQ_INLINE { return load<U32>(from + x * point_stride); },
                         [&](int x, U32 sum) FXQ_INLINE { half_done[y][x] = sum; });
      }
      FXQ_UNROLL
      for (int x = 0; x < kTileSide; ++x) {
        transform_output([&](int y) FXQ_INLINE { return half_done[y][x]; },
                         [&](int y, U32 sum)
                             FXQ_INLINE { sums[y][x][v] = (I32)(sum * kNinth) >> 6; });
      }
    }
    const TilePlace place = w.places[tile];
    for (int y = 0; y < place.height; ++y) {
      finish(w.out, {reinterpret_cast<const int32_t*>(sums[y]), kVectors * kLanes,
                     place.first_row + y * w.line_rows, place.width});
    }
  }
}

inline void winograd(const Winograd& w) {
  with_vectors(w.out.columns, [&]<int kVectors>(Constant<kVectors>) {
    constexpr int kWidth = kVectors * kLanes, kMost = kTileRows<kVectors>;
    // An odd number of rows, so that the points of a tile do not compete for one set of the cache.
    const int64_t sum_stride = (w.count | 1) * kWidth, weight_stride = w.depth * kWidth;
    const int64_t steps = (w.count + kMost - 1) / kMost * w.depth / 2;
    Fetcher fetcher({w.next_taps, w.taps ? 9 * weight_stride : 0}, kPatchPoints * steps);
    for (int point = 0; point < kPatchPoints; ++point) {
      int16_t* weights = w.panel + (w.keeps_panel ? point : point % kPatchSide) * weight_stride;
      if (w.taps && point % kPatchSide == 0) {
        with_constant<kPatchSide>(point / kPatchSide + 1, [&](auto line) {
          transform_weights<line.value - 1>(w.taps, w.depth, kWidth, weights);
        });
      }
      const PointProduct p{w.points + point * w.point_stride, w.depth, weights,
                           w.scratch + point * sum_stride};
      for_each_height<kMost>(w.count, [&](auto height, int64_t row, int64_t end) {
        for (; row < end; row += height.value) point_tile<height.value, kVectors>(p, row, fetcher);
      });
    }
    write_tiles<kVectors>(w, sum_stride);
  });
}

}  // namespace fxq::kernels::FXQ_ISA
