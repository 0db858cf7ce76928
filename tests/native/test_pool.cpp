#include <numeric>

#include "suite.h"

namespace fxq::tests {
namespace {

// The pixels of one image in a random order. Some repeat, as they do at the edge of an upsampling.
Taps draw_taps(Trial& trial, Random& random, int64_t count, int64_t channels) {
  // Among many uniform bytes the largest would always be 255.
  const auto sparse = [&] {
    return uint8_t(random.one_in(count) ? random.byte() : random.bits() % 128);
  };
  const uint8_t* image = trial.input(generate(count * channels, sparse));
  auto pixels = generate(count, [&] { return image + random.between(0, count - 1) * channels; });
  pixels.back() = image + (count - 1) * channels;  // the one that ends at the fence
  return {trial.input(pixels), count, channels};
}

// Equal weights make ties to round.
std::vector<float> blend_weights(Random& random, int64_t count) {
  const bool equal = random.one_in(2);
  auto weights = generate(count, [&] { return equal ? 1 : random.uniform(0.01f, 1); });
  const float total = std::accumulate(weights.begin(), weights.end(), 0.0f);
  for (float& weight : weights) weight /= total;
  return weights;
}

void test_window(Suite& suite, int64_t count, int64_t channels) {
  suite.check("max_pool", {count, channels}, [&](Trial& trial, Random& random) {
    trial.call(trial.table.max_pool, draw_taps(trial, random, count, channels),
               trial.output<uint8_t>(channels));
  });
  suite.check("blend", {count, channels}, [&](Trial& trial, Random& random) {
    const Taps taps = draw_taps(trial, random, count, channels);
    trial.call(trial.table.blend, taps, trial.input(blend_weights(random, count)),
               trial.output<uint8_t>(channels));
  });
  for (const bool extreme : {false, true}) {
    suite.check("average_pool", {count, channels, extreme}, [&](Trial& trial, Random& random) {
      const Taps taps = draw_taps(trial, random, count, channels);
      const int32_t zero_point = random.byte();
      const float multiplier =
          extreme ? random.extreme_multiplier() : random.multiplier(1.0f / count);
      Averaging averaging{zero_point, multiplier, {}, 3, random.target()};
      if (channels % 2) {
        std::vector<float> ratios(channels), zero_points(channels);
        for (float& ratio : ratios) ratio = random.multiplier(1.0f / count);
        for (float& zero : zero_points) zero = random.byte();
        averaging.channels = {trial.input(ratios), trial.input(zero_points)};
      }
      trial.call(trial.table.average_pool, taps, averaging, trial.output<uint8_t>(channels));
    });
  }
}

}  // namespace

void test_pool(Suite& suite) {
  for (const int64_t channels : kLengths) {
    for (const int64_t count : {1, 2, 4, 9, 49}) test_window(suite, count, channels);
  }
  test_window(suite, 2000, 37);  // sums that pass 16 bits
}

}  // namespace fxq::tests
