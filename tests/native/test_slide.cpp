#include "suite.h"

namespace fxq::tests {
namespace {

// `weights` is [channel][line][tap].
std::vector<int32_t> words_of(const std::vector<int8_t>& weights, int64_t channels, int side) {
  std::vector<int32_t> words;
  for (int64_t block = 0; block < channels; block += kSlideColumns) {
    for (int y = 0; y < side; y += 2) {
      const bool is_last = y == side - 1;
      for (int x = 0; x < side; x += 1 + is_last) {
        for (const int c : kSlideOrder) {
          const int64_t channel = std::min(block, channels - kSlideColumns) + c;
          const int8_t* tap = &weights[(channel * side + y) * side + x];
          const int second = !is_last ? tap[side] : x + 1 < side ? tap[1] : 0;
          words.push_back(uint16_t(tap[0]) + second * 0x10000);
        }
      }
    }
  }
  return words;
}

// A table without the kernel gives what it must match: a plain loop, and then the epilogue.
void test_line(Suite& suite, int side, int stride, int64_t pixels, int64_t channels) {
  suite.check("slide", {side, stride, pixels, channels}, [&](Trial& trial, Random& random) {
    const int64_t down = ((pixels - 1) * stride + side) * channels, room = channels + kPanelColumns;
    const uint8_t* image = trial.input(random.bytes(side * down));
    const auto weights =
        generate(channels * side * side, [&] { return int8_t(random.byte() - 128); });
    Epilogue e{};
    e.rows = pixels, e.columns = channels, e.stride = channels + random.pick({0, 5});
    e.offset = trial.input(generate(room, [&] { return random.between(-9000, 9000); }));
    e.multiplier = trial.input(generate(room, [&] { return random.multiplier(0.003f / side); }));
    e.bytes = trial.output<uint8_t>({e.rows, e.columns, e.stride});
    e.target = random.target();
    if (trial.table.slide) {
      const int32_t* words = trial.input(words_of(weights, channels, side));
      return trial.call(trial.table.slide, {image, down, channels, side, stride, words, e});
    }
    std::vector<int32_t> sums(pixels * channels + kPanelColumns);
    for (int64_t i = 0; i < pixels * channels; ++i) {
      for (int64_t c = i % channels, tap = 0; tap < side * side; ++tap) {
        const int64_t at = tap / side * down + (i / channels * stride + tap % side) * channels + c;
        sums[i] += image[at] * weights[c * side * side + tap];
      }
    }
    trial.table.epilogue(e, sums.data(), channels);
  });
}

}  // namespace

void test_slide(Suite& suite) {
  for (const int side : {3, 5, 7}) {
    for (const int stride : {1, 2}) {
      for (const int64_t pixels : {1, 2, 3, 4, 5, 11}) {
        for (const int64_t channels : {16, 17, 40})
          test_line(suite, side, stride, pixels, channels);
      }
    }
  }
}

}  // namespace fxq::tests
