// Seeded test data. The standard distributions are avoided, because libraries differ on them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace fxq::tests {

using namespace kernels;

// What floats are drawn from.
enum Mix {
  kTame,     // finite, and mostly within reach of an 8-bit grid
  kOneWild,  // tame but for one NaN or infinity, which a fast path has to notice
  kWild,     // half tame; the rest are any bits, NaN, infinity, denormals and integer limits
};
inline constexpr Mix kMixes[] = {kTame, kOneWild, kWild};
inline constexpr FloatType kTypes[] = {kFloat32, kFloat64, kBFloat16, kFloat16};

template <typename Draw>
auto generate(int64_t n, Draw draw) {
  std::vector<decltype(draw())> values(n);
  for (auto& value : values) value = draw();
  return values;
}

class Random {
 public:
  explicit Random(std::string_view seed);

  uint64_t bits();
  int32_t between(int32_t low, int32_t high);  // both included
  float uniform(float low, float high);
  bool one_in(int32_t n) { return between(1, n) == 1; }

  template <typename T, std::size_t kCount>
  T pick(const T (&choices)[kCount]) {
    return choices[between(0, kCount - 1)];
  }

  // 0 and 255 come up often.
  uint8_t byte();
  std::vector<uint8_t> bytes(int64_t n);

  std::vector<float> floats(int64_t n, Mix mix);
  // The memory of n values of any float type.
  std::vector<uint8_t> encoded(FloatType type, int64_t n, Mix mix);

  // Positive and near `typical`. Half are powers of two, which make ties to round.
  float multiplier(float typical);
  // Zero, denormal, huge or infinite, as a quotient of two extreme scales can be.
  float extreme_multiplier();
  Target target();

 private:
  uint64_t pattern(FloatType type, bool wild);

  uint64_t state_ = 0;
};

// The memory of all 65,536 values of a 16-bit type, in order.
std::vector<uint16_t> all_16_bit_patterns();

}  // namespace fxq::tests
