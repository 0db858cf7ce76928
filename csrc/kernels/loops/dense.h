// Conv and linear as a product that reads its windows where they lie.
#pragma once

#include "kernels/loops/int16_sums.h"
#include "kernels/loops/tile.h"

namespace fxq::kernels::FXQ_ISA {

template <int kRows, int kVectors, typename Finish>
FXQ_NOINLINE void dense_tile(const Dense& d, int64_t row, const Finish& finish,
                             Fetcher& shared_fetcher) {
  Fetcher fetcher = shared_fetcher;
  I32 sums[kRows][kVectors];
  const uint8_t* rows[kRows];
  FXQ_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = d.rows[row + r];
    FXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = kDotIsSigned ? load<I32>(d.panel + v * kVectorBytes) : finish.start(v);
    }
  }
  const int8_t* weights = d.panel + kVectors * kVectorBytes;
  int64_t segment = 0;
  do {
    const int64_t begin = d.segments[segment] + d.first_input;
    accumulate<Quads>(sums, rows, begin, begin + d.segment_depth, weights, fetcher);
  } while (++segment < d.segment_count);
  shared_fetcher.next = fetcher.next;
  finish(row, sums);
}

inline void dense(const Dense& d) {
  if (dense_by_marks(d)) return;
  with_vectors(d.out.columns, [&]<int kVectors>(Constant<kVectors>) {
    constexpr int kMost = kTileRows<kVectors>;
    const int64_t tiles = (d.out.rows + kMost - 1) / kMost;
    Fetcher fetcher(d.upcoming, tiles * d.segment_count * d.segment_depth / kDepthStep);
    RowFetcher rows(d.later, tiles);
    for_each_byte_tile<kMost, kVectors>(d.out, [&](auto height, int64_t row, const auto& finish) {
      rows.advance();
      dense_tile<height.value, kVectors>(d, row, finish, fetcher);
    });
  });
}

}  // namespace fxq::kernels::FXQ_ISA
