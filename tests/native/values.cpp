#include "values.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

namespace fxq::tests {
namespace {

using Limits = std::numeric_limits<float>;

struct Format {
  int bytes;
  int fraction_bits;

  uint64_t sign() const { return uint64_t{1} << (8 * bytes - 1); }
  uint64_t smallest_normal() const { return uint64_t{1} << fraction_bits; }
  uint64_t infinity() const { return sign() - smallest_normal(); }
  uint64_t quiet_nan() const { return infinity() | smallest_normal() / 2; }
  // NEON's min and max treat it differently from a quiet one.
  uint64_t signalling_nan() const { return infinity() | 1; }
};
constexpr Format kFormats[kFloatTypes] = {{4, 23}, {8, 52}, {2, 7}, {2, 10}};

// Where rounding tricks and conversions to int32 or float32 change their behaviour.
constexpr double kEdges[] = {0.5,     0x1.fffffep-2, 255.5,        0x1p22,
                             0x1p23,  0x1p24,        0x1p30,       0x1p31,
                             0x1p32,  0x1p-150,      0x1.8p-149,   0x1p-127,
                             0x1p128, 0x1.000001p0,  0x1.000003p0, 0x1.ffffffp127};

// Exact for what the type can hold, and close to anything else.
uint64_t encode(FloatType type, double value) {
  if (type == kFloat64) return std::bit_cast<uint64_t>(value);
  const uint32_t single = std::bit_cast<uint32_t>(float(value));
  if (type == kFloat32) return single;
  if (type == kBFloat16) return single >> 16;
  const uint32_t rebiased = std::bit_cast<uint32_t>(float(std::abs(value)) * 0x1p-112f) >> 13;
  return (single >> 16 & 0x8000) | std::min<uint32_t>(rebiased, 0x7c00);
}

}  // namespace

Random::Random(std::string_view seed) {
  for (const char letter : seed) state_ = bits() ^ uint8_t(letter);
}

// SplitMix64.
uint64_t Random::bits() {
  uint64_t z = state_ += 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

int32_t Random::between(int32_t low, int32_t high) {
  return int32_t(low + int64_t(bits() % uint64_t(int64_t(high) - low + 1)));
}

float Random::uniform(float low, float high) {
  return low + (high - low) * (float(bits() >> 40) * 0x1p-24f);
}

uint8_t Random::byte() { return one_in(4) ? pick({0, 255}) : bits(); }

std::vector<uint8_t> Random::bytes(int64_t n) {
  return generate(n, [&] { return byte(); });
}

uint64_t Random::pattern(FloatType type, bool wild) {
  if (!wild || one_in(2)) {
    // The division fills a double's fraction, so that it has to be rounded as it is loaded.
    return encode(type, one_in(4) ? between(-256, 256) / 2.0 : uniform(-384, 384) / 3.0);
  }
  const Format format = kFormats[type];
  const uint64_t sign = bits() & format.sign();
  if (one_in(3)) return bits();
  if (one_in(2)) return sign | encode(type, pick(kEdges));
  return sign | pick<uint64_t>({0, 1, format.smallest_normal() - 1, format.smallest_normal(),
                                format.infinity() - 1, format.infinity(), format.quiet_nan(),
                                format.signalling_nan()});
}

std::vector<uint8_t> Random::encoded(FloatType type, int64_t n, Mix mix) {
  const Format format = kFormats[type];
  std::vector<uint8_t> memory(n * format.bytes);
  const auto put = [&](int64_t i, uint64_t value) {
    static_assert(std::endian::native == std::endian::little);
    std::memcpy(&memory[i * format.bytes], &value, format.bytes);
  };
  for (int64_t i = 0; i < n; ++i) put(i, pattern(type, mix == kWild));
  if (mix == kOneWild && n > 0) {
    const int64_t at = between(0, n - 1);
    put(at, pick({format.infinity(), format.infinity() | format.sign(), format.quiet_nan(),
                  format.signalling_nan()}));
  }
  return memory;
}

std::vector<float> Random::floats(int64_t n, Mix mix) {
  const std::vector<uint8_t> memory = encoded(kFloat32, n, mix);
  std::vector<float> values(n);
  std::copy(memory.begin(), memory.end(), reinterpret_cast<uint8_t*>(values.data()));
  return values;
}

float Random::multiplier(float typical) {
  return one_in(2) ? std::ldexp(1.0f, std::ilogb(typical) - between(0, 2))
                   : typical * uniform(0.25f, 2);
}

float Random::extreme_multiplier() {
  return pick({0.0f, Limits::denorm_min(), Limits::min(), 0x1p-20f, 0x1p20f, 0x1p31f, Limits::max(),
               Limits::infinity()});
}

Target Random::target() {
  const int32_t zero_point = byte();
  if (one_in(2)) return {zero_point, 0, 255};
  if (one_in(2)) return {zero_point, zero_point, 255};  // ReLU
  const int32_t min = between(0, 127);
  return {zero_point, min, between(min, 255)};
}

std::vector<uint16_t> all_16_bit_patterns() {
  std::vector<uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  return patterns;
}

}  // namespace fxq::tests
