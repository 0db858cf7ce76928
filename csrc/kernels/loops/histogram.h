// Counts float data into bins.
#pragma once

#include "kernels/loops/observe.h"

namespace fxq::kernels::FXQ_ISA {

// Lanes may share a bin, so vectors compute addresses, and scalar code increments
// them. It stays kDelay values behind, so that both run at once and neither waits for the other.
template <typename T>
void histogram(const void* data, int64_t n, Bins bins, uint32_t* counters, Range& range) {
  constexpr int64_t kDelay = 64, kPrefetch = 512;
  const T* x = static_cast<const T*>(data);
  const U32 outside = (U32)splat(bins.count), counter = (U32)lane_numbers() % kCountersPerBin;
  const auto slots_of = [&](F32 v) FXQ_INLINE {
    const U32 bin = (U32)truncate(v * bins.inverse_width) - uint32_t(bins.first);
    return (bin < outside ? bin : outside) * kCountersPerBin + counter;
  };
  alignas(64) uint32_t waiting[kDelay];
  LaneRanges ranges;
  const int64_t whole = n - n % kLanes, filled = lesser(kDelay, whole);
  const auto take = [&](int64_t i) FXQ_INLINE {
    const F32 v = load_floats(x + i);
    ranges.widen(v, v);
    store(waiting + (i & (kDelay - 1)), slots_of(v));
  };
  for (int64_t i = 0; i < filled; i += kLanes) take(i);
  for (int64_t i = filled; i < whole; i += kLanes) {
    __builtin_prefetch(x + i + kPrefetch);
    const uint32_t* oldest = waiting + (i & (kDelay - 1));
    FXQ_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) ++counters[oldest[lane]];
    take(i);
  }
  for (int64_t i = 0; i < filled; ++i) ++counters[waiting[i]];

  const int rest = int(n - whole);
  const F32 last = load_floats(x + whole, rest);
  ranges.widen_by_finite(last, rest);
  for (int lane = 0; lane < rest; ++lane) ++counters[slots_of(last)[lane]];
  ranges.add_to(range);
}

}  // namespace fxq::kernels::FXQ_ISA
