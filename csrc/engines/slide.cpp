// The usual depthwise convs, where the instruction set has a kernel that suits them better.
#include "engines/lines.h"
#include "engines/methods.h"
#include "kernels/dispatch.h"

namespace fxq::engines {
namespace {

using kernels::kSlideColumns;

class SlidingConv final : public Conv {
 public:
  explicit SlidingConv(const Weights& weights)
      : kernels_(kernels::active()),
        side_(int(weights.kernel[2])),
        general_(pack_depthwise(weights)) {
    const std::vector<std::pair<int, int>> words = taps_of_words();
    int32_t* to = weights_.reserve(round_up(weights.outputs, kSlideColumns) * std::ssize(words));
    for (int64_t block = 0; block < weights.outputs; block += kSlideColumns) {
      for (const auto& [low, high] : words) {
        for (const int c : kernels::kSlideOrder) {
          const int64_t channel = std::min(block, weights.outputs - kSlideColumns) + c;
          const int8_t* taps = weights.data + channel * weights.taps();
          *to++ = uint16_t(taps[low]) + (high < 0 ? 0 : taps[high] * 0x10000);
        }
      }
    }
  }

  const char* method() const override { return "slide"; }

  void run(const Call& call) const override {
    const kernels::Epilogue& out = call.output;
    if (!out.bytes || out.residual.data || out.float_residual || out.curve == kernels::kGelu)
      return general_->run(call);
    const kernels::Axis& x = call.windows.axes[2];
    for_each_line(call, side_ * side_,
                  [&](const Patches& patches, const uint8_t* start, int64_t first, int64_t count) {
                    const int64_t down = patches.tap_stride(1), across = patches.tap_stride(2);
                    // Every `period`th pixel shares taps. Windows that were gathered share none.
                    const bool shares = patches.step() * x.dilation == across * x.stride;
                    const int64_t period = shares ? x.dilation : count;
                    for (int64_t phase = 0; phase < std::min(period, count); ++phase) {
                      kernels::Epilogue own = part_of(
                          out, first + phase, divide_up(count - phase, period), 0, out.stride);
                      own.stride *= period;
                      kernels_.slide({start + phase * patches.step(), down, across, side_,
                                      int(x.stride), weights_.data(), own});
                    }
                  });
  }

 private:
  // The second tap of a word is negative where there is none.
  std::vector<std::pair<int, int>> taps_of_words() const {
    std::vector<std::pair<int, int>> words;
    for (int y = 0; y + 1 < side_; y += 2) {
      for (int x = 0; x < side_; ++x) words.emplace_back(y * side_ + x, (y + 1) * side_ + x);
    }
    for (int x = 0, last = (side_ - 1) * side_; x < side_; x += 2) {
      words.emplace_back(last + x, x + 1 < side_ ? last + x + 1 : -1);
    }
    return words;
  }

  const kernels::Kernels& kernels_;
  int side_;
  std::unique_ptr<Conv> general_;
  Buffer<int32_t> weights_;
};

}  // namespace

bool suits_slide(const Shape& shape, const kernels::Windows& windows) {
  const auto& [z, y, x] = windows.axes;
  const bool is_usual = z.kernel == 1 && y.kernel == x.kernel && x.stride <= 2 &&
                        (x.kernel == 3 || x.kernel == 5 || x.kernel == 7);
  return kernels::active().slide && shape.is_depthwise() && shape.outputs >= kSlideColumns &&
         is_usual;
}

std::unique_ptr<Conv> pack_slide(const Weights& weights) {
  return std::make_unique<SlidingConv>(weights);
}

}  // namespace fxq::engines
