#include "engines/tiled.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>

#include "engines/support.h"
#include "kernels/dispatch.h"

namespace fxq::engines {
namespace {

// Narrow enough to share one layer among threads, wide enough to repay reading the activations.
constexpr int64_t kBlockColumns = 64;
// Whole register blocks for FBGEMM (12 rows) and the native kernels (2, 4 or 5).
constexpr int64_t kRowStep = 60;
constexpr int64_t kMaxRows = 2 * kRowStep;
constexpr int64_t kTileBytes = 192 << 10;    // leaves room in L2 for the weights passing through
constexpr int64_t kMacsPerThread = 1 << 18;  // with less, waking a thread costs more than it saves

// Groups narrower than a panel are joined into one block-diagonal matrix, to fill the vectors.
int64_t groups_to_join(const Weights& weights) {
  const int64_t group_outputs = weights.outputs / weights.groups;
  int64_t joined = std::max<int64_t>(1, kernels::kPanelColumns / group_outputs);
  while (weights.groups % joined != 0) --joined;
  return joined;
}

struct Block {
  int64_t first_input;
  int64_t first_output;
  int64_t outputs;
  std::unique_ptr<Gemm> gemm;
};

// A call cut into items of one tile of pixels by some blocks. Threads take them as they come free,
// so that a core that is slow or shared does not hold up the others.
class Schedule {
 public:
  Schedule(int64_t pixels, int64_t blocks, int64_t depth, int64_t threads) : blocks_(blocks) {
    const bool plenty = pixels / kMaxRows * blocks >= 8 * threads;
    tile_rows_ = plenty && kMaxRows * depth <= kTileBytes ? kMaxRows : kRowStep;
    tile_rows_ = std::min(tile_rows_, divide_up(pixels, divide_up(threads, blocks)));
    const int64_t tiles = divide_up(pixels, tile_rows_);
    // Threads that share a tile each have to gather it, so they share only when tiles are few.
    item_blocks_ = tiles >= 8 * threads ? blocks : 1;
    steps_ = tiles * blocks;
  }

  int64_t tile_rows() const { return tile_rows_; }

  // Calls visit(first pixel, block) until no item is left.
  template <typename Visit>
  void work(Visit visit) {
    for (int64_t first; (first = next_.fetch_add(item_blocks_)) < steps_;) {
      for (int64_t step = first; step < first + item_blocks_; ++step) {
        visit(step / blocks_ * tile_rows_, step % blocks_);
      }
    }
  }

 private:
  int64_t blocks_, tile_rows_, item_blocks_, steps_;
  std::atomic<int64_t> next_{0};
};

class TiledConv final : public Conv {
 public:
  TiledConv(const Weights& weights, PackGemm pack)
      : inputs_(groups_to_join(weights) * weights.group_inputs),
        depth_(round_up(weights.taps * inputs_, kernels::kDepthStep)) {
    const int64_t groups = weights.groups / groups_to_join(weights);
    const int64_t outputs = weights.outputs / groups;
    for (int64_t group = 0; group < groups; ++group) {
      for (int64_t first = 0; first < outputs; first += kBlockColumns) {
        blocks_.push_back({group * inputs_, group * outputs + first,
                           std::min(kBlockColumns, outputs - first), nullptr});
      }
    }
    at::parallel_for(0, std::ssize(blocks_), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        Block& block = blocks_[i];
        block.gemm = pack(matrix_of(weights, block).data(), block.outputs, depth_);
      }
    });
  }

  void run(const Call& call) const override {
    const int64_t pixels = call.pixels(), blocks = std::ssize(blocks_);
    const double macs = double(pixels + 8) * double(blocks * blocks_[0].outputs * depth_);
    const auto threads =
        int64_t(std::clamp<double>(macs / kMacsPerThread, 1, at::get_num_threads()));
    Schedule schedule(pixels, blocks, depth_, threads);
    at::parallel_for(0, threads, 1, [&](int64_t, int64_t) { work(call, schedule); });
  }

 private:
  std::vector<int8_t> matrix_of(const Weights& weights, const Block& block) const {
    std::vector<int8_t> matrix(block.outputs * depth_);
    for (int64_t column = 0; column < block.outputs; ++column) {
      const int64_t output = block.first_output + column;
      const int64_t group = output / (weights.outputs / weights.groups);
      int8_t* to =
          matrix.data() + column * depth_ + group * weights.group_inputs - block.first_input;
      for (int64_t tap = 0; tap < weights.taps; ++tap) {
        std::copy_n(weights.data + output * weights.depth() + tap * weights.group_inputs,
                    weights.group_inputs, to + tap * inputs_);
      }
    }
    return matrix;
  }

  // Whether the image already is the matrix that gathering would build.
  bool reads_in_place(const kernels::Windows& windows) const {
    return inputs_ == depth_ && std::ranges::all_of(windows.axes, [](const kernels::Axis& axis) {
             return axis.kernel == 1 && axis.stride == 1 && axis.pad == 0 &&
                    axis.input == axis.output;
           });
  }

  void work(const Call& call, Schedule& schedule) const {
    const bool in_place = reads_in_place(call.windows);
    // An odd number of cache lines, so that the rows of a tile do not compete for one set.
    const int64_t stride = in_place ? call.windows.channels : round_up(depth_, 64) | 64;
    thread_local Buffer<uint8_t> gathered;
    thread_local Buffer<int32_t> sums;
    uint8_t* tile = in_place ? nullptr : gathered.reserve(schedule.tile_rows() * stride);
    int32_t* acc = sums.reserve((kMaxRows + 1) * kBlockColumns);
    std::pair<int64_t, int64_t> in_tile{-1, -1};
    schedule.work([&](int64_t first, int64_t index) {
      const Block& block = blocks_[index];
      const uint8_t* image = call.image + block.first_input;
      const int64_t rows = std::min(schedule.tile_rows(), call.pixels() - first);
      if (!in_place && in_tile != std::pair{first, block.first_input}) {
        // Bytes between the window's end and depth_ are stale, and meet zero weights.
        kernels::active().gather(call.windows,
                                 {image, inputs_, call.zero_point, first, rows, tile, stride});
        in_tile = {first, block.first_input};
      }
      block.gemm->multiply(in_place ? image + first * stride : tile, stride, rows, acc,
                           kBlockColumns);
      call.sink.write(acc, kBlockColumns, first, rows, block.first_output, block.outputs);
    });
  }

  int64_t inputs_;  // channels that one block reads
  int64_t depth_;
  std::vector<Block> blocks_;
};

}  // namespace

std::unique_ptr<Conv> pack_tiled(const Weights& weights, PackGemm pack) {
  return std::make_unique<TiledConv>(weights, pack);
}

}  // namespace fxq::engines
