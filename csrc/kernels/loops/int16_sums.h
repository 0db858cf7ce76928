// A faster dense product for AVX2, whose multipliers also do the widening of sums to 32 bits.
//
// Under the pair limit, a pair of products is within 128 times its larger activation. So the pairs
// of two steps can be added in int16, and widened once, if their larger activations add up to less
// than 256. Such steps accumulate in int16. After a ReLU nearly all do, and the others go the usual
// way.
#pragma once

#include "kernels/loops/tile.h"

namespace fxq::kernels::FXQ_ISA {

#if defined(FXQ_ISA_avx2)

inline constexpr int kInt16Rows = 4, kInt16Vectors = 2, kTwoSteps = 2 * kDepthStep;

// Bytes 0 and 2 of each two steps get their top bit set if those need int32.
inline __m256i loudness(const uint8_t* a) {
  const __m256i qdata = load<__m256i>(a);
  const __m256i larger = _mm256_max_epu8(qdata, _mm256_srli_epi16(qdata, 8));
  return _mm256_avg_epu8(larger, _mm256_srli_epi64(larger, 32));
}

// Returns how many marks it set, some of them twice.
template <int kRows>
FXQ_INLINE inline int64_t mark_tile(const Dense& d, const uint8_t* const* rows, uint8_t* marks) {
  const int64_t depth = d.segment_depth;
  int64_t count = 0;
  for (int64_t segment = 0; segment < d.segment_count; ++segment, marks += depth / kTwoSteps) {
    const int64_t begin = d.segments[segment] + d.first_input;
    for (int64_t block = 0; block < depth; block += kVectorBytes) {
      const uint64_t k = lesser(block, depth - kVectorBytes);
      __m256i any{};
      FXQ_UNROLL
      for (int r = 0; r < kRows; ++r) any |= loudness(rows[r] + begin + k);
      const uint32_t bits = _mm256_movemask_epi8(any), wide = (bits | bits >> 2) & 0x01010101;
      store(marks + k / kTwoSteps, wide);
      count += wide * 0x01010101 >> 24;
    }
  }
  return count;
}

inline bool mark_loud(const Dense& d, uint8_t* marks) {
  if (d.segment_depth % kTwoSteps != 0 || d.segment_depth < kVectorBytes) return false;
  const int64_t per_tile = d.segment_count * d.segment_depth / kTwoSteps;
  // A step in int32 costs a wrong guess of a branch, which it takes several in int16 to repay.
  constexpr int64_t kCostOfLoud = 4;
  int64_t credit = 4 * per_tile;
  for_each_height<kInt16Rows>(d.out.rows, [&](auto height, int64_t row, int64_t end) {
    for (; row < end && credit >= 0; row += height.value, marks += per_tile) {
      credit += per_tile - kCostOfLoud * mark_tile<height.value>(d, d.rows + row, marks);
    }
  });
  return credit >= 0;
}

// It takes every register, so compilers must not be left to keep the ones in another.
FXQ_INLINE inline I32 dot8(I32 acc, I32 a, I32 weights, I32 next_a, I32 next_weights) {
  alignas(kVectorBytes) static constexpr I16 kOnes = I16{} + 1;
  __m256i pairs = _mm256_add_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)weights),
                                   _mm256_maddubs_epi16((__m256i)next_a, (__m256i)next_weights));
  asm volatile("vpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0" : "+x"(acc), "+x"(pairs) : "m"(kOnes));
  return acc;
}

template <int kRows, typename Finish>
FXQ_NOINLINE void int16_tile(const Dense& d, int64_t row, const uint8_t* marks,
                             const Finish& finish, Fetcher& shared_fetcher) {
  Fetcher fetcher = shared_fetcher;
  I32 sums[kRows][kInt16Vectors];
  const uint8_t* rows[kRows];
  FXQ_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = d.rows[row + r];
    sums[r][0] = finish.start(0), sums[r][1] = finish.start(1);
  }
  const int8_t* weights = d.panel + kInt16Vectors * kVectorBytes;
  int64_t segment = 0;
  do {
    int64_t k = d.segments[segment] + d.first_input;
    const int64_t end = k + d.segment_depth;
    do {
      fetcher.advance();
      fetcher.advance();
      if (__builtin_expect(*marks++, 0)) {
        FXQ_UNROLL
        for (int step = 0; step < 2; ++step) {
          FXQ_UNROLL
          for (int v = 0; v < kInt16Vectors; ++v) {
            const I32 loaded = load<I32>(weights + (step * kInt16Vectors + v) * kVectorBytes);
            FXQ_UNROLL
            for (int r = 0; r < kRows; ++r) {
              sums[r][v] = dot4(sums[r][v], load_quad(rows[r] + k + step * kDepthStep), loaded);
            }
          }
        }
      } else {
        I32 loaded[2 * kInt16Vectors];
        FXQ_UNROLL
        for (int v = 0; v < 2 * kInt16Vectors; ++v)
          loaded[v] = load<I32>(weights + v * kVectorBytes);
        FXQ_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const I32 a = load_quad(rows[r] + k), next = load_quad(rows[r] + k + kDepthStep);
          FXQ_UNROLL
          for (int v = 0; v < kInt16Vectors; ++v) {
            sums[r][v] = dot8(sums[r][v], a, loaded[v], next, loaded[kInt16Vectors + v]);
          }
        }
      }
      weights += 2 * kInt16Vectors * kVectorBytes;
    } while ((k += kTwoSteps) != end);
  } while (++segment < d.segment_count);
  shared_fetcher.next = fetcher.next;
  finish(row, sums);
}

// False if it leaves the product to the usual way.
inline bool dense_by_marks(const Dense& d) {
  if (!d.marks || d.out.columns <= kLanes) return false;
  const int64_t per_tile = d.segment_count * d.segment_depth / kTwoSteps;
  const int64_t tiles = (d.out.rows + kInt16Rows - 1) / kInt16Rows;
  Fetcher fetcher(d.upcoming, tiles * per_tile * 2);
  RowFetcher rows(d.later, tiles);
  const uint8_t* marks = d.marks;
  for_each_byte_tile<kInt16Rows, kInt16Vectors>(
      d.out, [&](auto height, int64_t row, const auto& finish) {
        rows.advance();
        int16_tile<height.value>(d, row, marks, finish, fetcher);
        marks += per_tile;
      });
  return true;
}

#else

inline bool mark_loud(const Dense&, uint8_t*) { return false; }
inline bool dense_by_marks(const Dense&) { return false; }

#endif

}  // namespace fxq::kernels::FXQ_ISA
