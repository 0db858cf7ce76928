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
  kFitsInt16,   // such weights, and activations that may just be added in int16, or just not
};
constexpr Scale kScales[] = {kAnyValues, kFullScale, kLargestSum, kFitsInt16};

std::vector<uint8_t> activations(Random& random, int64_t n, Scale scale) {
  if (scale == kAnyValues) return random.bytes(n);
  if (scale == kFitsInt16) {
    return generate(n, [&] {
      return uint8_t(random.one_in(150) ? random.pick({128, 129, 130, 255})
                                        : random.pick({127, 127, 127, 0}));
    });
  }
  return generate(n, [&] { return uint8_t(scale == kLargestSum ? 255 : random.pick({0, 255})); });
}

using Pair = std::array<int, 2>;

Pair limited_pair(Random& random, Scale scale, int64_t column) {
  if (scale >= kLargestSum) return column % 2 ? Pair{64, 64} : Pair{-64, -64};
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

int64_t width_of(const Trial& trial, int64_t columns) {
  const int lanes = trial.table.tiling.lanes;
  return (columns + lanes - 1) / lanes * lanes;
}

// Calls product(first column, epilogue) for each panel, and returns the sums that they leave.
template <typename Product>
const int32_t* sums_by_panel(Trial& trial, Shape out, Product product) {
  int32_t* sums = trial.output<int32_t>(out);
  const int64_t whole = trial.table.tiling.lanes * trial.table.tiling.vectors;
  for (int64_t first = 0; first < out.columns; first += whole) {
    Epilogue e{};
    e.rows = out.rows, e.columns = std::min(whole, out.columns - first), e.stride = out.stride;
    e.sums = sums + first;
    product(first, e);
  }
  return sums;
}

std::vector<int8_t> dense_panel(const int8_t* weights, int64_t columns, int64_t width,
                                int64_t depth) {
  std::vector<int8_t> panel(width * (sizeof(int32_t) + depth));
  for (int64_t column = 0; column < columns; ++column, weights += depth) {
    const int32_t header = 128 * std::accumulate(weights, weights + depth, 0);
    std::memcpy(&panel[column * sizeof header], &header, sizeof header);
    for (int64_t k = 0; k < depth; ++k) {
      panel[((1 + k / kDepthStep) * width + column) * kDepthStep + k % kDepthStep] = weights[k];
    }
  }
  return panel;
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

void test_dense(Suite& suite, Scale scale, int64_t rows, int64_t length, int64_t count,
                int64_t columns) {
  suite.check("dense", {scale, rows, length, count, columns}, [&](Trial& trial, Random& random) {
    const int64_t depth = length * count, first_input = random.pick({0, 3});
    const Shape in{rows, depth, depth + random.pick({0, 1, 4})};
    const Shape out{rows, columns, columns + random.pick({0, 5})};
    const uint8_t* a = trial.input(activations(random, in.size(), scale));
    const auto weights = limited_weights(random, columns, depth, scale);
    int64_t row = 0, segment = 0;
    const auto* starts = trial.input(generate(rows, [&] { return a + row++ * in.stride; }));
    const auto* segments =
        trial.input(generate(count, [&] { return segment++ * length - first_input; }));
    // Some instruction sets round a tile's sums without storing them, so bytes are compared too.
    const int64_t room = columns + kPanelColumns;
    const auto* offset = trial.input(generate(room, [&] { return random.between(-9000, 9000); }));
    const auto* multiplier =
        trial.input(generate(room, [&] { return random.multiplier(0.005f / depth); }));
    const Operand residual{trial.input(random.bytes(out.size())), random.byte(), 0.3f};
    const bool has_residual = random.one_in(2);
    const Target target = random.target();
    uint8_t* bytes = trial.output<uint8_t>(out);
    const int32_t* sums = sums_by_panel(trial, out, [&](int64_t first, const Epilogue& e) {
      const int8_t* panel = trial.input(
          dense_panel(&weights[first * depth], e.columns, width_of(trial, e.columns), depth));
      Dense product{starts, segments, first_input, count, length, panel, {panel, depth}, e, {}};
      std::vector<uint8_t> marks(rows * depth / kDepthStep);
      if (trial.call(trial.table.mark_loud, product, marks.data())) product.marks = marks.data();
      trial.call(trial.table.dense, product);
      Epilogue& rounded = product.out;
      rounded.offset = offset + first, rounded.multiplier = multiplier + first;
      rounded.sums = nullptr, rounded.bytes = bytes + first, rounded.target = target;
      if (has_residual) rounded.residual = residual, rounded.residual.data += first;
      trial.call(trial.table.dense, product);
    });
    expect_product(trial, a, in, weights.data(), sums, out);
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

// Depthwise and Winograd weights have no pair limit.
std::vector<int8_t> any_weights(Random& random, int64_t n, Scale scale) {
  return generate(n, [&]() -> int8_t {
    if (scale == kLargestSum) return -128;
    return scale == kFullScale ? random.pick({-128, 127}) : random.between(-128, 127);
  });
}

// `weights` is [channel][tap].
std::vector<int32_t> depthwise_panel(const int8_t* weights, int64_t columns, int64_t width,
                                     int64_t taps, int bundle) {
  std::vector<int32_t> panel(taps / bundle * width);
  const int bits = 32 / bundle;
  for (int64_t c = 0; c < columns; ++c) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      const uint32_t field = uint32_t(weights[c * taps + tap]) & ((1u << bits) - 1);
      panel[tap / bundle * width + c] |= int32_t(field << tap % bundle * bits);
    }
  }
  return panel;
}

// Each tap has a line of pixels of its own.
void test_depthwise(Suite& suite, Scale scale, int64_t pixels, int64_t channels, int64_t taps) {
  suite.check("depthwise", {scale, pixels, channels, taps}, [&](Trial& trial, Random& random) {
    const int bundle = trial.table.tiling.bundle;
    const int64_t n = pixels * channels;
    const uint8_t* lines = trial.input(activations(random, taps * n, scale));
    const auto weights = any_weights(random, channels * taps, scale);
    std::vector<int32_t> words(taps / bundle * n + kPanelColumns);
    std::vector<int64_t> places;
    for (int64_t tap = 0; tap < taps; tap += bundle) {
      Bundling bundling{{}, n, &words[places.emplace_back(tap / bundle * n)]};
      for (int i = 0; i < bundle; ++i) bundling.from[i] = lines + (tap + i) * n;
      trial.call(trial.table.bundle, bundling);
    }
    trial.expect(std::count(words.end() - kPanelColumns, words.end(), 0) == kPanelColumns,
                 "writes past its words");
    const int32_t* fenced = trial.input(words);
    const Shape out{pixels, channels, channels + random.pick({0, 5})};
    const int32_t* sums = sums_by_panel(trial, out, [&](int64_t first, const Epilogue& e) {
      const auto panel = depthwise_panel(&weights[first * taps], e.columns,
                                         width_of(trial, e.columns), taps, bundle);
      trial.call(trial.table.depthwise,
                 {fenced + first, channels, places.data(), std::ssize(places), panel.data(), e});
    });
    for (int64_t i = 0; i < n; ++i) {
      int64_t sum = 0;
      for (int64_t t = 0; t < taps; ++t) sum += lines[t * n + i] * weights[i % channels * taps + t];
      trial.expect(sums[i / channels * out.stride + i % channels] == sum,
                   "differs from the plain loop");
    }
  });
}

// `weights` is [column][tap][input].
std::vector<int8_t> winograd_taps(const int8_t* weights, int64_t columns, int64_t width,
                                  int64_t inputs, int64_t depth) {
  std::vector<int8_t> taps(9 * depth * width);
  for (int64_t i = 0; i < columns * 9 * inputs; ++i) {
    const int64_t input = i % inputs, tap = i / inputs % 9, column = i / inputs / 9;
    taps[((input / 2 * 9 + tap) * width + column) * 2 + input % 2] = weights[i];
  }
  return taps;
}

// One line of tiles, which the output's edges may cut.
void test_winograd(Suite& suite, Scale scale, int64_t count, int64_t inputs, int64_t columns) {
  suite.check("winograd", {scale, count, inputs, columns}, [&](Trial& trial, Random& random) {
    const int64_t height = random.between(1, kTileSide),
                  width = count * kTileSide - random.between(0, 3);
    const int64_t line = (count * kTileSide + 2) * inputs, depth = inputs + inputs % 2;
    const uint8_t* image =
        trial.input(activations(random, kPatchSide * line + 2 * kPanelColumns, scale));
    const auto weights = any_weights(random, columns * 9 * inputs, scale);
    std::vector<const uint8_t*> patches;
    std::vector<TilePlace> places;
    for (int64_t x = 0; x < width; x += kTileSide) {
      patches.push_back(image + x * inputs);
      places.push_back({x, int32_t(height), int32_t(std::min<int64_t>(kTileSide, width - x))});
    }
    const int64_t stride = count * depth + 2 * kPanelColumns;
    std::vector<int16_t> points(kPatchPoints * stride);
    trial.call(trial.table.winograd_input,
               {patches.data(), count, line, inputs, points.data(), stride, depth});
    const Shape out{height * width, columns, columns + random.pick({0, 5})};
    const int32_t* sums = sums_by_panel(trial, out, [&](int64_t first, const Epilogue& e) {
      const int64_t whole = width_of(trial, e.columns);
      const auto taps =
          winograd_taps(&weights[first * 9 * inputs], e.columns, whole, inputs, depth);
      const bool keeps = count % 2;
      std::vector<int16_t> panel((keeps ? kPatchPoints : kPatchSide) * depth * whole);
      std::vector<int32_t> scratch(kPatchPoints * (count + 1) * whole);
      Winograd product{points.data(),  stride,        depth,        count,
                       taps.data(),    taps.data(),   panel.data(), keeps,
                       scratch.data(), places.data(), width,        e};
      trial.call(trial.table.winograd, product);
      if (keeps) product.taps = nullptr, trial.call(trial.table.winograd, product);
    });
    std::vector<uint8_t> windows;
    for (int64_t pixel = 0; pixel < out.rows; ++pixel) {
      for (int64_t y = 0; y < 3; ++y) {
        const uint8_t* from = image + (pixel / width + y) * line + pixel % width * inputs;
        windows.insert(windows.end(), from, from + 3 * inputs);
      }
    }
    expect_product(trial, windows.data(), {out.rows, 9 * inputs, 9 * inputs}, weights.data(), sums,
                   out);
  });
}

}  // namespace

void test_multiply(Suite& suite) {
  for (const Scale scale : kScales) {
    // Tiles are up to 8 rows tall and 64 columns wide. This makes every size of them.
    for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 17, 43}) {
      for (const int64_t columns : {1, 8, 16, 23, 48, 64, 71}) {
        test_dense(suite, scale, rows, 4, 1, columns);
        test_dense(suite, scale, rows, 12, 3, columns);
        test_dense(suite, scale, rows, rows % 2 ? 32 : 72, 1 + rows % 3, columns);
        for (const int64_t taps : {4, 12}) test_depthwise(suite, scale, rows, columns, taps);
        test_winograd(suite, scale, rows, rows < 4 ? 33 : 2, columns);
      }
    }
    test_dense(suite, scale, 7, 1536, 3, 32);  // sums that pass 2^24
    test_winograd(suite, scale, 2, kWinogradLimit / (9 * 255 * 128), 5);
    for (int64_t rows = 1; rows <= 9; ++rows) {
      for (const int64_t depth : {2, 16, 34, 96}) {
        for (const int64_t columns : {1, 7, kStoredColumns}) {
          test_stored_gemm(suite, scale, rows, depth, columns);
        }
      }
    }
    test_stored_gemm(suite, scale, 5, 9002, 5);
    test_stored_gemm(suite, scale, kFewRows, 9002, 5);
    test_stored_gemm(suite, scale, 1, 130, 5 * kStoredColumns + 3);
  }
}

}  // namespace fxq::tests
