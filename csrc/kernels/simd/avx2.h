// The primitives of portable.h for AVX2, FMA and F16C, with AVX-VNNI where it is compiled in.
#pragma once

#include <immintrin.h>

#include "kernels/simd/types.h"

namespace fxq::kernels::FXQ_ISA {

#if defined(FXQ_ISA_avx_vnni)
inline constexpr Tiling kTiling = {kLanes, 2, 4, false, 1};
inline constexpr int kAccumulators = 12;
#else
inline constexpr Tiling kTiling = {kLanes, 2, 2, true, 0.65f};
// This leaves registers for two weight vectors, the activations, a product and the ones.
inline constexpr int kAccumulators = 10;
#endif
inline constexpr int kInt4Rows = 4;
inline constexpr bool kDotIsSigned = false;

inline F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
inline F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
inline F32 clamp(F32 v, F32 low, F32 high) { return min(high, max(low, v)); }
inline F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

inline F32 load_floats(const float* x) { return load<F32>(x); }
inline F32 load_floats(const double* x) {
  return _mm256_set_m128(_mm256_cvtpd_ps(_mm256_loadu_pd(x + 4)),
                         _mm256_cvtpd_ps(_mm256_loadu_pd(x)));
}
inline F32 load_floats(const BFloat16* x) {
  return (F32)_mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(x)), 16);
}
inline F32 load_floats(const Float16* x) { return _mm256_cvtph_ps(load<__m128i>(x)); }

inline void stream(float* y, F32 v) { _mm256_stream_ps(y, v); }
inline void store_halves(void* y, U32 v) {
  store(y, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v),
                            _mm256_extracti128_si256((__m256i)v, 1)));
}
inline void store_floats(Float16* y, F32 v) {
  store(y, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

inline uint32_t lane_bits(I32 v) { return _mm256_movemask_ps((F32)v); }

inline I32 load_bytes(const uint8_t* x) { return (I32)_mm256_cvtepu8_epi32(_mm_loadu_si64(x)); }
inline void store_bytes(uint8_t* y, I32 v) {
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  _mm_storeu_si64(y, _mm_packus_epi16(words, words));
}

inline I32 round_to_int(F32 v) { return (I32)_mm256_cvtps_epi32(v); }
inline I32 truncate(F32 v) { return (I32)_mm256_cvttps_epi32(v); }

class Narrower {
 public:
  explicit Narrower(Target target)
      : high_(splat(float(target.max - target.zero_point))),
        zero_point_(_mm256_set1_epi16(int16_t(target.zero_point))),
        low_(_mm256_set1_epi8(char(target.min))) {}

  U8 operator()(F32 a, F32 b, F32 c, F32 d) const {
    return (U8)_mm256_permutevar8x32_epi32(by_halves(a, b, c, d),
                                           (__m256i)I32{0, 4, 1, 5, 2, 6, 3, 7});
  }

  // The low halves of all four, and then their high halves.
  __m256i by_halves(F32 a, F32 b, F32 c, F32 d) const {
    return _mm256_max_epu8(_mm256_packus_epi16(pair(a, b), pair(c, d)), low_);
  }

 private:
  // NaN, and whatever is too low, converts to the lowest int32 and saturates from there.
  __m256i whole(F32 v) const { return _mm256_cvtps_epi32(min(high_, v)); }
  __m256i pair(F32 a, F32 b) const {
    return _mm256_adds_epi16(_mm256_packs_epi32(whole(a), whole(b)), zero_point_);
  }

  F32 high_;
  __m256i zero_point_, low_;
};

inline I32 load_quad(const uint8_t* a) { return splat(load<int32_t>(a)); }
inline I32 load_quads(const uint8_t* a) { return load<I32>(a); }

inline I32 load_widened(const int8_t* x) { return (I32)_mm256_cvtepi8_epi16(load<__m128i>(x)); }
inline I32 load_widened(const uint8_t* x) { return (I32)_mm256_cvtepu8_epi16(load<__m128i>(x)); }

using PairSums = I32;

#if defined(FXQ_ISA_avx_vnni)
// Given the intrinsics, GCC copies each accumulator on every step.
inline I32 dot4(I32 acc, I32 quad, I32 weights) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(acc) : "x"(quad), "x"(weights));
  return acc;
}
inline PairSums add_pairs(PairSums sums, I32 a, I32 b) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
}
#else
inline PairSums add_pairs(PairSums sums, I32 a, I32 b) {
  // Otherwise GCC regroups a run of these additions into a tree, and spills its branches.
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
  return sums;
}
inline I32 dot4(I32 acc, I32 quad, I32 weights) {
  // This is the saturating addition that the pair limit exists for.
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)quad, (__m256i)weights);
  return add_pairs(acc, (I32)pairs, splat(0x00010001));
}
#endif

inline I32 pair_lanes(PairSums sums) { return sums; }

inline double sum_of(I32 v) {
  const __m256d four = _mm256_cvtepi32_pd(
      _mm_add_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1)));
  const __m128d two = _mm256_castpd256_pd128(four) + _mm256_extractf128_pd(four, 1);
  return two[0] + two[1];
}

#if defined(FXQ_ISA_avx_vnni)
inline constexpr int kBundledAtOnce = 32;
inline void store_bundles(int32_t* words, const uint8_t* const* from, int64_t at) {
  // Unpacking stays within each half, so the bytes are first dealt out to suit it.
  const auto dealt = [&](int i) {
    const I32 order{0, 2, 4, 6, 1, 3, 5, 7};
    return _mm256_permutevar8x32_epi32(load<__m256i>(from[i] + at), (__m256i)order);
  };
  const __m256i a = dealt(0), b = dealt(1), c = dealt(2), d = dealt(3);
  const __m256i ab[] = {_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)};
  const __m256i cd[] = {_mm256_unpacklo_epi8(c, d), _mm256_unpackhi_epi8(c, d)};
  for (int half = 0; half < 2; ++half, words += 2 * kLanes) {
    store(words, _mm256_unpacklo_epi16(ab[half], cd[half]));
    store(words + kLanes, _mm256_unpackhi_epi16(ab[half], cd[half]));
  }
}
#else
inline constexpr int kBundledAtOnce = 16;
inline void store_bundles(int32_t* words, const uint8_t* const* from, int64_t at) {
  const __m128i a = load<__m128i>(from[0] + at), b = load<__m128i>(from[1] + at);
  store(words, _mm256_cvtepu8_epi16(_mm_unpacklo_epi8(a, b)));
  store(words + kLanes, _mm256_cvtepu8_epi16(_mm_unpackhi_epi8(a, b)));
}
#endif

// A shuffle reads 16 entries, and gives zero for a negative index. Counting the index down by 16
// therefore hits every row up to the byte's own, and with rows stored as differences from the one
// before, their XOR is the entry. Each half of the table is searched that way.
class ByteTable {
 public:
  explicit ByteTable(const uint8_t* table) {
    for (int row = 0; row < 16; ++row) {
      const __m128i before = row % 8 ? load<__m128i>(table + 16 * (row - 1)) : __m128i{};
      rows_[row] = _mm256_broadcastsi128_si256(load<__m128i>(table + 16 * row) ^ before);
    }
  }

  U8 operator()(U8 x) const {
    U8 index = x & 0x7f;
    __m256i low{}, high{};
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row, index -= 16) {
      low ^= _mm256_shuffle_epi8(rows_[row], (__m256i)index);
      high ^= _mm256_shuffle_epi8(rows_[row + 8], (__m256i)index);
    }
    return (U8)_mm256_blendv_epi8(low, high, (__m256i)x);
  }

 private:
  __m256i rows_[16];
};

}  // namespace fxq::kernels::FXQ_ISA
