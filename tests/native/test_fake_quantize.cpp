#include <atomic>
#include <cmath>
#include <cstring>

#include "suite.h"

namespace fxq::tests {
namespace {

constexpr int64_t kSizes[kFloatTypes] = {4, 8, 2, 2};
constexpr float kInfinity = __builtin_inff();

// Instruction sets may differ in the payload of a NaN and the sign of a zero, and in nothing else.
template <typename Bits>
void make_canonical(uint8_t* data, int64_t n, Bits infinity) {
  for (int64_t i = 0; i < n; ++i) {
    Bits bits;
    std::memcpy(&bits, data + i * sizeof bits, sizeof bits);
    const Bits magnitude = Bits(bits << 1) >> 1;
    bits = magnitude > infinity ? Bits(~Bits{}) : magnitude == 0 ? Bits{} : bits;
    std::memcpy(data + i * sizeof bits, &bits, sizeof bits);
  }
}

void make_canonical(FloatType type, void* values, int64_t n) {
  auto* data = static_cast<uint8_t*>(values);
  if (type == kFloat32) make_canonical<uint32_t>(data, n, 0x7f800000);
  if (type == kFloat64) make_canonical<uint64_t>(data, n, 0x7ff0000000000000);
  if (type == kBFloat16) make_canonical<uint16_t>(data, n, 0x7f80);
  if (type == kFloat16) make_canonical<uint16_t>(data, n, 0x7c00);
}

Output result(Trial& trial, FloatType type, int64_t n) {
  return {trial.output<uint8_t>(n * kSizes[type]), false};
}

Rounding random_rounding(Trial& trial, Random& random, FloatType type, Mix mix, int64_t n) {
  const bool vary = random.one_in(2);
  std::vector<float> scale, inverse, low, high;
  for (int64_t i = 0; i < (vary ? n : 1); ++i) {
    const Target target = random.target();
    scale.push_back(random.one_in(8) ? 0 : random.multiplier(0.5f));
    inverse.push_back(scale.back() == 0 ? 0 : 1 / scale.back());
    low.push_back(float(target.min - target.zero_point));
    high.push_back(float(target.max - target.zero_point));
  }
  const Steps steps{trial.input(scale), trial.input(inverse), trial.input(low), trial.input(high),
                    vary};
  const uint8_t* x = trial.input(random.encoded(type, n, mix));
  return {x, n, random.pick({-kInfinity, 0.0f}), random.pick({6.0f, kInfinity}), steps};
}

void test_rounding(Suite& suite, FloatType type, Mix mix, int64_t n) {
  const int64_t mask_bytes = (n + kMaskBits - 1) / kMaskBits;
  suite.check("fake_quantize", {type, mix, n}, [&](Trial& trial, Random& random) {
    const Rounding rounding = random_rounding(trial, random, type, mix, n);
    const Output y = result(trial, type, n);
    uint8_t* mask = random.one_in(4) ? nullptr : trial.output<uint8_t>(mask_bytes);
    trial.call(trial.table.of[type].fake_quantize, rounding, y, mask);
    make_canonical(type, y.data, n);
  });
  suite.check("round_groups", {type, mix, n}, [&](Trial& trial, Random& random) {
    const int64_t size = 8 * random.between(1, 5), groups = (n + size - 1) / size;
    const auto some = [&](int64_t count, auto draw) { return trial.input(generate(count, draw)); };
    const auto factor = [&] { return random.multiplier(0.5f); };
    const auto zero_point = [&] { return float(random.between(0, 15)); };
    const GroupRounding rounding{trial.input(random.encoded(type, n, mix)),
                                 result(trial, type, n).data,
                                 n,
                                 size,
                                 random.one_in(2),
                                 random.one_in(2) ? some(n, factor) : nullptr,
                                 random.one_in(3) ? some(groups, factor) : nullptr,
                                 some(groups, zero_point)};
    trial.call(trial.table.of[type].round_groups, rounding);
    make_canonical(type, rounding.y, n);
  });
  suite.check("masked_gradient", {type, mix, n}, [&](Trial& trial, Random& random) {
    const uint8_t* dy = trial.input(random.encoded(type, n, mix));
    const Output dx = result(trial, type, n);
    trial.call(trial.table.of[type].masked_gradient, dy, trial.input(random.bytes(mask_bytes)), n,
               dx);
    make_canonical(type, dx.data, n);
  });
  suite.check("learned_gradient", {type, mix, n}, [&](Trial& trial, Random& random) {
    const Rounding rounding = random_rounding(trial, random, type, mix, n);
    const uint8_t* dy = trial.input(random.encoded(type, n, mix));
    const Output dx = result(trial, type, n);
    float *terms = trial.output_from(std::vector(n, 0.0f)), *sum = trial.output<float>(1);
    *sum = trial.call(trial.table.of[type].learned_gradient, rounding, dy, dx, terms);
    make_canonical(type, dx.data, n);
    make_canonical(kFloat32, terms, n);
    make_canonical(kFloat32, sum, 1);
  });
  suite.check("largest_pair_mean", {type, mix, n}, [&](Trial& trial, Random& random) {
    const uint8_t* a = trial.input(random.encoded(type, n, mix));
    const uint8_t* b = trial.input(random.encoded(type, n, mix));
    const int32_t* paired = trial.input(generate(n, [&] { return -random.between(0, 1); }));
    trial.record(trial.call(trial.table.of[type].largest_pair_mean, a, b, paired, n));
  });
}

// A grid with one code stores its scale, so this shows how each float32 is narrowed.
void test_narrowing(Suite& suite, FloatType type) {
  suite.check("narrowing around every tie", {type}, [&](Trial& trial, Random&) {
    std::vector<float> scales;
    for (uint32_t top = 1; top < (0x7f800000 >> 12); top += top % 512 < 34 ? 1 : 478) {
      for (const uint32_t bits : {(top << 12) - 1, top << 12, (top << 12) + 1}) {
        std::memcpy(&scales.emplace_back(), &bits, sizeof bits);
      }
    }
    const int64_t n = scales.size();
    const float* ones = trial.input(std::vector(n, 1.0f));
    const Rounding rounding{trial.input(std::vector<uint16_t>(n)),
                            n,
                            -kInfinity,
                            kInfinity,
                            {trial.input(scales), ones, ones, ones, true}};
    trial.call(trial.table.of[type].fake_quantize, rounding, result(trial, type, n), nullptr);
  });
}

void test_bypassing_the_cache(Suite& suite) {
  suite.check("bypassing the cache", {}, [&](Trial& trial, Random& random) {
    constexpr int64_t kCount = 77;
    const Rounding rounding = random_rounding(trial, random, kFloat32, kTame, kCount);
    alignas(32) float through[kCount], past[kCount];
    trial.call(trial.table.of[kFloat32].fake_quantize, rounding, {through, false}, nullptr);
    trial.call(trial.table.of[kFloat32].fake_quantize, rounding, {past, true}, nullptr);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    trial.expect(std::equal(past, past + kCount, through), "gave other values");
  });
}

}  // namespace

void test_fake_quantize(Suite& suite) {
  for (const FloatType type : kTypes) {
    for (const Mix mix : kMixes) {
      for (const int64_t n : kLengths) test_rounding(suite, type, mix, n);
    }
  }
  test_narrowing(suite, kBFloat16);
  test_narrowing(suite, kFloat16);
  test_bypassing_the_cache(suite);
}

}  // namespace fxq::tests
