// Rounding that stays in float, and its gradients.
#pragma once

#include "kernels/simd/simd.h"

namespace fxq::kernels::FXQ_ISA {

// Calls body(i, lanes, part) for each vector, and then done(i) for each mask byte. `part` is the
// vector's place in its byte, so that instruction sets of any width can give the same result.
template <typename Body, typename Done>
FXQ_INLINE inline void for_each_mask_byte(int64_t n, Body body, Done done) {
  for_each_vector<kMaskBits>(n, [&](int64_t i, int count) FXQ_INLINE {
    FXQ_UNROLL
    for (int part = 0; part < kMaskBits / kLanes; ++part) {
      const int lanes = int(lesser(kLanes, count - part * kLanes));
      if (lanes > 0) body(i + part * kLanes, lanes, part);
    }
    done(i / kMaskBits);
  });
}

// These loops do too much for each cache line for the CPU to run far enough ahead by itself.
FXQ_INLINE inline void prefetch_ahead(const void* at) {
  __builtin_prefetch(static_cast<const char*>(at) + 2048);
}

template <typename T>
FXQ_INLINE inline F32 read(const T* x, int64_t i, int lanes) {
  prefetch_ahead(x + i);
  return load_floats(x + i, lanes);
}

template <typename T>
FXQ_INLINE inline void write(Output output, int64_t i, F32 v, int lanes) {
  T* at = static_cast<T*>(output.data) + i;
  if constexpr (sizeof(T) == sizeof(float)) {
    if (output.bypasses_cache && lanes == kLanes) return stream(at, v);
  }
  prefetch_ahead(at);
  store_floats(at, v, lanes);
}

struct Rounded {
  F32 y;
  F32 slope;  // dy/dlog(scale)
  I32 passes;
};

template <typename T, bool kVary>
class FakeRounder {
 public:
  explicit FakeRounder(const Rounding& rounding)
      : x_(static_cast<const T*>(rounding.x)),
        steps_(rounding.steps),
        min_(splat(rounding.min)),
        max_(splat(rounding.max)),
        scale_(splat(*steps_.scale)),
        inverse_(splat(*steps_.inverse)),
        low_(splat(*steps_.low)),
        high_(splat(*steps_.high)) {}

  FXQ_INLINE Rounded operator()(int64_t i, int lanes) const {
    const auto at = [&](const float* each, F32 same)
                        FXQ_INLINE { return kVary ? load_floats(each + i, lanes) : same; };
    const F32 x = read(x_, i, lanes), active = clamp(x, min_, max_);
    // Past 2^23 a float has no fraction, so the addition rounds. Larger values are clipped anyway.
    const F32 steps = (active * at(steps_.inverse, inverse_) + 0x1.8p23f) - 0x1.8p23f;
    const F32 kept = clamp(steps, at(steps_.low, low_), at(steps_.high, high_));
    const F32 scale = at(steps_.scale, scale_), y = kept * scale;
    const I32 rounds = scale != 0, inside = kept == steps;
    I32 passes = (x > min_) & (x < max_) & (inside | ~rounds);
    if (lanes < kLanes) passes &= lane_numbers() < lanes;
    return {rounds ? y : active, zero_unless(rounds, y - zero_unless(inside, active)), passes};
  }

 private:
  const T* x_;
  Steps steps_;
  F32 min_, max_, scale_, inverse_, low_, high_;
};

template <typename T, bool kVary>
void fake_quantize_with(const Rounding& rounding, Output y, uint8_t* mask) {
  const FakeRounder<T, kVary> round(rounding);
  if (!mask) {
    return for_each_vector(rounding.n, [&](int64_t i, int lanes) FXQ_INLINE {
      write<T>(y, i, round(i, lanes).y, lanes);
    });
  }
  uint32_t bits = 0;
  const auto body = [&](int64_t i, int lanes, int part) FXQ_INLINE {
    const Rounded rounded = round(i, lanes);
    write<T>(y, i, rounded.y, lanes);
    bits = (part ? bits : 0) | lane_bits(rounded.passes) << part * kLanes;
  };
  for_each_mask_byte(rounding.n, body, [&](int64_t byte) FXQ_INLINE { mask[byte] = bits; });
}

template <typename T>
void fake_quantize(const Rounding& rounding, Output y, uint8_t* mask) {
  const auto loop =
      rounding.steps.vary ? fake_quantize_with<T, true> : fake_quantize_with<T, false>;
  loop(rounding, y, mask);
}

template <typename T>
void masked_gradient(const void* from, const uint8_t* mask, int64_t n, Output dx) {
  const T* dy = static_cast<const T*>(from);
  const I32 own_bit = splat(1) << lane_numbers();
  const auto body = [&](int64_t i, int lanes, int part) FXQ_INLINE {
    const I32 bits = splat(int32_t(mask[uint64_t(i) / kMaskBits] >> part * kLanes));
    const I32 passes = (bits & own_bit) == own_bit;
    write<T>(dx, i, zero_unless(passes, read(dy, i, lanes)), lanes);
  };
  for_each_mask_byte(n, body, [](int64_t) {});
}

template <typename T, bool kVary>
float learned_gradient_with(const Rounding& rounding, const T* dy, Output dx, float* terms) {
  const FakeRounder<T, kVary> round(rounding);
  F32 sums[kMaskBits / kLanes] = {};
  const auto body = [&](int64_t i, int lanes, int part) FXQ_INLINE {
    const Rounded rounded = round(i, lanes);
    const F32 gradient = read(dy, i, lanes), term = gradient * rounded.slope;
    write<T>(dx, i, zero_unless(rounded.passes, gradient), lanes);
    if (kVary) store_floats(terms + i, term, lanes);
    sums[part] += lanes < kLanes ? zero_unless(lane_numbers() < lanes, term) : term;
  };
  for_each_mask_byte(rounding.n, body, [](int64_t) {});
  float sum = 0;
  for (int i = 0; i < kMaskBits; ++i) sum += sums[i / kLanes][i % kLanes];
  return sum;
}

template <typename T>
float learned_gradient(const Rounding& rounding, const void* dy, Output dx, float* terms) {
  const auto loop =
      rounding.steps.vary ? learned_gradient_with<T, true> : learned_gradient_with<T, false>;
  return loop(rounding, static_cast<const T*>(dy), dx, terms);
}

template <typename T>
float largest_pair_mean(const void* first, const void* second, const int32_t* paired, int64_t n) {
  const T *a = static_cast<const T*>(first), *b = static_cast<const T*>(second);
  // As integers, finite magnitudes keep their order, and a comparison takes one cycle.
  I32 largest{};
  for_each_vector(n, [&](int64_t i, int lanes) FXQ_INLINE {
    const F32 mean = load_floats(a + i, lanes) * 0.5f + load_floats(b + i, lanes) * 0.5f;
    I32 counts{};
    __builtin_memcpy(&counts, paired + i, lanes * sizeof *paired);
    const I32 size = (I32)mean & 0x7fffffff & counts & is_finite(mean);
    largest = size > largest ? size : largest;
  });
  float result = 0;
  for (int i = 0; i < kLanes; ++i) result = ((F32)largest)[i] > result ? ((F32)largest)[i] : result;
  return result;
}

}  // namespace fxq::kernels::FXQ_ISA
