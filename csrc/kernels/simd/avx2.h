// The primitives of portable.h for AVX2 and F16C.
#pragma once

#include <immintrin.h>

#include "kernels/simd/types.h"

namespace fxq::kernels::FXQ_ISA {

// Ten accumulators leave registers for two weight vectors, the activations, a product and the ones.
inline constexpr int kGemmRows = 5;
inline constexpr int kNibbleRows = 4;
inline constexpr bool kDotIsSigned = false;

inline F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
inline F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
inline F32 clamp(F32 v, F32 low, F32 high) { return min(high, max(low, v)); }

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

inline I32 load_quad(const uint8_t* a) { return splat(load<int32_t>(a)); }
inline I32 load_quads(const uint8_t* a) { return load<I32>(a); }

inline I32 dot4(I32 acc, I32 quad, I32 weights) {
  // This is the saturating addition that the pair limit exists for.
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)quad, (__m256i)weights);
  return acc + (I32)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

inline I32 load_widened(const int8_t* x) { return (I32)_mm256_cvtepi8_epi16(load<__m128i>(x)); }

using PairSums = I32;
inline PairSums add_pairs(PairSums sums, I32 a, I32 b) {
  sums += (I32)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  // Otherwise GCC regroups a run of these additions into a tree, and spills its branches.
  asm("" : "+x"(sums));
  return sums;
}
inline I32 pair_lanes(PairSums sums) { return sums; }

inline double sum_of(I32 v) {
  const __m256d four = _mm256_cvtepi32_pd(
      _mm_add_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1)));
  const __m128d two = _mm256_castpd256_pd128(four) + _mm256_extractf128_pd(four, 1);
  return two[0] + two[1];
}

inline void add_tap_pair(I32* acc, const uint8_t* a, const uint8_t* b, const int16_t* weights) {
  const __m128i first = load<__m128i>(a), second = load<__m128i>(b);
  const __m256i low = _mm256_cvtepu8_epi16(_mm_unpacklo_epi8(first, second));
  const __m256i high = _mm256_cvtepu8_epi16(_mm_unpackhi_epi8(first, second));
  acc[0] += (I32)_mm256_madd_epi16(low, load<__m256i>(weights));
  acc[1] += (I32)_mm256_madd_epi16(high, load<__m256i>(weights + 16));
}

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
