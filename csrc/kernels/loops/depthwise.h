// Depthwise convs in two passes: bundle the taps of each channel into words, then multiply those.
#pragma once

#include <type_traits>

#include "kernels/loops/tile.h"

namespace fxq::kernels::FXQ_ISA {

inline void bundle(const Bundling& arguments) {
  const Bundling b = arguments;
  if (b.n < kBundledAtOnce) {
    U8 parts[kDepthStep] = {};
    const uint8_t* from[kDepthStep] = {};
    for (int i = 0; i < kTiling.bundle; ++i) {
      parts[i] = load_part(b.from[i], int(b.n));
      from[i] = reinterpret_cast<const uint8_t*>(parts + i);
    }
    int32_t words[kBundledAtOnce];
    store_bundles(words, from, 0);
    __builtin_memcpy(b.words, words, b.n * sizeof *words);
    return;
  }
  const int64_t last = b.n - kBundledAtOnce;
  for (int64_t i = 0; i < last; i += kBundledAtOnce) store_bundles(b.words + i, b.from, i);
  store_bundles(b.words + last, b.from, last);
}

template <int kRows, int kVectors>
FXQ_INLINE inline void depthwise_tile(const Depthwise& d, int64_t row, int32_t* to) {
  using Lane = std::conditional_t<kTiling.bundle == kDepthStep, Quads, Pairs>;
  typename Lane::Sums sums[kRows][kVectors] = {};
  const int32_t* weights = d.weights;
  int64_t tap = 0;
  do {
    const int32_t* words = d.words + row * d.step + d.taps[tap];
    FXQ_UNROLL
    for (int v = 0; v < kVectors; ++v, weights += kLanes) {
      const I32 loaded = load<I32>(weights);
      FXQ_UNROLL
      for (int r = 0; r < kRows; ++r) {
        sums[r][v] = Lane::add(sums[r][v], load<I32>(words + r * d.step + v * kLanes), loaded);
      }
    }
  } while (++tap < d.tap_count);
  store_tile<Lane>(to, sums);
}

inline void depthwise(const Depthwise& d) {
  with_vectors(d.out.columns, [&]<int kVectors>(Constant<kVectors>) {
    constexpr int kMost = sizeof(PairSums) > sizeof(I32) || kTileRows<kVectors> < 4 ? 2 : 4;
    for_each_tile<kMost, kVectors>(d.out, [&](auto height, int64_t row, int32_t* sums) FXQ_INLINE {
      depthwise_tile<height.value, kVectors>(d, row, sums);
    });
  });
}

}  // namespace fxq::kernels::FXQ_ISA
