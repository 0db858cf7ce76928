// These kernels round differently on each instruction set, so each is held to doubles, and not to
// the portable one. The sanitizers watch their results' memory.
#include <cmath>

#include "suite.h"

namespace fxq::tests {
namespace {

const float* values(Trial& trial, Random& random, int64_t n, float reach = 3) {
  return trial.input(generate(n, [&] { return random.uniform(-reach, reach); }));
}

template <typename Want>
void expect_near(Trial& trial, const std::vector<float>& got, const Want& want_at) {
  for (int64_t i = 0; i < std::ssize(got); ++i) {
    const double want = want_at(i);
    trial.expect(std::abs(got[i] - want) <= 1e-5 * (1 + std::abs(want)),
                 "differs from the formula");
  }
}

double curve(Function function, double x) {
  if (function == Function::kSilu) return x / (1 + std::exp(-x));
  if (function == Function::kGelu) return x * std::erfc(-x / std::sqrt(2)) / 2;
  const double inner = std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x);
  return function == Function::kTanhGelu ? x * (1 + std::tanh(inner)) / 2 : x;
}

void test_rows(Suite& suite, int64_t n, bool is_full) {
  suite.check("normalize", {n, is_full}, [&](Trial& trial, Random& random) {
    const float *x = values(trial, random, n), *weight = values(trial, random, n),
                *bias = values(trial, random, n);
    std::vector<float> y(n);
    trial.call(trial.table.normalize, {x, n, is_full, 0.1f, is_full ? weight : nullptr,
                                       is_full ? bias : nullptr, y.data()});
    double mean = 0, variance = 0;
    for (int64_t i = 0; is_full && i < n; ++i) mean += x[i] / double(n);
    for (int64_t i = 0; i < n; ++i) variance += (x[i] - mean) * (x[i] - mean) / double(n);
    expect_near(trial, y, [&](int64_t i) {
      const double plain = (x[i] - mean) / std::sqrt(variance + 0.1);
      return is_full ? plain * weight[i] + bias[i] : plain;
    });
  });
  for (const Function f :
       {Function::kIdentity, Function::kSilu, Function::kGelu, Function::kTanhGelu}) {
    suite.check("activate", {n, is_full, int(f)}, [&](Trial& trial, Random& random) {
      const float *x = values(trial, random, n, is_full ? 6 : 200),
                  *factor = values(trial, random, n), *addend = values(trial, random, n);
      std::vector<float> y(n);
      trial.call(trial.table.activate,
                 {x, n, f, is_full ? factor : nullptr, is_full ? addend : nullptr, y.data()});
      expect_near(trial, y, [&](int64_t i) {
        return is_full ? curve(f, x[i]) * factor[i] + addend[i] : curve(f, x[i]);
      });
    });
  }
  suite.check("rotate", {n, is_full}, [&](Trial& trial, Random& random) {
    const float *x = values(trial, random, n), *cos = values(trial, random, n),
                *sin = values(trial, random, n);
    const int64_t split = is_full ? n / 2 : random.between(0, n);
    std::vector<float> y(n);
    trial.call(trial.table.rotate, {x, cos, sin, n, split, y.data()});
    expect_near(trial, y, [&](int64_t i) {
      return x[i] * cos[i] + (i + split < n ? -1 : 1) * x[(i + split) % n] * sin[i];
    });
  });
}

enum Masking { kUnmasked, kCausal, kAllowed, kBiased };

double attended(const Attention& a, int64_t query, int64_t channel) {
  double sum = 0, total = 0;
  for (int64_t key = 0; key < std::min(a.keys, a.first_unseen + query); ++key) {
    if (a.allowed && !a.allowed[query * a.mask_stride + key]) continue;
    double score = 0;
    for (int64_t d = 0; d < a.depth; ++d)
      score += a.q.data[query * a.q.stride + d] * a.k.data[key * a.k.stride + d];
    const double weight =
        std::exp(score * a.scale + (a.bias ? a.bias[query * a.mask_stride + key] : 0));
    sum += weight * a.v.data[key * a.v.stride + channel], total += weight;
  }
  return total > 0 ? sum / total : 0;
}

void test_attend(Suite& suite, int64_t queries, int64_t keys, int64_t depth, int64_t value_depth,
                 Masking masking) {
  suite.check(
      "attend", {queries, keys, depth, value_depth, masking}, [&](Trial& trial, Random& random) {
        const auto matrix = [&](int64_t rows, int64_t columns) {
          return Matrix{values(trial, random, Shape{rows, columns, columns + 1}.size(), 1),
                        columns + 1};
        };
        const auto flags = generate(queries * keys, [&] { return uint8_t{random.one_in(2)}; });
        std::vector<float> y(queries * value_depth),
            scratch(keys + kQueryBlock * (2 * kKeyBlock + depth + value_depth));
        const Attention a{
            matrix(queries, depth),
            matrix(keys, depth),
            matrix(keys, value_depth),
            queries,
            keys,
            depth,
            value_depth,
            0.7f,
            masking == kCausal ? 1 : keys,
            masking == kBiased ? values(trial, random, queries * keys) : nullptr,
            masking == kAllowed ? reinterpret_cast<const bool*>(trial.input(flags)) : nullptr,
            keys,
            scratch.data(),
            y.data(),
            value_depth};
        trial.call(trial.table.attend, a);
        expect_near(trial, y,
                    [&](int64_t i) { return attended(a, i / value_depth, i % value_depth); });
      });
}

}  // namespace

void test_fused(Suite& suite) {
  for (const int64_t n : kLengths) {
    for (const bool is_full : {false, true}) test_rows(suite, n, is_full);
    for (const FloatType type : kTypes) {
      suite.check("widen and narrow", {type, n}, [&](Trial& trial, Random& random) {
        const std::vector<uint8_t> given = random.encoded(type, n, kTame);
        float* wide = trial.output<float>(n);
        uint8_t* again = trial.output<uint8_t>(given.size());
        trial.call(trial.table.of[type].widen, trial.input(given), n, wide);
        trial.call(trial.table.of[type].narrow, wide, n, again);
        trial.expect(type == kFloat64 || std::equal(given.begin(), given.end(), again),
                     "changes a value");
      });
    }
  }
  for (const Masking masking : {kUnmasked, kCausal, kAllowed, kBiased}) {
    for (const int64_t queries : {1, 3, 4, 13, 30, 61}) {
      for (const int64_t keys : {1, 17, 101})
        test_attend(suite, queries, keys, 1 + queries % 19, 2 + keys % 7, masking);
    }
    test_attend(suite, 2, 9, 33, 135, masking);
  }
}

}  // namespace fxq::tests
