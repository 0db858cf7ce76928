#include <cmath>
#include <limits>
#include <numeric>

#include "suite.h"

namespace fxq::tests {
namespace {

// Either zero may be the minimum or maximum of both, and adding +0 leaves only that one.
float unsigned_zero(float value) { return value + 0.0f; }

void record(Trial& trial, const Range& range) {
  trial.record(unsigned_zero(range.min));
  trial.record(unsigned_zero(range.max));
  trial.record(range.skipped);
}

Range starting_range(Random& random) {
  return random.one_in(2) ? Range{} : Range{random.uniform(-100, 0), random.uniform(0, 100), 3};
}

void test_min_max(Suite& suite, FloatType type, Mix mix, int64_t n) {
  suite.check("min_max", {type, mix, n}, [&](Trial& trial, Random& random) {
    Range range = starting_range(random);
    trial.call(trial.table.of[type].min_max, trial.input(random.encoded(type, n, mix)), n, range);
    record(trial, range);
  });
}

// The fast path takes an infinite sum for an infinite value, and these are all finite.
void test_min_max_with_overflowing_sum(Suite& suite) {
  suite.check("min_max with an overflowing sum", {}, [&](Trial& trial, Random&) {
    const std::vector<float> x(1000, std::numeric_limits<float>::max());
    Range range;
    trial.call(trial.table.of[kFloat32].min_max, trial.input(x), x.size(), range);
    trial.expect(range.min == x[0] && range.max == x[0] && !range.skipped, "skipped finite values");
  });
}

void run_columns(Trial& trial, FloatType type, const void* x, Shape shape, Range start) {
  float* mins = trial.output_from(std::vector(shape.columns, start.min));
  float* maxs = trial.output_from(std::vector(shape.columns, start.max));
  trial.record(trial.call(trial.table.of[type].min_max_columns, x, shape.rows, shape.columns,
                          shape.stride, mins, maxs));
  std::transform(mins, mins + shape.columns, mins, unsigned_zero);
  std::transform(maxs, maxs + shape.columns, maxs, unsigned_zero);
}

void test_columns(Suite& suite, FloatType type, Mix mix, int64_t columns) {
  for (const int64_t rows : {1, 7, 8, 9, 17}) {
    suite.check("min_max_columns", {type, mix, rows, columns}, [&](Trial& trial, Random& random) {
      const Shape shape{rows, columns, columns + random.pick({0, 3})};
      const uint8_t* x = trial.input(random.encoded(type, shape.size(), mix));
      run_columns(trial, type, x, shape, starting_range(random));
    });
  }
}

void run_histogram(Trial& trial, FloatType type, const void* x, int64_t n, Bins bins, Range range) {
  // They start above zero, because the kernel has to add to them.
  const std::vector<uint32_t> before((bins.count + 1) * kCountersPerBin, 1);
  uint32_t* counters = trial.output_from(before);
  trial.call(trial.table.of[type].histogram, x, n, bins, counters, range);
  const auto added = [](const uint32_t* from, int64_t count) {
    return std::accumulate(from, from + count, -count);
  };
  trial.expect(added(counters, before.size()) == n, "did not count each value once");
  if (added(counters + bins.count * kCountersPerBin, kCountersPerBin) == 0) record(trial, range);
}

void test_histogram(Suite& suite, FloatType type, Mix mix, int64_t n) {
  constexpr Bins kBins[] = {
      {4, -512, 1025},        // holds every tame value, so the range is compared too
      {0.7f, -20, 50},        // leaves values out on both sides
      {8, 100, 300},          // starts above zero
      {8, -400, 300},         // ends below zero
      {0x1p-122f, -64, 128},  // holds every finite value
      {0x1p127f, -4, 8},      // tells denormals apart, and overflows for most of the rest
  };
  for (const Bins& bins : kBins) {
    suite.check("histogram", {type, mix, n, &bins - kBins}, [&](Trial& trial, Random& random) {
      const uint8_t* x = trial.input(random.encoded(type, n, mix));
      run_histogram(trial, type, x, n, bins, starting_range(random));
    });
  }
}

void test_every_pattern(Suite& suite, FloatType type) {
  const auto x = all_16_bit_patterns();
  const int64_t n = x.size();
  suite.check("min_max of every pattern", {type}, [&](Trial& trial, Random&) {
    Range range;
    trial.call(trial.table.of[type].min_max, trial.input(x), n, range);
    trial.expect(range.skipped == (type == kFloat16 ? 2048 : 256), "miscounted NaN and infinity");
    record(trial, range);
  });
  // The minimum of one row is the row, so this shows how each finite pattern is converted.
  suite.check("min_max_columns of every pattern", {type}, [&](Trial& trial, Random&) {
    run_columns(trial, type, trial.input(x), {1, n, n}, {});
  });
  for (const int exponent : {-120, -6, 4, 24, 127}) {
    suite.check("histogram of every pattern", {type, exponent}, [&](Trial& trial, Random&) {
      run_histogram(trial, type, trial.input(x), n, {std::ldexp(1.0f, exponent), -1024, 2048}, {});
    });
  }
}

}  // namespace

void test_observe(Suite& suite) {
  for (const FloatType type : kTypes) {
    for (const Mix mix : kMixes) {
      for (const int64_t n : kLengths) {
        test_min_max(suite, type, mix, n);
        test_columns(suite, type, mix, n);
        test_histogram(suite, type, mix, n);
      }
      // min_max reads four streams in blocks of 2048.
      for (const int64_t n : {0, 8191, 8192, 8193, 8224, 20011}) test_min_max(suite, type, mix, n);
      test_histogram(suite, type, mix, 0);
    }
  }
  test_min_max_with_overflowing_sum(suite);
  test_every_pattern(suite, kBFloat16);
  test_every_pattern(suite, kFloat16);
}

}  // namespace fxq::tests
