// What the products share: tiles of sums in registers.
#pragma once

#include "kernels/loops/epilogue.h"

namespace fxq::kernels::FXQ_ISA {

// Each row takes a general register for its pointer.
template <int kVectors>
inline constexpr int kTileRows = kAccumulators / kVectors < 8 ? kAccumulators / kVectors : 8;

// Calls body(Constant<vectors>) for a panel of this many columns.
template <typename Body>
FXQ_INLINE inline void with_vectors(int64_t columns, const Body& body) {
  with_constant<kTiling.vectors>((columns + kLanes - 1) / kLanes, body);
}

// Covers the rows with tiles of nearly one height, since a low one cannot keep the multipliers
// busy. Calls body(Constant<height>, first row, end) for each height.
template <int kMost, typename Body>
FXQ_INLINE inline void for_each_height(int64_t rows, const Body& body) {
  const uint32_t tiles = uint32_t(rows + kMost - 1) / kMost, low = uint32_t(rows) / tiles;
  const int64_t bounds[] = {0, (rows - low * tiles) * (low + 1), rows};
  for (int part = bounds[1] == 0; part < 2; ++part) {
    with_constant<kMost>(low + 1 - part, [&](auto height) FXQ_INLINE {
      body(height, bounds[part], bounds[part + 1]);
    });
  }
}

// The two ways to multiply a lane.
struct Quads {
  using Sums = I32;
  static I32 spread(const uint8_t* a) { return load_quad(a); }
  static Sums add(Sums sums, I32 a, I32 weights) { return dot4(sums, a, weights); }
  static I32 lanes(Sums sums) { return sums; }
};

struct Pairs {
  using Sums = PairSums;
  static I32 spread(const uint8_t* a) { return splat(load<int32_t>(a)); }
  static Sums add(Sums sums, I32 a, I32 weights) { return add_pairs(sums, a, weights); }
  static I32 lanes(Sums sums) { return pair_lanes(sums); }
};

// Spreads the fetching of what comes next over the steps of a product, at most a line to each.
struct Fetcher {
  Fetcher(Upcoming upcoming, int64_t steps)
      : next(static_cast<const char*>(upcoming.data)),
        step(lesser(64, (upcoming.bytes + steps - 1) / steps)) {}

  FXQ_INLINE void advance() {
    __builtin_prefetch(next, 0, 2);
    next += step;
  }

  const char* next;
  int64_t step;
};

// The same for activations, between tiles, since a step has no registers to spare for them.
class RowFetcher {
 public:
  RowFetcher(const Upcoming (&later)[kRowStreams], int64_t tiles) {
    for (const auto [data, bytes] : later) {
      if (bytes > 0)
        streams_[count_++] = {static_cast<const char*>(data), (bytes / 64 + tiles) / tiles};
    }
  }

  FXQ_INLINE void advance() {
    for (int i = 0; i < count_; ++i) {
      auto [next, lines] = streams_[i];
      for (; lines > 0; --lines, next += 64) __builtin_prefetch(next, 0, 2);
      streams_[i].next = next;
    }
  }

 private:
  struct Stream {
    const char* next;
    int64_t lines;
  };

  Stream streams_[kRowStreams];
  int count_ = 0;
};

// Adds the products of bytes `begin` to `end` of each row, and moves `weights` past them.
template <typename Lane, int kRows, int kVectors>
FXQ_INLINE inline void accumulate(typename Lane::Sums (&sums)[kRows][kVectors],
                                  const uint8_t* const (&rows)[kRows], int64_t begin, int64_t end,
                                  const int8_t*& weights, Fetcher& fetcher) {
  int64_t k = begin;
  do {
    I32 loaded[kVectors];
    FXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) loaded[v] = load<I32>(weights + v * kVectorBytes);
    weights += kVectors * kVectorBytes;
    fetcher.advance();
    FXQ_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const I32 a = Lane::spread(rows[r] + k);
      FXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Lane::add(sums[r][v], a, loaded[v]);
    }
  } while ((k += kDepthStep) != end);
}

template <typename Lane, int kRows, int kVectors>
FXQ_INLINE inline void store_tile(int32_t* to, const typename Lane::Sums (&sums)[kRows][kVectors]) {
  FXQ_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FXQ_UNROLL
    for (int v = 0; v < kVectors; ++v)
      store(to + (r * kVectors + v) * kLanes, Lane::lanes(sums[r][v]));
  }
}

// Leaves a tile's sums in memory, as they are.
struct InMemory {
  FXQ_INLINE I32 start(int) const { return I32{}; }

  template <int kRows, int kVectors>
  FXQ_INLINE void operator()(int64_t, const I32 (&sums)[kRows][kVectors]) const {
    store_tile<Quads>(to, sums);
  }

  int32_t* to;
};

// Calls multiply(Constant<height>, first row, sums) for each tile, and finishes its sums. They pass
// through the first-level cache, since compilers spill a tile that is finished in its registers.
template <int kMost, int kVectors, typename Multiply>
FXQ_INLINE inline void for_each_tile(const Epilogue& out, const Multiply& multiply) {
  constexpr int kWidth = kVectors * kLanes, kBatch = 16;
  alignas(64) int32_t sums[(kBatch + kMost) * kWidth];
  const Finisher finish = finisher_for<kVectors>(out);
  int64_t done = 0;
  for_each_height<kMost>(out.rows, [&](auto height, int64_t row, int64_t end) FXQ_INLINE {
    while (row < end) {
      multiply(height, row, sums + (row - done) * kWidth);
      row += height.value;
      if (row - done >= kBatch || row == out.rows) {
        finish(out, {sums, kWidth, done, row - done});
        done = row;
      }
    }
  });
}

// The same, but it passes an InRegisters where that will do, and otherwise an InMemory.
template <int kMost, int kVectors, typename Multiply>
FXQ_INLINE inline void for_each_byte_tile(const Epilogue& out, const Multiply& multiply) {
  if constexpr (kVectors == 2 && kTiling.vectors == 2 && !kDotIsSigned) {
    const auto with = [&](const auto& finish) FXQ_INLINE {
      for_each_height<kMost>(out.rows, [&](auto height, int64_t row, int64_t end) FXQ_INLINE {
        for (; row < end; row += height.value) multiply(height, row, finish);
      });
    };
    if (out.bytes && !out.float_residual && out.columns == kVectors * kLanes) {
      if (out.residual.data) return with(InRegisters<AddResidual<Residual::kBytes>>(out));
      if (!out.zero_point) return with(InRegisters<AddResidual<Residual::kNone>>(out));
      if (out.curve == kSilu) return with(InRegisters<RoundColumns<kSilu>>(out));
      if (out.curve == kHardswish) return with(InRegisters<RoundColumns<kHardswish>>(out));
    }
  }
  for_each_tile<kMost, kVectors>(out, [&](auto height, int64_t row, int32_t* sums)
                                          FXQ_INLINE { multiply(height, row, InMemory{sums}); });
}

}  // namespace fxq::kernels::FXQ_ISA
