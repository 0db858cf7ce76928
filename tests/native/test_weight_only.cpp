#include <bit>
#include <cmath>

#include "suite.h"

namespace fxq::tests {
namespace {

// With `extreme`, every product is as large as it can be, and they all pull one way.
std::vector<int16_t> wide_rows(Random& random, int64_t n, bool extreme) {
  return generate(
      n, [&] { return int16_t(random.between(extreme ? kWideLimit : -kWideLimit, kWideLimit)); });
}

WideProduct product_of(Trial& trial, Random& random, int64_t rows, int64_t depth, int64_t columns,
                       bool extreme) {
  const Shape out{rows, columns, columns + random.pick({0, 3})};
  const auto scales = generate(rows, [&] { return random.multiplier(1e-4f); });
  return {trial.input(wide_rows(random, rows * depth, extreme)),
          trial.input(scales),
          rows,
          depth,
          columns,
          random.one_in(3) ? nullptr : trial.input(random.floats(columns, kTame)),
          random.pick({0.0f, -INFINITY}),
          random.pick({6.0f, INFINITY, INFINITY}),
          trial.output<float>(out),
          out.stride};
}

// `sum(row, column)` is the product before the row's scale.
template <typename Sum>
void expect_results(Trial& trial, const WideProduct& p, const Sum& sum) {
  for (int64_t row = 0; row < p.rows; ++row) {
    for (int64_t c = 0; c < p.columns; ++c) {
      const float v = sum(row, c) * p.row_scales[row] + (p.bias ? p.bias[c] : 0);
      trial.expect(p.y[row * p.y_stride + c] == std::clamp(v, p.min, p.max),
                   "differs from the plain loop");
    }
  }
}

void test_8_bits(Suite& suite, int64_t rows, int64_t depth, int64_t columns, bool extreme) {
  suite.check("weight_only_8", {rows, depth, columns, extreme}, [&](Trial& trial, Random& random) {
    const WideProduct p = product_of(trial, random, rows, depth, columns, extreme);
    const int8_t* weights = trial.input(generate(
        columns * depth, [&] { return int8_t(random.between(-128, extreme ? -128 : 127)); }));
    const float* scales = trial.input(generate(columns, [&] { return random.multiplier(0.01f); }));
    trial.call(trial.table.weight_only_8, p, weights, scales);
    expect_results(trial, p, [&](int64_t row, int64_t c) {
      int64_t sum = 0;
      for (int64_t k = 0; k < depth; ++k) sum += p.x[row * depth + k] * weights[c * depth + k];
      return float(sum) * scales[c];
    });
  });
}

int code_at(const Int4Weights& w, int64_t depth, int64_t column, int64_t k) {
  const int64_t word =
      (column / kPanelColumns * depth + k) / kInt4PerWord * kPanelColumns + column % kPanelColumns;
  const int64_t nibble = k % 2 * 4 + k % kInt4PerWord / 2;
  return w.qdata[4 * word + nibble / 2] >> nibble % 2 * 4 & 15;
}

void test_4_bits(Suite& suite, int64_t rows, int64_t groups, int64_t size, int64_t columns,
                 bool extreme) {
  const auto run = [&](Trial& trial, Random& random) {
    const int64_t depth = groups * size;
    const int64_t count = (columns + kPanelColumns - 1) / kPanelColumns * kPanelColumns * groups;
    const WideProduct p = product_of(trial, random, rows, depth, columns, extreme);
    std::vector<int32_t> sums(rows * groups);
    for (int64_t i = 0; i < rows * depth; ++i) sums[i / size] += p.x[i];
    const auto scale = [&] {
      return uint16_t(std::bit_cast<uint32_t>(random.multiplier(0.1f)) >> 16);
    };
    const auto code = [&] { return extreme ? uint8_t{255} : uint8_t(random.bits()); };
    const Int4Weights w{
        trial.input(generate(count * size / 2, code)), trial.input(generate(count, scale)),
        columns % 2 ? trial.input(random.bytes(count)) : nullptr, size, trial.input(sums)};
    trial.call(trial.table.weight_only_4, p, w);
    expect_results(trial, p, [&](int64_t row, int64_t c) {
      float total = 0;
      for (int64_t group = 0; group < groups; ++group) {
        const int64_t at = (c / kPanelColumns * groups + group) * kPanelColumns + c % kPanelColumns;
        int64_t sum = 0;
        for (int64_t k = group * size; k < (group + 1) * size; ++k) {
          sum += p.x[row * depth + k] *
                 (code_at(w, depth, c, k) - (w.zero_points ? w.zero_points[at] % 16 : 8));
        }
        total += float(sum) * std::bit_cast<float>(uint32_t{w.scales[at]} << 16);
      }
      return total;
    });
  };
  suite.check("weight_only_4", {rows, groups, size, columns, extreme}, run);
}

void test_quantize_wide(Suite& suite, FloatType type, Mix mix, int64_t n) {
  suite.check("quantize_wide", {type, mix, n}, [&](Trial& trial, Random& random) {
    trial.call(trial.table.of[type].quantize_wide, trial.input(random.encoded(type, n, mix)), n,
               random.multiplier(200), trial.output<int16_t>(n));
  });
}

}  // namespace

void test_weight_only(Suite& suite) {
  for (const bool extreme : {false, true}) {
    for (int64_t rows = 1; rows <= 9; ++rows) {
      for (const int64_t columns : {1, 7, 16, 21, kStoredColumns}) {
        for (const int64_t depth : {1, 8, 15, 16, 41})
          test_8_bits(suite, rows, depth, columns, extreme);
        test_4_bits(suite, rows, 1, 8, columns, extreme);
        test_4_bits(suite, rows, 3, 32, columns, extreme);
      }
    }
    test_8_bits(suite, 5, 9001, 5, extreme);  // sums far past int32
    test_8_bits(suite, kFewRows, 9001, 5, extreme);
    test_4_bits(suite, 5, 2, kLargestGroup, 5, extreme);
    for (const int64_t rows : {1, kFewRows}) {
      test_8_bits(suite, rows, 130, 5 * kStoredColumns + 3, extreme);
      test_4_bits(suite, rows, 2, 16, 2 * kStoredColumns + 19, extreme);
    }
    for (const int64_t size : {8, 24, 512, 520}) {  // unpacked in several parts, or not at all
      for (const int64_t rows : {17, kStoredRows})
        test_4_bits(suite, rows, 1100 / size, size, 21, extreme);
    }
  }
  for (const FloatType type : kTypes) {
    for (const Mix mix : kMixes) {
      for (const int64_t n : kLengths) test_quantize_wide(suite, type, mix, n);
    }
  }
}

}  // namespace fxq::tests
