// A conv as one product for each panel of outputs, with no copy of each window.
#include <cstring>
#include <numeric>

#include "engines/blocks.h"
#include "engines/gemm.h"
#include "engines/methods.h"
#include "engines/patches.h"
#include "engines/sharing.h"
#include "engines/streams.h"
#include "kernels/dispatch.h"

namespace fxq::engines {
namespace {

using kernels::kDepthStep;

constexpr double kMacsPerThread = 1 << 18;
constexpr int64_t kFirstCache = 24 << 10, kSecondCache = 256 << 10;  // what inputs may take of them
constexpr int64_t kFewestRows = 96, kMostRows = 384;

// A window is read in runs of adjacent bytes, each padded with zero weights to whole steps.
struct Runs {
  Runs(const Weights& weights, int64_t inputs, bool keeps_pairs)
      : taps(inputs % kDepthStep != 0 && weights.groups == 1 ? weights.kernel[2] : 1),
        count(weights.taps() / taps),
        length(taps * inputs),
        depth(round_up(length, kDepthStep)),
        is_staggered(keeps_pairs && length % 2 == 1) {}

  // A run that begins with the second weight of a pair is read from one byte earlier.
  int64_t lead(int64_t run) const { return is_staggered ? run % 2 : 0; }

  int64_t taps, count, length, depth;
  bool is_staggered;
};

class DirectConv final : public Conv {
 public:
  explicit DirectConv(const Weights& weights)
      : kernels_(kernels::active()),
        blocks_(weights, kernels_.tiling.lanes, kernels_.tiling.vectors),
        runs_(weights, blocks_.inputs, kernels_.tiling.has_pair_limit) {
    if (!pack(weights)) passes_ = 2, pack(weights);
  }

  const char* method() const override { return "direct"; }

  void run(const Call& call) const override {
    const int64_t pixels = call.pixels(), panels = std::ssize(blocks_.all), bytes = starts_.back();
    const auto need = runs_.taps > 1               ? Patches::Need::kAdjacentTaps
                      : runs_.depth > runs_.length ? Patches::Need::kSlack
                                                   : Patches::Need::kNothing;
    const Patches patches(call, std::min(pixels, 2 * kFewestRows), need);
    const Segments segments = segments_in(patches, call.windows);
    const int64_t threads = threads_for(double(pixels + 8) * double(bytes), kMacsPerThread);
    const Pieces pieces = cut(call, patches.bytes_per_pixel(), threads);
    const Streams streams(call);
    kernels::Dense common{};
    common.segments = segments.starts;
    common.segment_count = segments.count, common.segment_depth = segments.depth;
    share(pieces.count * panels, threads,
          [&, product = common, located = int64_t{-1}](int64_t item) mutable {
            const int64_t piece = item / panels, panel = item % panels, next = (panel + 1) % panels;
            const int64_t first = pieces.first(piece), count = pieces.size(piece);
            const auto [first_input, columns] = blocks_.all[panel];
            product.first_input = first_input;
            product.panel = weights_.data() + starts_[panel];
            product.upcoming = {weights_.data() + starts_[next], starts_[next + 1] - starts_[next]};
            streams.part(first + count, count, panel, panels, product.later);
            product.out = part_of(call.output, first, count, columns.first, columns.count);
            if (std::exchange(located, piece) != piece) {
              product.rows = patches.locate(first, count);
              product.marks = marks_for(product);
            }
            kernels_.dense(product);
          });
  }

 private:
  struct Segments {
    const int64_t* starts;
    int64_t count, depth;
  };

  // Runs that lie side by side are read as one.
  Segments segments_in(const Patches& patches, const kernels::Windows& windows) const {
    const bool joins =
        runs_.taps == 1 && patches.tap_stride(2) == runs_.depth && runs_.length == runs_.depth;
    const int64_t joined = joins ? windows.axes[2].kernel : 1, count = runs_.count / joined;
    thread_local Buffer<int64_t> buffer;
    int64_t* starts = buffer.reserve(passes_ * count);
    for (int64_t i = 0; i < passes_ * count; ++i) {
      const int64_t run = i % count * joined;
      starts[i] = patches.offset(run * runs_.taps) - runs_.lead(run);
    }
    return {starts, passes_ * count, joined * runs_.depth};
  }

  // They repay their making only if several panels read the same inputs.
  const uint8_t* marks_for(const kernels::Dense& product) const {
    if (blocks_.all.size() < 2 || blocks_.all.back().first_input != 0) return nullptr;
    thread_local Buffer<uint8_t> buffer;
    const int64_t steps = product.segment_count * product.segment_depth / kDepthStep;
    uint8_t* marks = buffer.reserve(product.out.rows * steps);
    return kernels_.mark_loud(product, marks) ? marks : nullptr;
  }

  // Threads divide whichever is larger, the pixels or the weights, and each reads all of the other.
  Pieces cut(const Call& call, int64_t bytes_per_pixel, int64_t threads) const {
    const int64_t pixels = call.pixels();
    const bool is_linear = runs_.count == 1 && pixels == call.windows.axes[2].output;
    const int64_t bytes = starts_.back(), room = bytes > kSecondCache ? kSecondCache : kFirstCache;
    const int64_t fewest = std::clamp<int64_t>(4 * kSecondCache / bytes_per_pixel, 1, kFewestRows);
    const int64_t most = std::clamp(room / bytes_per_pixel, fewest, kMostRows);
    const bool by_weights = bytes > pixels * bytes_per_pixel &&
                            std::ssize(blocks_.all) >= threads &&
                            !(is_linear && splits_by_rows(pixels, bytes, threads));
    return pieces_of(pixels, most, by_weights ? 1 : threads);
  }

  // False if the weights break a pair limit that holds. Half of any weight is within 64, so two
  // passes with half each are always safe.
  bool pack(const Weights& weights) {
    const int64_t depth = passes_ * runs_.count * runs_.depth;
    starts_.assign(1, 0);
    for (const Block& block : blocks_.all) {
      starts_.push_back(starts_.back() + width_of(block) * (int64_t(sizeof(int32_t)) + depth));
    }
    int8_t* panels = weights_.reserve(starts_.back());
    std::atomic<bool> is_safe = true;
    const int64_t threads = threads_for(double(starts_.back()), 1 << 16);
    share(std::ssize(blocks_.all), threads, [&](int64_t i) {
      const Block& block = blocks_.all[i];
      for (int64_t column = 0; column < block.columns.count; ++column) {
        const std::vector<int8_t> own = in_order_of_reading(weights, block, column);
        if (kernels_.tiling.has_pair_limit && !obeys_pair_limit(own.data(), depth)) is_safe = false;
        int8_t* to = panels + starts_[i] + column * kDepthStep;
        const int32_t shift = 128 * std::accumulate(own.begin(), own.end(), int32_t{0});
        std::memcpy(to, &shift, sizeof shift);
        for (int64_t k = 0, step = width_of(block) * kDepthStep; k < depth; k += kDepthStep) {
          std::memcpy(to += step, own.data() + k, kDepthStep);
        }
      }
    });
    return is_safe;
  }

  std::vector<int8_t> in_order_of_reading(const Weights& weights, const Block& block,
                                          int64_t column) const {
    const int64_t depth = runs_.count * runs_.depth;
    std::vector<int8_t> plain(runs_.count * runs_.length), own(passes_ * depth);
    blocks_.copy_column(weights, block, column, plain.data());
    for (int64_t run = 0; run < runs_.count; ++run) {
      std::copy_n(&plain[run * runs_.length], runs_.length,
                  &own[run * runs_.depth + runs_.lead(run)]);
    }
    for (int64_t k = 0; passes_ == 2 && k < depth; ++k) {
      own[depth + k] = int8_t(own[k] / 2);
      own[k] = int8_t(own[k] - own[depth + k]);
    }
    return own;
  }

  int64_t width_of(const Block& block) const {
    return round_up(block.columns.count, kernels_.tiling.lanes);
  }

  const kernels::Kernels& kernels_;
  Blocks blocks_;
  Runs runs_;
  int64_t passes_ = 1;
  std::vector<int64_t> starts_;  // of each panel, and then their end
  Buffer<int8_t> weights_;
};

}  // namespace

std::unique_ptr<Conv> pack_direct(const Weights& weights) {
  return std::make_unique<DirectConv>(weights);
}

}  // namespace fxq::engines
