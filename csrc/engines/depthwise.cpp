#include "engines/depthwise.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "engines/support.h"
#include "kernels/dispatch.h"

namespace fxq::engines {
namespace {

using kernels::kChannelBlock;

constexpr int64_t kTileSums = 4096;  // half of a small L1
constexpr int64_t kMacsPerThread = 1 << 16;

// Points taps[pixel * stride + tap] at each pixel's window, or at `padding` outside the image.
void locate_taps(const Call& call, int64_t first, int64_t pixels, const uint8_t* padding,
                 const uint8_t** taps, int64_t stride) {
  const auto [z, y, x] = call.windows.axes;
  const int64_t channels = call.windows.channels;
  const auto inside = [](int64_t at, const kernels::Axis& axis) {
    return uint64_t(at) < uint64_t(axis.input);
  };
  for (int64_t done = 0; done < pixels;) {
    const int64_t ox = (first + done) % x.output, line = (first + done) / x.output;
    const int64_t oy = line % y.output, oz = line / y.output % z.output;
    const int64_t n = line / y.output / z.output, count = std::min(pixels - done, x.output - ox);
    const uint8_t** tap = taps + done * stride;
    for (int64_t tz = 0; tz < z.kernel; ++tz) {
      const int64_t iz = oz * z.stride - z.pad + tz * z.dilation;
      for (int64_t ty = 0; ty < y.kernel; ++ty) {
        const int64_t iy = oy * y.stride - y.pad + ty * y.dilation;
        const bool present = inside(iz, z) && inside(iy, y);
        const int64_t start = present ? ((n * z.input + iz) * y.input + iy) * x.input : 0;
        for (int64_t tx = 0; tx < x.kernel; ++tx, ++tap) {
          for (int64_t i = 0; i < count; ++i) {
            const int64_t ix = (ox + i) * x.stride - x.pad + tx * x.dilation;
            tap[i * stride] =
                present && inside(ix, x) ? call.image + (start + ix) * channels : padding;
          }
        }
      }
    }
    done += count;
  }
}

class DepthwiseConv final : public Conv {
 public:
  explicit DepthwiseConv(const Weights& weights)
      : channels_(weights.outputs), taps_(round_up(weights.taps, 2)) {
    int16_t* to = weights_.reserve(round_up(channels_, kChannelBlock) * taps_);
    for (int64_t block = 0; block < channels_;
         block += kChannelBlock, to += kChannelBlock * taps_) {
      const int64_t first = std::max<int64_t>(0, std::min(block, channels_ - kChannelBlock));
      for (int64_t c = 0; c < std::min<int64_t>(kChannelBlock, channels_); ++c) {
        for (int64_t tap = 0; tap < weights.taps; ++tap) {
          to[(tap / 2 * kChannelBlock + c) * 2 + tap % 2] =
              weights.data[(first + c) * weights.taps + tap];
        }
      }
    }
  }

  void run(const Call& call) const override {
    const int64_t grain = divide_up(kMacsPerThread, channels_ * taps_);
    at::parallel_for(0, call.pixels(), grain,
                     [&](int64_t begin, int64_t end) { run_part(call, begin, end); });
  }

 private:
  void run_part(const Call& call, int64_t begin, int64_t end) const {
    const int64_t stride = round_up(channels_, kChannelBlock), tile = divide_up(kTileSums, stride);
    thread_local Buffer<int32_t> sums;
    thread_local Buffer<uint8_t> zero_points;
    thread_local Buffer<const uint8_t*> pointers;
    int32_t* acc = sums.reserve(tile * stride + kernels::kPanelColumns);
    uint8_t* padding = zero_points.reserve(channels_);
    const uint8_t** taps = pointers.reserve(tile * taps_);
    std::fill_n(padding, channels_, call.zero_point);
    // An odd kernel has one more tap, with zero weights, that keeps pointing here.
    std::fill_n(taps, tile * taps_, padding);
    for (int64_t first = begin; first < end; first += tile) {
      const int64_t pixels = std::min(tile, end - first);
      locate_taps(call, first, pixels, padding, taps, taps_);
      kernels::active().depthwise(
          {taps, taps_ / 2, pixels, channels_, weights_.data(), acc, stride});
      call.sink.write(acc, stride, first, pixels, 0, channels_);
    }
  }

  int64_t channels_, taps_;
  Buffer<int16_t> weights_;
};

}  // namespace

std::unique_ptr<Conv> pack_depthwise(const Weights& weights) {
  return std::make_unique<DepthwiseConv>(weights);
}

}  // namespace fxq::engines
