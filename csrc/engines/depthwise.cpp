// Depthwise convs, a line of outputs at a time.
#include "engines/blocks.h"
#include "engines/lines.h"
#include "engines/methods.h"
#include "kernels/dispatch.h"

namespace fxq::engines {
namespace {

constexpr int64_t kWordsAtOnce = 4 << 10, kFewestPixels = 16;  // for the first-level cache

// Taps that share a word: `lines` lines of the kernel, each at `shifts` neighbouring columns. The
// same words serve every column of the kernel, and every pixel that a column reaches.
struct Bundle {
  int64_t first_line, lines, shifts, uses;

  int64_t line(int64_t slot) const { return first_line + slot % lines; }
  int64_t shift(int64_t slot) const { return slot / lines; }
  bool fills(int64_t slot) const { return slot < lines * shifts; }
};

std::vector<Bundle> bundles_of(const Weights& weights, int64_t size) {
  const int64_t width = weights.kernel[2], lines = weights.taps() / width;
  std::vector<Bundle> bundles;
  for (int64_t first = 0; first < lines; first += size) {
    const int64_t own = std::min(size, lines - first), shifts = std::min(size / own, width);
    bundles.push_back({first, own, shifts, divide_up(width, shifts)});
  }
  return bundles;
}

class DepthwiseConv final : public Conv {
 public:
  explicit DepthwiseConv(const Weights& weights)
      : kernels_(kernels::active()),
        width_(weights.kernel[2]),
        bundles_(bundles_of(weights, kernels_.tiling.bundle)),
        panels_(panels_of(weights.outputs, kernels_.tiling.lanes, kernels_.tiling.vectors)) {
    for (const Bundle& bundle : bundles_) uses_ += bundle.uses;
    const int64_t lanes = kernels_.tiling.lanes;
    int32_t* to = weights_.reserve(round_up(weights.outputs, lanes) * uses_);
    for (const auto [first, count] : panels_) {
      for (const Bundle& bundle : bundles_) {
        for (int64_t use = 0; use < bundle.uses; ++use, to += round_up(count, lanes)) {
          for (int64_t c = 0; c < count; ++c) {
            to[c] = word_of(weights.data + (first + c) * weights.taps(), bundle, use);
          }
        }
      }
    }
  }

  const char* method() const override { return "depthwise"; }

  void run(const Call& call) const override {
    for_each_line(call, 2 * uses_,
                  [&](const Patches& patches, const uint8_t* start, int64_t first, int64_t count) {
                    const Pieces runs =
                        pieces_of(count, std::max(kFewestPixels, kWordsAtOnce / patches.step()));
                    for (int64_t i = 0; i < runs.count; ++i) {
                      run_line(call, patches, start + runs.first(i) * patches.step(),
                               first + runs.first(i), runs.size(i));
                    }
                  });
  }

 private:
  // The last use ends with the kernel, so it may overlap the one before.
  int64_t first_column(const Bundle& bundle, int64_t use) const {
    return std::min(use * bundle.shifts, width_ - bundle.shifts);
  }

  int32_t word_of(const int8_t* taps, const Bundle& bundle, int64_t use) const {
    const int bits = 32 / kernels_.tiling.bundle;
    uint32_t word = 0;
    for (int slot = 0; bundle.fills(slot); ++slot) {
      const int64_t column = first_column(bundle, use) + bundle.shift(slot);
      const int weight =
          column < use * bundle.shifts ? 0 : taps[bundle.line(slot) * width_ + column];
      word |= (uint32_t(weight) & ((1u << bits) - 1)) << slot * bits;
    }
    return int32_t(word);
  }

  void run_line(const Call& call, const Patches& patches, const uint8_t* start, int64_t first,
                int64_t count) const {
    thread_local Buffer<int32_t> bundled;
    thread_local Buffer<int64_t> places;
    const int64_t channels = call.windows.channels, across = patches.tap_stride(2);
    const int64_t span = (count - 1) * patches.step() + channels;
    const int64_t room = round_up(span + (width_ - 1) * across, kernels::kPanelColumns);
    int32_t* words = bundled.reserve(std::ssize(bundles_) * room + kernels::kPanelColumns);
    int64_t *taps = places.reserve(uses_), *tap = taps, at = 0;
    for (const Bundle& bundle : bundles_) {
      kernels::Bundling bundling{{}, span + (width_ - bundle.shifts) * across, words + at};
      for (int slot = 0; slot < kernels_.tiling.bundle; ++slot) {
        const int own = bundle.fills(slot) ? slot : 0;
        bundling.from[slot] = start + patches.offset(bundle.line(own) * width_ + bundle.shift(own));
      }
      kernels_.bundle(bundling);
      for (int64_t use = 0; use < bundle.uses; ++use)
        *tap++ = at + first_column(bundle, use) * across;
      at += room;
    }
    for (const auto [column, columns] : panels_) {
      kernels_.depthwise({words + column, patches.step(), taps, uses_,
                          weights_.data() + column * uses_,
                          part_of(call.output, first, count, column, columns)});
    }
  }

  const kernels::Kernels& kernels_;
  int64_t width_, uses_ = 0;
  std::vector<Bundle> bundles_;
  std::vector<Columns> panels_;
  Buffer<int32_t> weights_;
};

}  // namespace

std::unique_ptr<Conv> pack_depthwise(const Weights& weights) {
  return std::make_unique<DepthwiseConv>(weights);
}

}  // namespace fxq::engines
