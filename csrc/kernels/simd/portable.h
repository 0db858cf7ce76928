// The primitives for any CPU, and their definitions: the other sets must give the same results.
#pragma once

#include "kernels/simd/types.h"

namespace fxq::kernels::FXQ_ISA {

inline constexpr Tiling kTiling = {kLanes, 4, 2, true, 4};
// Vectors of sums that a product keeps in registers, and rows that the 4-bit product does.
inline constexpr int kAccumulators = 8;
inline constexpr int kInt4Rows = 2;
// Whether `dot4` sees activations less 128.
inline constexpr bool kDotIsSigned = false;

using FourBytes = uint8_t __attribute__((vector_size(kLanes)));
using FourHalves = uint16_t __attribute__((vector_size(2 * kLanes)));

// Both return `b` when `a` is NaN.
inline F32 min(F32 a, F32 b) { return a < b ? a : b; }
inline F32 max(F32 a, F32 b) { return a > b ? a : b; }
// NaN stays NaN.
inline F32 clamp(F32 v, F32 low, F32 high) { return min(high, max(low, v)); }

// It may round once or twice, so only the kernels of fused.h use it.
inline F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }

inline F32 load_floats(const float* x) { return load<F32>(x); }
inline F32 load_floats(const double* x) {
  return F32{float(x[0]), float(x[1]), float(x[2]), float(x[3])};
}
inline F32 load_floats(const BFloat16* x) {
  return (F32)(__builtin_convertvector(load<FourHalves>(x), U32) << 16);
}
inline F32 load_floats(const Float16* x) {
  const U32 bits = __builtin_convertvector(load<FourHalves>(x), U32);
  const U32 magnitude = (bits & 0x7fff) << 13;
  // Scaling moves the exponent to float32's bias, and normalises subnormals.
  const U32 finite = (U32)((F32)magnitude * 0x1p112f);
  const U32 value = magnitude >= (0x7c00u << 13) ? magnitude | 0x7f800000u : finite;
  return (F32)(value | (bits & 0x8000) << 16);
}

// A store to an aligned address, which need not go through the cache. A fence must follow.
inline void stream(float* y, F32 v) { store(y, v); }

// Every lane is within 0..65535.
inline void store_halves(void* y, U32 v) { store(y, __builtin_convertvector(v, FourHalves)); }

// Half to even. NaN stays NaN, with any payload.
inline void store_floats(Float16* y, F32 v) {
  const U32 magnitude = (U32)v & 0x7fffffff;
  // Below 2^-14 the last place is 2^-24, as it is for a float32 just over one half.
  const U32 subnormal = (U32)((F32)magnitude + 0.5f) - (U32)splat(0.5f);
  const U32 normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const U32 too_large = magnitude > 0x7f800000u ? U32{} + 0x7e00 : U32{} + 0x7c00;
  const U32 in_range = magnitude < (113u << 23) ? subnormal : normal;
  store_halves(y, (magnitude < (143u << 23) ? in_range : too_large) | ((U32)v >> 16 & 0x8000));
}

// Bit i is set if lane i is. Every lane is 0 or -1.
inline uint32_t lane_bits(I32 v) {
  const I32 bits = v & I32{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}

inline I32 load_bytes(const uint8_t* x) { return __builtin_convertvector(load<FourBytes>(x), I32); }
// Every lane is within 0..255.
inline void store_bytes(uint8_t* y, I32 v) { store(y, __builtin_convertvector(v, FourBytes)); }

// Half to even, for |v| < 2^22: past 2^23 a float has no fraction, so the addition rounds.
inline I32 round_small(F32 v) {
  const F32 magic = splat(0x1.8p23f);
  return (I32)(v + magic) - (I32)magic;
}

// Half to even, for |v| <= 2^30. Taking off a multiple of 4096 is exact, and keeps ties as they
// are.
inline I32 round_to_int(F32 v) {
  const U32 most = (U32)round_small(v * 0x1p-12f) << 12;
  return (I32)(most + (U32)round_small(v - __builtin_convertvector((I32)most, F32)));
}

// Rounds four vectors onto a Target, as one vector of bytes. NaN gives the lowest value.
class Narrower {
 public:
  explicit Narrower(Target target) : target_(target) {}

  U8 operator()(F32 a, F32 b, F32 c, F32 d) const {
    const auto [zero_point, low, high] = target_;
    const F32 least = splat(float(low - zero_point)), most = splat(float(high - zero_point));
    uint8_t bytes[kVectorBytes], *to = bytes;
    const F32 parts[] = {a, b, c, d};
    for (const F32 v : parts) {
      store_bytes(to, round_small(min(max(v, least), most)) + zero_point);
      to += kLanes;
    }
    return load<U8>(bytes);
  }

 private:
  Target target_;
};

inline I32 truncate(F32 v) {
  return __builtin_convertvector(max(min(v, splat(kFarAway)), splat(-kFarAway)), I32);
}

// Four activations, repeated across the lanes.
inline I32 load_quad(const uint8_t* a) { return splat(load<int32_t>(a)); }
// Four of its own for each lane.
inline I32 load_quads(const uint8_t* a) { return load<I32>(a); }

// Adds to each lane the dot product of its four activations with its four weights.
inline I32 dot4(I32 acc, I32 quad, I32 weights) {
  const U16 a = (U16)quad, w = (U16)weights;
  // The pair limit keeps this sum within int16.
  const U32 pairs = (U32)((I16)(a & 0xff) * ((I16)(w << 8) >> 8) + (I16)(a >> 8) * ((I16)w >> 8));
  return acc + ((I32)(pairs << 16) >> 16) + ((I32)pairs >> 16);
}

// As int16, two to a lane.
inline I32 load_widened(const int8_t* x) {
  using EightBytes = int8_t __attribute__((vector_size(kVectorBytes / 2)));
  return (I32) __builtin_convertvector(load<EightBytes>(x), I16);
}
inline I32 load_widened(const uint8_t* x) {
  using EightBytes = uint8_t __attribute__((vector_size(kVectorBytes / 2)));
  return (I32) __builtin_convertvector(load<EightBytes>(x), I16);
}

// Sums of the dot products of each lane's two int16, in whichever form suits the instruction set.
using PairSums = I32;
inline PairSums add_pairs(PairSums sums, I32 a, I32 b) {
  const auto low = [](I32 v) { return (I32)((U32)v << 16) >> 16; };
  return (I32)((U32)sums + U32(low(a) * low(b)) + U32((a >> 16) * (b >> 16)));  // it may wrap
}
inline I32 pair_lanes(PairSums sums) { return sums; }

// Exact if the lanes fit int32 after being added down to four.
inline double sum_of(I32 v) { return double(int64_t{v[0]} + v[1] + v[2] + v[3]); }

// Writes the words of a Bundling for this many bytes of each source.
inline constexpr int kBundledAtOnce = 16;
inline void store_bundles(int32_t* words, const uint8_t* const* from, int64_t at) {
  for (int i = 0; i < kBundledAtOnce; i += kLanes) {
    store(words + i, load_bytes(from[0] + at + i) | load_bytes(from[1] + at + i) << 16);
  }
}

// Maps each byte through a table of 256.
class ByteTable {
 public:
  explicit ByteTable(const uint8_t* table) : table_(table) {}

  U8 operator()(U8 x) const {
    for (int i = 0; i < kVectorBytes; ++i) x[i] = table_[x[i]];
    return x;
  }

 private:
  const uint8_t* table_;
};

}  // namespace fxq::kernels::FXQ_ISA
