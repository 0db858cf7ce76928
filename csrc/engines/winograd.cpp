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
// Beyond this, the transformed inputs of a few tiles no longer stay in the cache.
constexpr int64_t kMostChannelPairs = 512 * 512;
// What transforms cost for each channel of a tile, in byte products, and for the weights, in tiles.
constexpr double kInputCost = 250, kOutputCost = 800, kWeightCost = 3;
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

class WinogradConv final : public Conv {
 public:
  explicit WinogradConv(const Weights& weights)
      : kernels_(kernels::active()),
        depth_(round_up(weights.group_inputs, 2)),
        panels_(panels_of(weights.outputs, kernels_.tiling.lanes, kernels_.tiling.vectors)) {
    const int64_t lanes = kernels_.tiling.lanes, inputs = weights.group_inputs;
    int8_t* all = taps_.reserve(round_up(weights.outputs, lanes) * 9 * depth_);
    share(std::ssize(panels_), threads_for(double(weights.outputs * inputs), 1 << 12),
          [&](int64_t i) {
            const auto [first, count] = panels_[i];
            const int64_t width = round_up(count, lanes);
            for (int64_t row = 0; row < 9 * count; ++row) {
              const int8_t* from = weights.data + (9 * first + row) * inputs;
              int8_t* to = all + first * 9 * depth_ + (row % 9 * width + row / 9) * 2;
              for (int64_t input = 0; input < inputs; ++input)
                to[input / 2 * 18 * width + input % 2] = from[input];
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
    const int64_t width = kernels_.tiling.lanes * kernels_.tiling.vectors;
    const bool weights_stay = kPatchPoints * depth_ * outputs * 2 <= kSecondCache;
    const Pieces pieces = cut(tiles, weights_stay, threads);
    const bool keeps = weights_stay && pieces.count > threads;
    const Patches patches(tiled, pieces.size(0), Patches::Need::kSlack);
    share(pieces.count * panels, threads,
          [&, piece = int64_t{-1}, product = kernels::Winograd{},
           made = std::vector<bool>(panels)](int64_t item) mutable {
            if (std::exchange(piece, item / panels) != item / panels) {
              product = transformed(call, patches, pieces.first(piece), pieces.size(piece));
            }
            const auto [first, count] = panels_[item % panels];
            thread_local Buffer<int16_t> buffer;
            int16_t* room = buffer.reserve(
                depth_ * (keeps ? kPatchPoints * round_up(outputs, width) : kPatchSide * width));
            product.taps = made[item % panels] ? nullptr : taps_at(first);
            product.next_taps = taps_at(panels_[(item + 1) % panels].first);
            product.panel = room + keeps * first * kPatchPoints * depth_;
            made[item % panels] = product.keeps_panel = keeps;
            product.out = part_of(call.output, 0, call.pixels(), first, count);
            kernels_.winograd(product);
          });
  }

 private:
  const int8_t* taps_at(int64_t column) const { return taps_.data() + column * 9 * depth_; }

  // Weights that stay in the cache are cheap to read again, and then small pieces stay there too.
  Pieces cut(int64_t tiles, bool weights_stay, int64_t threads) const {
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
    return {points,  point_stride, depth_,  count,  nullptr, nullptr,
            nullptr, false,        scratch, places, width,   {}};
  }

  const kernels::Kernels& kernels_;
  int64_t depth_;
  std::vector<Columns> panels_;
  Buffer<int8_t> taps_;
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
  const double products = 2 * kPatchPoints * inputs * outputs * kernels::active().tiling.wide_cost;
  const double cost = tiles * (products + inputs * kInputCost + outputs * kOutputCost) +
                      products * kWeightCost * std::max(1.0, tiles / kManyTiles);
  return cost < 0.9 * pixels * 9 * inputs * outputs;
}

std::unique_ptr<Conv> pack_winograd(const Weights& weights) {
  if (!sums_stay_in_reach(weights)) return pack_direct(weights);
  return std::make_unique<WinogradConv>(weights);
}

}  // namespace fxq::engines
