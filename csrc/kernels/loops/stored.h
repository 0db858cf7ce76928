// Products with int8 weights that lie as the model stores them, one row for each output.
#pragma once

#include "kernels/loops/weight_only.h"

namespace fxq::kernels::FXQ_ISA {

// How to multiply one vector of each kind of activation.
struct ByteSteps {
  using Activation = uint8_t;
  using Sums = I32;
  static constexpr int kStep = kVectorBytes;
  static constexpr int kShift = kDotIsSigned ? 128 : 0;
  static constexpr int64_t kChunk = 4096;

  static I32 activations(const uint8_t* a) { return load_quads(a); }
  static I32 weights(const int8_t* w) { return load<I32>(w); }
  static I32 add(I32 sums, I32 a, I32 w) { return dot4(sums, a, w); }
  static I32 lanes(I32 sums) { return sums; }
};

struct WideSteps {
  using Activation = int16_t;
  using Sums = PairSums;
  static constexpr int kStep = kVectorBytes / 2;
  // A quarter of these products, at 32767 * 128 each, just fits int32.
  static constexpr int64_t kChunk = 2048;

  static I32 activations(const int16_t* a) { return load<I32>(a); }
  static I32 weights(const int8_t* w) { return load_widened(w); }
  static PairSums add(PairSums sums, I32 a, I32 w) { return add_pairs(sums, a, w); }
  static I32 lanes(PairSums sums) { return pair_lanes(sums); }
};

// Doubles hold every such sum exactly, and convert to float32 a vector at a time.
using BlockSums = double[kStoredColumns];

template <typename Steps>
struct StoredTile {
  using Activation = typename Steps::Activation;

  const Activation* a;
  int64_t a_stride;
  const int8_t* weights;
  int64_t depth;

  // Adds the products from `begin` to `end` for some columns that are `apart` bytes apart. It
  // fetches `ahead` of each meanwhile.
  template <int kRows, int kColumns, typename Totals>
  FXQ_INLINE void add(int64_t column, int64_t apart, int64_t ahead, int64_t begin, int64_t end,
                      const Totals& total_of) const {
    typename Steps::Sums sums[kRows][kColumns] = {};
    const int8_t* w = weights + column * depth;
    const auto step = [&](const auto& weights_of, const auto& activations_of) FXQ_INLINE {
      I32 loaded[kColumns];
      FXQ_UNROLL
      for (int c = 0; c < kColumns; ++c) loaded[c] = weights_of(w + c * apart);
      FXQ_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const I32 x = activations_of(a + r * a_stride);
        FXQ_UNROLL
        for (int c = 0; c < kColumns; ++c) sums[r][c] = Steps::add(sums[r][c], x, loaded[c]);
      }
    };
    const auto whole_step = [&](int64_t k) FXQ_INLINE {
      step([&](const int8_t* column) FXQ_INLINE { return Steps::weights(column + k); },
           [&](const Activation* row) FXQ_INLINE { return Steps::activations(row + k); });
    };
    int64_t k = begin;
    for (; k + kLine <= end; k += kLine) {
      FXQ_UNROLL
      for (int c = 0; c < kColumns; ++c) fetch_weights(w + c * apart + ahead + k);
      FXQ_UNROLL
      for (int i = 0; i < kLine; i += Steps::kStep) whole_step(k + i);
    }
    for (; k + Steps::kStep <= end; k += Steps::kStep) whole_step(k);
    if (const int rest = int(end - k)) {
      step(
          [&](const int8_t* column) FXQ_INLINE {
            const U8 part = load_part(column + k, rest);
            return Steps::weights(reinterpret_cast<const int8_t*>(&part));
          },
          [&](const Activation* row) FXQ_INLINE {
            const U8 part = load_part(row + k, rest * sizeof *row);
            return Steps::activations(reinterpret_cast<const Activation*>(&part));
          });
    }
    FXQ_UNROLL
    for (int r = 0; r < kRows; ++r) {
      FXQ_UNROLL
      for (int c = 0; c < kColumns; ++c) total_of(r, c) += sum_of(Steps::lanes(sums[r][c]));
    }
  }
};

// Calls finish(row, first column, count, sums) for each row from `row` on, in the tallest tiles
// that fit.
template <int kRows, typename Steps, typename Finish>
void stored_rows(const StoredTile<Steps> all, int64_t row, int64_t rows, int64_t columns,
                 const Finish& finish) {
  constexpr int kColumns = kRows > 2 && kAccumulators < 24 ? 2 : 4;
  for (; row + kRows <= rows; row += kRows) {
    const StoredTile<Steps> tile{all.a + row * all.a_stride, all.a_stride, all.weights, all.depth};
    BlockSums totals[kRows] = {};
    // A chunk of these rows stays in the first-level cache while the columns pass.
    for (int64_t begin = 0; begin < all.depth; begin += Steps::kChunk) {
      const int64_t end = lesser(all.depth, begin + Steps::kChunk), next = kColumns * all.depth;
      int64_t c = 0;
      const auto total_of = [&](int r, int i) FXQ_INLINE -> double& { return totals[r][c + i]; };
      for (; c + kColumns <= columns; c += kColumns)
        tile.template add<kRows, kColumns>(c, all.depth, next, begin, end, total_of);
      for (; c < columns; ++c)
        tile.template add<kRows, 1>(c, all.depth, next, begin, end, total_of);
    }
    for (int r = 0; r < kRows; ++r) finish(row + r, 0, columns, totals[r]);
  }
  if constexpr (kRows > 1) stored_rows<kRows - 1>(all, row, rows, columns, finish);
}

// The same for a few rows, with the columns read as several long strands.
template <int kRows, int kCount, typename Steps, typename Finish>
void stored_strands(const StoredTile<Steps> tile, int64_t first, int64_t length,
                    const Finish& finish) {
  for_each_vector<kStoredColumns>(length, [&](int64_t start, int count) {
    BlockSums totals[kRows][kCount];
    for (int c = 0; c < count; ++c) {
      const auto total_of = [&](int r, int i) FXQ_INLINE -> double& { return totals[r][i][c]; };
      for (int i = 0; i < kRows * kCount; ++i) total_of(i / kCount, i % kCount) = 0;
      for (int64_t begin = 0; begin < tile.depth; begin += Steps::kChunk) {
        tile.template add<kRows, kCount>(first + start + c, length * tile.depth, kAhead, begin,
                                         lesser(tile.depth, begin + Steps::kChunk), total_of);
      }
    }
    for (int i = 0; i < kRows * kCount; ++i) {
      finish(i / kCount, first + i % kCount * length + start, count,
             totals[i / kCount][i % kCount]);
    }
  });
}

template <typename Steps, typename Finish>
FXQ_INLINE inline void stored_product(const StoredTile<Steps> all, int64_t rows, int64_t columns,
                                      const Finish& finish) {
  if (rows > kFewRows) return stored_rows<4>(all, 0, rows, columns, finish);
  with_constant<kFewRows>(rows, [&](auto height) {
    stored_strands<height.value, kStrands>(all, 0, columns / kStrands, finish);
    stored_strands<height.value, 1>(all, columns - columns % kStrands, columns % kStrands, finish);
  });
}

inline void stored_gemm(const StoredGemm& g) {
  const StoredTile<ByteSteps> all{g.a, g.a_stride, g.weights, g.depth};
  stored_product(all, g.rows, g.columns,
                 [&](int64_t row, int64_t first, int64_t count, const double* sums) {
                   for (int64_t c = first; c < first + count; ++c) {
                     g.acc[row * g.acc_stride + c] =
                         int32_t(sums[c - first]) + ByteSteps::kShift * g.weight_sums[c];
                   }
                 });
}

inline void weight_only_8(const WideProduct& p, const int8_t* weights, const float* scales) {
  const StoredTile<WideSteps> all{p.x, p.depth, weights, p.depth};
  stored_product(
      all, p.rows, p.columns, [&](int64_t row, int64_t first, int64_t count, const double* sums) {
        for_each_vector(count, [&](int64_t c, int lanes) FXQ_INLINE {
          finish_wide(p, row, first + c, lanes,
                      load_floats(sums + c, lanes) * load_floats(scales + first + c, lanes));
        });
      });
}

}  // namespace fxq::kernels::FXQ_ISA
