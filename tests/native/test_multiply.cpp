#include <array>
#include <cstring>
#include <numeric>

#include "suite.h"

namespace fxq::tests {
namespace {

enum Scale {
  kAnyValues,
  kFullScale,   // activations of 0 and 255, and weights at their limit
  kLargestSum,  // the same, with every product of a column pulling one way
};
constexpr Scale kScales[] = {kAnyValues, kFullScale, kLargestSum};

std::vector<uint8_t> activations(Random& random, int64_t n, Scale scale) {
  if (scale == kAnyValues) return random.bytes(n);
  return generate(n, [&] { return uint8_t(scale == kLargestSum ? 255 : random.pick({0, 255})); });
}

using Pair = std::array<int, 2>;

Pair limited_pair(Random& random, Scale scale, int64_t column) {
  if (scale == kLargestSum) return column % 2 ? Pair{64, 64} : Pair{-64, -64};
  if (scale == kFullScale) {
    return random.pick<Pair>({{127, 1},
                              {1, 127},
                              {64, 64},
                              {-64, -64},
                              {-128, 0},
                              {0, -128},
                              {-127, -1},
                              {127, -128},
                              {-128, 127}});
  }
  const int first = random.between(-128, 127);
  return {first, random.between(std::max(-128, -128 - first), std::min(127, 128 - first))};
}

// [column][depth]
std::vector<int8_t> limited_weights(Random& random, int64_t columns, int64_t depth, Scale scale) {
  std::vector<int8_t> weights;
  for (int64_t i = 0; i < columns * depth; i += 2) {
    for (const int weight : limited_pair(random, scale, i / depth)) weights.push_back(weight);
  }
  return weights;
}

std::vector<int8_t> pack_panels(const std::vector<int8_t>& weights, int64_t panels, int64_t depth) {
  constexpr int64_t kHeader = kPanelColumns * sizeof(int32_t);
  const int64_t panel_bytes = kHeader + kPanelColumns * depth;
  std::vector<int8_t> packed(panels * panel_bytes);
  for (int64_t column = 0; column < panels * kPanelColumns; ++column) {
    const int8_t* from = &weights[column * depth];
    int8_t* panel = &packed[column / kPanelColumns * panel_bytes];
    const int64_t lane = column % kPanelColumns;
    const int32_t header = 128 * std::accumulate(from, from + depth, 0);
    std::memcpy(panel + lane * sizeof header, &header, sizeof header);
    for (int64_t k = 0; k < depth; ++k) {
      panel[kHeader + (k / kDepthStep * kPanelColumns + lane) * kDepthStep + k % kDepthStep] =
          from[k];
    }
  }
  return packed;
}

void expect_product(Trial& trial, const uint8_t* a, Shape in, const int8_t* weights,
                    const int32_t* acc, Shape out) {
  for (int64_t row = 0; row < out.rows; ++row) {
    for (int64_t column = 0; column < out.columns; ++column) {
      int64_t sum = 0;
      for (int64_t k = 0; k < in.columns; ++k) {
        sum += a[row * in.stride + k] * weights[column * in.columns + k];
      }
      trial.expect(acc[row * out.stride + column] == sum, "differs from the plain loop");
    }
  }
}

void test_gemm(Suite& suite, Scale scale, int64_t rows, int64_t depth, int64_t panels) {
  suite.check("gemm", {scale, rows, depth, panels}, [&](Trial& trial, Random& random) {
    const int64_t columns = panels * kPanelColumns;
    const Shape in{rows, depth, depth + random.pick({0, 1, 4})};
    const Shape out{rows, columns, columns + random.pick({0, 5})};
    const uint8_t* a = trial.input(activations(random, in.size(), scale));
    const auto weights = limited_weights(random, columns, depth, scale);
    const int8_t* packed = trial.input(pack_panels(weights, panels, depth));
    int32_t* acc = trial.output<int32_t>(out);
    trial.call(trial.table.gemm, {a, in.stride, rows, depth, packed, panels, acc, out.stride});
    expect_product(trial, a, in, weights.data(), acc, out);
  });
}

void test_stored_gemm(Suite& suite, Scale scale, int64_t rows, int64_t depth, int64_t columns) {
  suite.check("stored gemm", {scale, rows, depth, columns}, [&](Trial& trial, Random& random) {
    const Shape in{rows, depth, depth + random.pick({0, 1})};
    const Shape out{rows, columns, columns + random.pick({0, 5})};
    const uint8_t* a = trial.input(activations(random, in.size(), scale));
    const int8_t* weights = trial.input(limited_weights(random, columns, depth, scale));
    std::vector<int32_t> sums(columns);
    for (int64_t i = 0; i < columns * depth; ++i) sums[i / depth] += weights[i];
    int32_t* acc = trial.output<int32_t>(out);
    trial.call(trial.table.stored_gemm,
               {a, in.stride, rows, depth, weights, trial.input(sums), columns, acc, out.stride});
    expect_product(trial, a, in, weights, acc, out);
  });
}

// [channel][tap]. Depthwise weights have no pair limit.
std::vector<int8_t> depthwise_weights(Random& random, int64_t n, Scale scale) {
  return generate(n, [&]() -> int8_t {
    if (scale == kLargestSum) return -128;
    return scale == kFullScale ? random.pick({-128, 127}) : random.between(-128, 127);
  });
}

std::vector<int16_t> pack_blocks(const std::vector<int8_t>& weights, int64_t channels,
                                 int64_t taps) {
  std::vector<int16_t> packed;
  for (int64_t block = 0; block < channels; block += kChannelBlock) {
    const int64_t first = std::max<int64_t>(0, std::min(block, channels - kChannelBlock));
    for (int64_t pair = 0; pair < taps; pair += 2) {
      for (int64_t c = first; c < first + kChannelBlock; ++c) {
        for (const int64_t tap : {pair, pair + 1}) {
          packed.push_back(c < channels ? weights[c * taps + tap] : 0);
        }
      }
    }
  }
  return packed;
}

void test_depthwise(Suite& suite, Scale scale, int64_t channels, int64_t pairs) {
  suite.check("depthwise", {scale, channels, pairs}, [&](Trial& trial, Random& random) {
    constexpr int64_t kPixels = 3, kImagePixels = 5;
    const int64_t taps = 2 * pairs;
    const uint8_t* image = trial.input(activations(random, kImagePixels * channels, scale));
    const auto pointers = generate(
        kPixels * taps, [&] { return image + random.between(0, kImagePixels - 1) * channels; });
    const auto weights = depthwise_weights(random, channels * taps, scale);
    // A whole block is written even when there are fewer channels.
    const int64_t written = std::max<int64_t>(channels, kChannelBlock);
    const Shape out{kPixels, written, written + random.pick({0, 5})};
    int32_t* acc = trial.output<int32_t>(out);
    trial.call(trial.table.depthwise,
               {trial.input(pointers), pairs, kPixels, channels,
                trial.input(pack_blocks(weights, channels, taps)), acc, out.stride});

    for (int64_t pixel = 0; pixel < kPixels; ++pixel) {
      for (int64_t c = 0; c < channels; ++c) {
        int64_t sum = 0;
        for (int64_t t = 0; t < taps; ++t) {
          sum += pointers[pixel * taps + t][c] * weights[c * taps + t];
        }
        trial.expect(acc[pixel * out.stride + c] == sum, "differs from the plain loop");
      }
    }
  });
}

}  // namespace

void test_multiply(Suite& suite) {
  for (const Scale scale : kScales) {
    // Blocks are 2, 4 or 5 rows tall, and this leaves every remainder after one and after two.
    for (int64_t rows = 1; rows <= 15; ++rows) {
      for (const int64_t depth : {4, 8, 12, 16, 20, 32, 36, 148}) {
        for (const int64_t panels : {1, 3}) test_gemm(suite, scale, rows, depth, panels);
      }
    }
    test_gemm(suite, scale, 7, 4608, 2);  // sums that pass 2^24
    for (int64_t rows = 1; rows <= 9; ++rows) {
      for (const int64_t depth : {2, 16, 34, 96}) {
        for (const int64_t columns : {1, 7, kStoredColumns}) {
          test_stored_gemm(suite, scale, rows, depth, columns);
        }
      }
    }
    test_stored_gemm(suite, scale, 5, 9002, 5);
    for (const int64_t channels : kLengths) {
      for (const int64_t pairs : {1, 2, 5, 13}) test_depthwise(suite, scale, channels, pairs);
    }
  }
}

}  // namespace fxq::tests
