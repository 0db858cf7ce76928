#include "engines/tiled.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <limits>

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

// How many parts the pixels and the blocks are each cut into, one pair of parts to a thread.
struct Split {
  int64_t pixel_parts = 1;
  int64_t block_parts = 1;
};

// Threads that share pixels each gather them, and threads that share blocks each read the weights.
Split choose_split(int64_t pixels, int64_t blocks, int64_t threads) {
  constexpr double kGatherInBlocks = 0.06, kWeightsInPixels = 4;
  Split best;
  double least = std::numeric_limits<double>::infinity();
  for (int64_t parts = 1; parts <= std::min(threads, blocks); ++parts) {
    const Split split{std::min(pixels, threads / parts), parts};
    const double cost = (double(divide_up(pixels, split.pixel_parts)) + kWeightsInPixels) *
                        (double(divide_up(blocks, parts)) + kGatherInBlocks);
    if (cost < least) least = cost, best = split;
  }
  return best;
}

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
        block.gemm = pack_exactly(pack, matrix_of(weights, block).data(), block.outputs, depth_);
      }
    });
  }

  void run(const Call& call) const override {
    const int64_t pixels = call.pixels(), blocks = std::ssize(blocks_);
    const double macs = double(pixels + 8) * double(blocks * blocks_[0].outputs * depth_);
    const auto threads =
        int64_t(std::clamp<double>(macs / kMacsPerThread, 1, at::get_num_threads()));
    const auto [pixel_parts, block_parts] = choose_split(pixels, blocks, threads);
    at::parallel_for(0, pixel_parts * block_parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        const int64_t p = part / block_parts, b = part % block_parts;
        run_part(call, pixels * p / pixel_parts, pixels * (p + 1) / pixel_parts,
                 {blocks_.data() + blocks * b / block_parts,
                  blocks_.data() + blocks * (b + 1) / block_parts});
      }
    });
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
             return axis.kernel == 1 && axis.stride == 1 && axis.input == axis.output;
           });
  }

  void run_part(const Call& call, int64_t begin, int64_t end, std::span<const Block> blocks) const {
    const bool in_place = reads_in_place(call.windows);
    const int64_t stride = in_place ? call.windows.channels : round_up(depth_, 64) | 64;
    const int64_t tile_rows = kMaxRows * depth_ <= kTileBytes ? kMaxRows : kRowStep;
    thread_local Buffer<uint8_t> gathered;
    thread_local Buffer<int32_t> sums;
    int32_t* acc = sums.reserve((kMaxRows + 1) * kBlockColumns);
    for (int64_t first = begin; first < end; first += tile_rows) {
      const int64_t rows = std::min(tile_rows, end - first);
      const uint8_t* a = nullptr;
      int64_t a_input = -1;
      for (const Block& block : blocks) {
        if (in_place) {
          a = call.image + first * stride + block.first_input;
        } else if (block.first_input != a_input) {
          // Bytes between the window's end and depth_ are stale, and meet zero weights.
          uint8_t* tile = gathered.reserve(rows * stride);
          kernels::active().gather(call.windows, {call.image + block.first_input, inputs_,
                                                  call.zero_point, first, rows, tile, stride});
          a = tile;
          a_input = block.first_input;
        }
        block.gemm->multiply(a, stride, rows, acc, kBlockColumns);
        call.sink.write(acc, kBlockColumns, first, rows, block.first_output, block.outputs);
      }
    }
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
