// 3x3 convs by Winograd's method, with the very sums of the direct one.
#include <cstdlib>

#include "engines/blocks.h"
#include "engines/methods.h"
#include "engines/patches.h"
#include "engines/sharing.h"
#include "kernels/dispatch.h"

namespace fxq::engines {
namespace {

using kernels::kPatchPoints;
using kernels::kPatchSide;
using kernels::kTileSide;

constexpr double kMacsPerThread = 1 << 17;
// Transformed weights are eight times as large, so large layers must gain much, and larger ones
// keep to the direct method.
constexpr int64_t kManyChannelPairs = 256 * 256, kMostChannelPairs = 512 * 512;
// What transforms cost for each channel of a tile, and fetching a weight, in byte products.
constexpr double kInputCost = 250, kOutputCost = 800, kFetchCost = 8;
constexpr int64_t kSecondCache = 320 << 10, kFewTiles = 15, kManyTiles = 30;

kernels::Windows patches_of(kernels::Windows windows) {
  for (kernels::Axis* axis : {&windows.axes[1], &windows.axes[2]}) {
    *axis = {axis->input, divide_up(axis->output, kTileSide), kPatchSide, kTileSide, 1, axis->pad};
  }
  return windows;
}

bool sums_stay_in_reach(const Weights& weights) {
  for (int64_t output = 0; output < weights.outputs; ++output) {
    const int8_t* row = weights.data + output * weights.depth();
    int64_t sum = 0, magnitude = 0;
    for (int64_t k = 0; k < weights.depth(); ++k) sum += row[k], magnitude += std::abs(row[k]);
    if (255 * (magnitude + std::abs(sum)) / 2 >= kernels::kWinogradLimit) return false;
  }
  return true;
}

// One input's nine weights, `stride` apart, become 36 that are `point_stride` apart.
void transform(const int8_t* taps, int64_t stride, int16_t* to, int64_t point_stride) {
  for (const auto& down : kernels::kWeightTransform) {
    int line[3] = {};
    for (int tap = 0; tap < 9; ++tap) line[tap % 3] += down[tap / 3] * taps[tap * stride];
    for (const auto& across : kernels::kWeightTransform) {
      *to = int16_t(across[0] * line[0] + across[1] * line[1] + across[2] * line[2]);
      to += point_stride;
    }
  }
}

class WinogradConv final : public Conv {
 public:
  explicit WinogradConv(const Weights& weights)
      : kernels_(kernels::active()),
        depth_(round_up(weights.group_inputs, 2)),
        panels_(panels_of(weights.outputs, kernels_.tiling.lanes, kernels_.tiling.vectors)) {
    const int64_t lanes = kernels_.tiling.lanes, inputs = weights.group_inputs;
    int16_t* all = weights_.reserve(round_up(weights.outputs, lanes) * kPatchPoints * depth_);
    share(std::ssize(panels_), threads_for(double(weights.outputs * inputs), 1 << 12),
          [&](int64_t i) {
            const auto [first, count] = panels_[i];
            const int64_t width = round_up(count, lanes);
            int16_t* panel = all + first * kPatchPoints * depth_;
            for (int64_t input = 0; input < inputs; ++input) {
              for (int64_t c = 0; c < count; ++c) {
                transform(weights.data + (first + c) * weights.depth() + input, inputs,
                          panel + (input / 2 * width + c) * 2 + input % 2, depth_ * width);
              }
            }
          });
  }

  const char* method() const override { return "winograd"; }

  void run(const Call& call) const override {
    const Call tiled{patches_of(call.windows), call.image, call.zero_point, {}, call.zero_points};
    const int64_t tiles = tiled.pixels(), panels = std::ssize(panels_),
                  outputs = call.output.stride;
    const int64_t threads =
        threads_for(double(tiles * kPatchPoints) * double(depth_ * outputs), kMacsPerThread);
    const Pieces pieces = cut(tiles, outputs, threads);
    const Patches patches(tiled, pieces.size(0), Patches::Need::kSlack);
    share(pieces.count * panels, threads,
          [&, piece = int64_t{-1}, product = kernels::Winograd{}](int64_t item) mutable {
            if (std::exchange(piece, item / panels) != item / panels) {
              product = transformed(call, patches, pieces.first(piece), pieces.size(piece));
            }
            const auto [first, count] = panels_[item % panels];
            product.panel = panel_at(first);
            product.next_panel = panel_at(panels_[(item + 1) % panels].first);
            product.out = part_of(call.output, 0, call.pixels(), first, count);
            kernels_.winograd(product);
          });
  }

 private:
  const int16_t* panel_at(int64_t column) const {
    return weights_.data() + column * kPatchPoints * depth_;
  }

  // Weights that stay in the cache are cheap to read again, and then small pieces stay there too.
  Pieces cut(int64_t tiles, int64_t outputs, int64_t threads) const {
    const bool weights_stay = kPatchPoints * depth_ * outputs * 2 <= kSecondCache;
    const int64_t most = weights_stay ? kFewTiles : kManyTiles;
    const bool by_weights =
        !weights_stay && tiles < threads * most / 2 && std::ssize(panels_) >= threads;
    return pieces_of(tiles, most, by_weights ? 1 : threads);
  }

  // All of a product but its panel and its output, in this thread's memory.
  kernels::Winograd transformed(const Call& call, const Patches& patches, int64_t first,
                                int64_t count) const {
    thread_local Buffer<int16_t> point_buffer;
    thread_local Buffer<int32_t> sums;
    thread_local Buffer<kernels::TilePlace> place_buffer;
    const kernels::Tiling& tiling = kernels_.tiling;
    // An odd number of cache lines, so that the points of a patch do not compete for one set.
    const int64_t point_stride = round_up(count * depth_ + 2 * tiling.lanes, 32) | 32;
    int16_t* points = point_buffer.reserve(kPatchPoints * point_stride);
    kernels_.winograd_input({patches.locate(first, count), count, patches.tap_stride(1),
                             call.windows.channels, points, point_stride, depth_});

    const int64_t height = call.windows.axes[1].output, width = call.windows.axes[2].output;
    const int64_t down = divide_up(height, kTileSide), across = divide_up(width, kTileSide);
    kernels::TilePlace* places = place_buffer.reserve(count);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t line = (first + i) / across, x = (first + i) % across * kTileSide;
      const int64_t y = line % down * kTileSide;
      places[i] = {(line / down * height + y) * width + x,
                   int32_t(std::min<int64_t>(kTileSide, height - y)),
                   int32_t(std::min<int64_t>(kTileSide, width - x))};
    }
    int32_t* scratch = sums.reserve(kPatchPoints * (count + 1) * tiling.lanes * tiling.vectors);
    return {points, point_stride, depth_, count, nullptr, nullptr, scratch, places, width, {}};
  }

  const kernels::Kernels& kernels_;
  int64_t depth_;
  std::vector<Columns> panels_;
  Buffer<int16_t> weights_;
};

}  // namespace

bool suits_winograd(const Shape& shape, const kernels::Windows& windows) {
  const auto& [z, y, x] = windows.axes;
  const auto is_plain = [](const kernels::Axis& axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1;
  };
  if (shape.groups != 1 || z.kernel != 1 || !is_plain(y) || !is_plain(x)) return false;
  const int64_t pairs = shape.group_inputs * shape.outputs;
  if (pairs > kMostChannelPairs) return false;
  const double inputs = double(shape.group_inputs), outputs = double(shape.outputs);
  const double tiles = double(Call{patches_of(windows), nullptr, 0, {}}.pixels());
  const double pixels = double(Call{windows, nullptr, 0, {}}.pixels());
  const double products = 2 * kPatchPoints * inputs * outputs;
  const double cost = tiles * (products * kernels::active().tiling.wide_cost + inputs * kInputCost +
                               outputs * kOutputCost) +
                      products * kFetchCost;
  return cost <
         (pairs > kManyChannelPairs ? 0.6 : 0.9) * (pixels + kFetchCost) * 9 * inputs * outputs;
}

std::unique_ptr<Conv> pack_winograd(const Weights& weights) {
  if (!sums_stay_in_reach(weights)) return pack_direct(weights);
  return std::make_unique<WinogradConv>(weights);
}

}  // namespace fxq::engines
