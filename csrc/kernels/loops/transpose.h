// Moves data between channels-first and channels-last at the edges of an int8 region.
#pragma once

#include "kernels/simd/simd.h"

#if defined(__clang__)
#define FXQ_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define FXQ_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a){__VA_ARGS__})
#endif

namespace fxq::kernels::FXQ_ISA {

// 16-byte rows on every instruction set: wider shuffles do not cross 128-bit halves cheaply.
using ByteRow = uint8_t __attribute__((vector_size(16)));
using WordRow = uint32_t __attribute__((vector_size(16)));

inline ByteRow load_row(const uint8_t* x) { return load<ByteRow>(x); }
inline WordRow load_row(const uint32_t* x) { return load<WordRow>(x); }

inline void interleave(ByteRow a, ByteRow b, ByteRow* out) {
  out[0] = FXQ_SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  out[1] = FXQ_SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
}
inline void interleave(WordRow a, WordRow b, WordRow* out) {
  out[0] = FXQ_SHUFFLE(a, b, 0, 4, 1, 5);
  out[1] = FXQ_SHUFFLE(a, b, 2, 6, 3, 7);
}

// Interleaving the two halves of a square log2(size) times transposes it.
template <typename T>
FXQ_INLINE inline void transpose_square(const T* from, int64_t from_stride, T* to,
                                        int64_t to_stride) {
  constexpr int kSize = 16 / sizeof(T);
  decltype(load_row(from)) rows[kSize], next[kSize];
  FXQ_UNROLL
  for (int i = 0; i < kSize; ++i) rows[i] = load_row(from + i * from_stride);
  FXQ_UNROLL
  for (int round = 1; round < kSize; round *= 2) {
    FXQ_UNROLL
    for (int i = 0; i < kSize / 2; ++i) interleave(rows[i], rows[i + kSize / 2], next + 2 * i);
    FXQ_UNROLL
    for (int i = 0; i < kSize; ++i) rows[i] = next[i];
  }
  FXQ_UNROLL
  for (int i = 0; i < kSize; ++i) store(to + i * to_stride, rows[i]);
}

// Three planes of a photo become pixels. With the count fixed, compilers vectorise this.
template <typename T>
void interleave_three(const T* __restrict from, int64_t stride, T* __restrict to, int64_t n) {
  for (int64_t i = 0; i < n; ++i) {
    for (int plane = 0; plane < 3; ++plane) to[3 * i + plane] = from[plane * stride + i];
  }
}

template <typename T>
void transpose(const Transpose& arguments) {
  constexpr int64_t kSize = 16 / sizeof(T);
  const auto [source, from_stride, destination, to_stride, rows, columns] = arguments;
  const T* from = static_cast<const T*>(source);
  T* to = static_cast<T*>(destination);
  if (rows == 3 && to_stride == 3) return interleave_three(from, from_stride, to, columns);
  if (rows < kSize || columns < kSize) {
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < columns; ++c) to[c * to_stride + r] = from[r * from_stride + c];
    }
    return;
  }
  // The last square on each side overlaps the one before it.
  for (int64_t column = 0; column < columns; column += kSize) {
    const int64_t c = lesser(column, columns - kSize);
    for (int64_t row = 0; row < rows; row += kSize) {
      const int64_t r = lesser(row, rows - kSize);
      transpose_square(from + r * from_stride + c, from_stride, to + c * to_stride + r, to_stride);
    }
  }
}

}  // namespace fxq::kernels::FXQ_ISA
