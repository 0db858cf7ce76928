// Statistics of float data. NaN and infinity are skipped.
#pragma once

#include "kernels/simd/simd.h"

namespace fxq::kernels::FXQ_ISA {

inline constexpr float kInfinity = __builtin_inff();

struct LaneRanges {
  F32 low = splat(kInfinity);
  F32 high = splat(-kInfinity);

  void widen(F32 other_low, F32 other_high) {
    low = min(other_low, low);
    high = max(other_high, high);
  }

  void add_to(Range& range) const {
    for (int i = 0; i < kLanes; ++i) {
      range.min = low[i] < range.min ? low[i] : range.min;
      range.max = high[i] > range.max ? high[i] : range.max;
    }
  }

  // Returns 1 in each of the first `lanes` lanes that it skipped.
  I32 widen_by_finite(F32 v, int lanes) {
    const I32 present = lane_numbers() < lanes, usable = is_finite(v) & present;
    widen(usable ? v : low, usable ? v : high);
    return (present & ~usable) & 1;
  }
};

inline int64_t sum_lanes(I32 v) {
  int64_t sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += v[i];
  return sum;
}

// A run is read in this many far-apart places at once. That hides the latency of min and max, and
// keeps more loads from memory in flight than one stream does.
inline constexpr int kStreams = 4;

// Assumes that the values are finite, and lets their sum tell whether they were. If it returns
// false it has changed nothing. It reads n values, a multiple of kLanes, from each stream.
template <typename T>
FXQ_INLINE inline bool widen_if_all_finite(const T* x, int64_t n, int64_t gap, LaneRanges& ranges) {
  LaneRanges streams[kStreams];
  F32 sums[kStreams] = {};
  // The CPU cannot follow streams as short as a weight's rows make them, so ask for the next row.
  const int64_t ahead = gap <= 1024 ? kStreams * gap : 0;
  for (int64_t i = 0; i < n; i += kLanes) {
    FXQ_UNROLL
    for (int s = 0; s < kStreams; ++s) {
      if (ahead) __builtin_prefetch(x + s * gap + i + ahead);
      const F32 v = load_floats(x + s * gap + i);
      streams[s].widen(v, v);
      sums[s] += v;
    }
  }
  if (sum_lanes(~is_finite(sums[0] + sums[1] + sums[2] + sums[3])) != 0) return false;
  for (const LaneRanges& stream : streams) ranges.widen(stream.low, stream.high);
  return true;
}

// Returns how many values it skipped.
template <typename T>
FXQ_INLINE inline int64_t widen_carefully(const T* x, int64_t n, LaneRanges& ranges) {
  I32 skipped{};
  for_each_vector(n, [&](int64_t i, int lanes) FXQ_INLINE {
    skipped += ranges.widen_by_finite(load_floats(x + i, lanes), lanes);
  });
  return sum_lanes(skipped);
}

template <typename T>
void min_max(const void* data, int64_t n, Range& range) {
  constexpr int64_t kBlock = 2048;  // small enough to read again from cache
  const T* x = static_cast<const T*>(data);
  const int64_t gap = n / (kStreams * kLanes) * kLanes;
  LaneRanges ranges;
  for (int64_t start = 0; start < gap; start += kBlock) {
    const int64_t size = lesser(kBlock, gap - start);
    if (widen_if_all_finite(x + start, size, gap, ranges)) continue;
    for (int s = 0; s < kStreams; ++s) {
      range.skipped += widen_carefully(x + s * gap + start, size, ranges);
    }
  }
  range.skipped += widen_carefully(x + kStreams * gap, n - kStreams * gap, ranges);
  ranges.add_to(range);
}

template <typename T>
int64_t min_max_columns(const void* data, int64_t rows, int64_t columns, int64_t stride,
                        float* mins, float* maxs) {
  constexpr int64_t kRows = 8;  // few enough streams for the prefetcher to follow
  int64_t skipped = 0;
  for (int64_t start = 0; start < rows; start += kRows) {
    const T* x = static_cast<const T*>(data) + start * stride;
    const int64_t count = lesser(kRows, rows - start);
    I32 lane_skips{};
    for_each_vector(columns, [&](int64_t c, int lanes) FXQ_INLINE {
      LaneRanges ranges;
      for (int64_t r = 0; r < count; ++r) {
        lane_skips += ranges.widen_by_finite(load_floats(x + r * stride + c, lanes), lanes);
      }
      store_floats(mins + c, min(ranges.low, load_floats(mins + c, lanes)), lanes);
      store_floats(maxs + c, max(ranges.high, load_floats(maxs + c, lanes)), lanes);
    });
    skipped += sum_lanes(lane_skips);
  }
  return skipped;
}

}  // namespace fxq::kernels::FXQ_ISA
