// The primitives of portable.h for AVX-512 with VNNI, less those that only training needs.
#pragma once

// GCC 12 warns of the undefined vectors that its own intrinsics start from.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <immintrin.h>

#include "kernels/simd/types.h"

namespace fxq::kernels::FXQ_ISA {

inline constexpr Tiling kTiling = {kLanes, 4, 4, false, 1};
inline constexpr int kAccumulators = 24;
inline constexpr int kInt4Rows = 8;
inline constexpr bool kDotIsSigned = false;

inline F32 min(F32 a, F32 b) { return _mm512_min_ps(a, b); }
inline F32 max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
inline F32 clamp(F32 v, F32 low, F32 high) { return min(high, max(low, v)); }
inline F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

inline F32 load_floats(const float* x) { return load<F32>(x); }
inline F32 load_floats(const double* x) {
  const __m512 low = _mm512_castps256_ps512(_mm512_cvtpd_ps(_mm512_loadu_pd(x)));
  return _mm512_insertf32x8(low, _mm512_cvtpd_ps(_mm512_loadu_pd(x + 8)), 1);
}
inline F32 load_floats(const BFloat16* x) {
  return (F32)_mm512_slli_epi32(_mm512_cvtepu16_epi32(load<__m256i>(x)), 16);
}
inline F32 load_floats(const Float16* x) { return _mm512_cvtph_ps(load<__m256i>(x)); }

inline void store_floats(Float16* y, F32 v) {
  store(y, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
inline void store_halves(void* y, U32 v) { store(y, _mm512_cvtepi32_epi16((__m512i)v)); }

inline I32 load_bytes(const uint8_t* x) { return (I32)_mm512_cvtepu8_epi32(load<__m128i>(x)); }
inline void store_bytes(uint8_t* y, I32 v) { store(y, _mm512_cvtepi32_epi8((__m512i)v)); }

#define FXQ_HAS_MASKS
inline __mmask64 first_bytes(int bytes) { return _bzhi_u64(~0ull, bytes); }
inline U8 load_part(const void* x, int bytes) {
  return (U8)_mm512_maskz_loadu_epi8(first_bytes(bytes), x);
}
inline void store_part(void* y, U8 v, int bytes) {
  _mm512_mask_storeu_epi8(y, first_bytes(bytes), (__m512i)v);
}

inline I32 round_to_int(F32 v) { return (I32)_mm512_cvtps_epi32(v); }

// Packing and unpacking stay within each quarter. This order of lanes makes up for that.
inline __m512i across_quarters(__m512i v) {
  const I32 order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return _mm512_permutexvar_epi32((__m512i)order, v);
}

class Narrower {
 public:
  explicit Narrower(Target target)
      : high_(splat(float(target.max - target.zero_point))),
        zero_point_(_mm512_set1_epi16(int16_t(target.zero_point))),
        low_(_mm512_set1_epi8(char(target.min))) {}

  U8 operator()(F32 a, F32 b, F32 c, F32 d) const {
    return (U8)across_quarters(_mm512_max_epu8(_mm512_packus_epi16(pair(a, b), pair(c, d)), low_));
  }

 private:
  // NaN, and whatever is too low, converts to the lowest int32 and saturates from there.
  __m512i whole(F32 v) const { return _mm512_cvtps_epi32(min(high_, v)); }
  __m512i pair(F32 a, F32 b) const {
    return _mm512_adds_epi16(_mm512_packs_epi32(whole(a), whole(b)), zero_point_);
  }

  F32 high_;
  __m512i zero_point_, low_;
};

inline I32 load_quad(const uint8_t* a) { return splat(load<int32_t>(a)); }
inline I32 load_quads(const uint8_t* a) { return load<I32>(a); }

// Given the intrinsics, GCC copies each accumulator on every step.
inline I32 dot4(I32 acc, I32 quad, I32 weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(acc) : "v"(quad), "v"(weights));
  return acc;
}

inline I32 load_widened(const int8_t* x) { return (I32)_mm512_cvtepi8_epi16(load<__m256i>(x)); }
inline I32 load_widened(const uint8_t* x) { return (I32)_mm512_cvtepu8_epi16(load<__m256i>(x)); }

using PairSums = I32;
inline PairSums add_pairs(PairSums sums, I32 a, I32 b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
inline I32 pair_lanes(PairSums sums) { return sums; }

inline double sum_of(I32 v) {
  const __m256i eight = _mm256_add_epi32(_mm512_castsi512_si256((__m512i)v),
                                         _mm512_extracti64x4_epi64((__m512i)v, 1));
  const __m256d four = _mm256_cvtepi32_pd(
      _mm_add_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1)));
  const __m128d two = _mm256_castpd256_pd128(four) + _mm256_extractf128_pd(four, 1);
  return two[0] + two[1];
}

inline constexpr int kBundledAtOnce = 64;
inline void store_bundles(int32_t* words, const uint8_t* const* from, int64_t at) {
  const auto dealt = [&](int i) { return across_quarters(load<__m512i>(from[i] + at)); };
  const __m512i a = dealt(0), b = dealt(1), c = dealt(2), d = dealt(3);
  const __m512i ab[] = {_mm512_unpacklo_epi8(a, b), _mm512_unpackhi_epi8(a, b)};
  const __m512i cd[] = {_mm512_unpacklo_epi8(c, d), _mm512_unpackhi_epi8(c, d)};
  for (int half = 0; half < 2; ++half, words += 2 * kLanes) {
    store(words, _mm512_unpacklo_epi16(ab[half], cd[half]));
    store(words + kLanes, _mm512_unpackhi_epi16(ab[half], cd[half]));
  }
}

// Without VBMI a permute picks words, so each lookup finds a pair of entries and keeps one.
class ByteTable {
 public:
  explicit ByteTable(const uint8_t* table) {
    for (int i = 0; i < 4; ++i) quarters_[i] = load<__m512i>(table + 64 * i);
  }

  U8 operator()(U8 x) const { return (U8)((entries((U16)x) & 0xff) | entries((U16)x >> 8) << 8); }

 private:
  // For the low byte of each word, in the low byte.
  U16 entries(U16 x) const {
    const __m512i pair = (__m512i)(x >> 1);
    const U16 low = (U16)_mm512_permutex2var_epi16(quarters_[0], pair, quarters_[1]);
    const U16 high = (U16)_mm512_permutex2var_epi16(quarters_[2], pair, quarters_[3]);
    const U16 both = (x & 0x80) != 0 ? high : low;
    return (x & 1) != 0 ? both >> 8 : both;
  }

  __m512i quarters_[4];
};

}  // namespace fxq::kernels::FXQ_ISA
