// The usual depthwise convs on AVX2, from uint8 to uint8 in registers.
//
// Without VNNI a word holds only two taps, and passing such words through memory costs as much as
// multiplying them. Interleaving stays within each half of a vector, hence kSlideOrder, and
// narrowing the sums puts the channels back.
#pragma once

#include "kernels/loops/epilogue.h"

namespace fxq::kernels::FXQ_ISA {

#if defined(FXQ_ISA_avx2)

template <int kPixels, int kSide, int kStride>
struct SlideTile {
  static constexpr int kInputs = (kPixels - 1) * kStride + kSide;

  // Of a line of the image, for each pixel that has it under tap 0, kEvery, 2 * kEvery and so on.
  template <int kEvery>
  FXQ_INLINE void add(int input, I32 a, I32 b, const int32_t* weights) {
    const I32 words[] = {(I32)_mm256_unpacklo_epi16((__m256i)a, (__m256i)b),
                         (I32)_mm256_unpackhi_epi16((__m256i)a, (__m256i)b)};
    FXQ_UNROLL
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      const int tap = input - pixel * kStride;
      if (tap < 0 || tap >= kSide || tap % kEvery != 0) continue;
      FXQ_UNROLL
      for (int v = 0; v < 2; ++v) {
        // Weights stay in memory, since compilers would spill the sums to make room for them.
        const auto& own = reinterpret_cast<const __m256i_u*>(weights)[tap / kEvery * 2 + v];
        I32 products;
        asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                     : "+x"(sums[pixel][v]), "=x"(products)
                     : "x"(words[v]), "m"(own));
      }
    }
  }

  FXQ_INLINE void multiply(const uint8_t* line, int64_t down, int64_t across,
                           const int32_t* weights) {
    const auto step = [&](const uint8_t*& at) FXQ_INLINE {
      at += across;
      asm volatile("" : "+r"(at));  // or each tap's offset would want a register
    };
    for (int y = 0; y + 1 < kSide; y += 2, line += 2 * down, weights += kSide * kSlideColumns) {
      const uint8_t* at = line;
      FXQ_UNROLL
      for (int x = 0; x < kInputs; ++x, step(at))
        add<1>(x, load_widened(at), load_widened(at + down), weights);
    }
    I32 current = load_widened(line);
    FXQ_UNROLL
    for (int x = 0; x < kInputs; ++x) {
      step(line);
      const I32 next = x + 1 < kInputs ? load_widened(line) : current;
      add<2>(x, current, next, weights);
      current = next;
    }
  }

  I32 sums[kPixels][2];
};

FXQ_INLINE inline __m256i in_slide_order(const void* values, int v) {
  const auto* quarters = static_cast<const __m128i_u*>(values);
  return _mm256_loadu2_m128i(quarters + 2 + v, quarters + v);
}

// As RoundColumns does, for two pixels from column `c` on.
template <Curve kCurve>
FXQ_INLINE inline void round_columns(const Epilogue& e, int64_t c, F32 (&values)[4]) {
  const auto inverse = [&](int i)
                           FXQ_INLINE { return (F32)in_slide_order(e.inverse_scale + c, i % 2); };
  apply_curve<kCurve>(values);
  FXQ_UNROLL
  for (int i = 0; i < 4; ++i) {
    const F32 zero_point = (F32)in_slide_order(e.zero_point + c, i % 2);
    if (kCurve != kNoCurve) {
      values[i] = values[i] * inverse(i) + zero_point;
    } else {
      const F32 low = inverse(i) * e.float_min, high = inverse(i) * e.float_max;
      values[i] = rounded_from(zero_point, min(max(values[i], low), high));
    }
  }
}

template <int kPixels, int kSide, int kStride, bool kIsPerChannel>
FXQ_NOINLINE void slide_pixels(const Slide& s, const Narrower& narrow, int64_t first) {
  constexpr int kWords = kSide / 2 * kSide + kSide / 2 + 1;
  const Epilogue& e = s.out;
  const int64_t down = s.down, across = s.across, columns = e.columns, stride = e.stride;
  const uint8_t* image = s.image + first * kStride * across;
  uint8_t* bytes = e.bytes + first * stride;
  const int32_t* weights = s.weights;
  const Curve curve = e.curve;
  for (int64_t block = 0; block < columns;
       block += kSlideColumns, weights += kWords * kSlideColumns) {
    const int64_t c = lesser(block, columns - kSlideColumns);
    SlideTile<kPixels, kSide, kStride> tile;
    FXQ_UNROLL
    for (int i = 0; i < 2 * kPixels; ++i)
      tile.sums[i / 2][i % 2] = (I32)in_slide_order(e.offset + c, i % 2);
    tile.multiply(image + c, down, across, weights);
    const F32 multiplier[] = {(F32)in_slide_order(e.multiplier + c, 0),
                              (F32)in_slide_order(e.multiplier + c, 1)};
    FXQ_UNROLL
    for (int pixel = 0; pixel < kPixels; pixel += 2) {
      const int next = pixel + 1 < kPixels ? pixel + 1 : pixel;
      const auto value = [&](int p, int v)
                             FXQ_INLINE { return to_float(tile.sums[p][v]) * multiplier[v]; };
      F32 values[] = {value(pixel, 0), value(pixel, 1), value(next, 0), value(next, 1)};
      if constexpr (kIsPerChannel) {
        if (curve == kSilu) round_columns<kSilu>(e, c, values);
        if (curve == kHardswish) round_columns<kHardswish>(e, c, values);
        if (curve == kNoCurve) round_columns<kNoCurve>(e, c, values);
      }
      const __m256i halves = narrow.by_halves(values[0], values[1], values[2], values[3]);
      store_rows<2>(bytes + pixel * stride + c, (next - pixel) * stride,
                    (U8)_mm256_permute4x64_epi64(halves, 0xd8));
    }
  }
}

inline void slide(const Slide& s) {
  constexpr int kMost = 4;
  const Narrower narrow(s.out.target);
  with_constant<3>(s.side / 2, [&](auto half) {
    with_constant<2>(s.stride, [&](auto stride) {
      for (int64_t first = 0; first < s.out.rows; first += kMost) {
        with_constant<kMost>(s.out.rows - first, [&](auto pixels) {
          constexpr int kSide = 2 * half.value + 1;
          if (s.out.zero_point)
            slide_pixels<pixels.value, kSide, stride.value, true>(s, narrow, first);
          else
            slide_pixels<pixels.value, kSide, stride.value, false>(s, narrow, first);
        });
      }
    });
  });
}

inline constexpr auto kSlide = slide;

#else

inline constexpr void (*kSlide)(const Slide&) = nullptr;

#endif

}  // namespace fxq::kernels::FXQ_ISA
