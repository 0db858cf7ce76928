// One window of pooling or upsampling, across channels.
#pragma once

#include "kernels/simd/simd.h"

namespace fxq::kernels::FXQ_ISA {

// Uses the widest vector that the channels fill. The last one overlaps the one before it.
template <int kBytes>
void max_pool_by(Taps taps, uint8_t* y) {
  typedef uint8_t Bytes __attribute__((vector_size(kBytes)));
  if constexpr (kBytes > 1) {
    if (taps.channels < kBytes) return max_pool_by<kBytes / 2>(taps, y);
  }
  for (int64_t block = 0; block < taps.channels; block += kBytes) {
    const int64_t c = lesser(block, taps.channels - kBytes);
    Bytes best{};
    for (int64_t t = 0; t < taps.count; ++t) {
      Bytes v;
      __builtin_memcpy(&v, taps.pixels[t] + c, kBytes);
      best = v > best ? v : best;
    }
    __builtin_memcpy(y + c, &best, kBytes);
  }
}

inline void max_pool(Taps taps, uint8_t* y) { max_pool_by<kVectorBytes>(taps, y); }

// Of a whole vector of bytes from channel `c` on. Two bytes share a 16-bit lane while they are
// summed, which holds 256 of them.
inline void sum_taps(Taps taps, int64_t c, int32_t* sums) {
  for (int64_t first = 0; first < taps.count; first += 256) {
    U16 both{}, odd{};
    for (int64_t t = first; t < lesser(taps.count, first + 256); ++t) {
      const U16 v = (U16)load<U8>(taps.pixels[t] + c);
      both += v, odd += v >> 8;
    }
    const U16 even = both - (odd << 8);
    for (int i = 0; i < kVectorBytes / 2; ++i) sums[2 * i] += even[i], sums[2 * i + 1] += odd[i];
  }
}

inline void average_pool(Taps taps, const Averaging& averaging, uint8_t* y) {
  const Averaging a = averaging;
  const Rounder round(a.target);
  const auto finish = [&](I32 sum, int64_t c, int lanes) FXQ_INLINE {
    I32 zero_point = splat(a.zero_point);
    F32 multiplier = splat(a.ratio / a.divisor);
    if (a.channels.scale) {
      zero_point = round_to_int(load_floats(a.channels.zero_point + c, lanes));
      multiplier = load_floats(a.channels.scale + c, lanes) / a.divisor;
    }
    store_bytes(y + c, round(to_float(sum - zero_point * int32_t(taps.count)) * multiplier), lanes);
  };
  if (taps.count >= 32 && taps.channels >= kVectorBytes) {
    for (int64_t block = 0; block < taps.channels; block += kVectorBytes) {
      const int64_t c = lesser(block, taps.channels - kVectorBytes);
      int32_t sums[kVectorBytes] = {};
      sum_taps(taps, c, sums);
      for (int i = 0; i < kVectorBytes; i += kLanes) finish(load<I32>(sums + i), c + i, kLanes);
    }
    return;
  }
  for_each_vector(taps.channels, [&](int64_t c, int lanes) FXQ_INLINE {
    I32 sum{};
    for (int64_t t = 0; t < taps.count; ++t) sum += load_bytes(taps.pixels[t] + c, lanes);
    finish(sum, c, lanes);
  });
}

inline void blend(Taps taps, const float* weights, uint8_t* y) {
  const Rounder round({0, 0, 255});
  for_each_vector(taps.channels, [&](int64_t c, int lanes) FXQ_INLINE {
    F32 sum{};
    for (int64_t t = 0; t < taps.count; ++t) {
      sum += to_float(load_bytes(taps.pixels[t] + c, lanes)) * weights[t];
    }
    store_bytes(y + c, round(sum), lanes);
  });
}

}  // namespace fxq::kernels::FXQ_ISA
