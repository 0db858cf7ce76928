#include "engines/tiled.h"

#include "engines/blocks.h"
#include "engines/sharing.h"
#include "kernels/dispatch.h"

namespace fxq::engines {
namespace {

// Narrow enough to share one layer among threads, wide enough to repay reading the activations.
constexpr int64_t kBlockVectors = 4, kBlockColumns = kBlockVectors * kernels::kPanelColumns;
constexpr int64_t kMostRows = 120;         // whole register blocks for FBGEMM
constexpr int64_t kTileBytes = 192 << 10;  // leaves room in L2 for the weights passing through
constexpr double kMacsPerThread = 1 << 18;

class TiledConv final : public Conv {
 public:
  TiledConv(const Weights& weights, PackGemm pack)
      : blocks_(weights, kernels::kPanelColumns, kBlockVectors),
        depth_(round_up(weights.taps() * blocks_.inputs, kernels::kDepthStep)),
        gemms_(blocks_.all.size()) {
    at::parallel_for(0, std::ssize(gemms_), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t columns = blocks_.all[i].columns.count;
        std::vector<int8_t> matrix(columns * depth_);
        for (int64_t c = 0; c < columns; ++c) {
          blocks_.copy_column(weights, blocks_.all[i], c, &matrix[c * depth_]);
        }
        gemms_[i] = pack(matrix.data(), columns, depth_);
      }
    });
  }

  const char* method() const override { return "tiled"; }

  void run(const Call& call) const override {
    const int64_t pixels = call.pixels(), blocks = std::ssize(gemms_);
    const int64_t threads =
        threads_for(double(pixels + 8) * double(call.output.stride * depth_), kMacsPerThread);
    const int64_t most = kMostRows * depth_ <= kTileBytes ? kMostRows : kMostRows / 2;
    const Pieces tiles = pieces_of(pixels, most, blocks >= threads ? 1 : threads);
    const bool in_place = reads_in_place(call.windows);
    // An odd number of cache lines, so that the rows of a tile do not compete for one set.
    const int64_t stride = in_place ? call.windows.channels : round_up(depth_, 64) | 64;
    using Source = std::pair<int64_t, int64_t>;
    share(tiles.count * blocks, threads, [&, in_tile = Source{-1, -1}](int64_t item) mutable {
      thread_local Buffer<uint8_t> gathered;
      thread_local Buffer<int32_t> sums;
      uint8_t* tile = in_place ? nullptr : gathered.reserve(tiles.size(0) * stride);
      int32_t* acc = sums.reserve((kMostRows + 1) * kBlockColumns);
      const int64_t first = tiles.first(item / blocks), rows = tiles.size(item / blocks);
      const auto [first_input, columns] = blocks_.all[item % blocks];
      const uint8_t* image = call.image + first_input;
      if (const Source own{first, first_input}; !in_place && std::exchange(in_tile, own) != own) {
        // Bytes between the window's end and depth_ are stale, and meet zero weights.
        kernels::active().gather(call.windows,
                                 {image, blocks_.inputs, call.zero_point, first, rows, tile, stride,
                                  call.zero_points ? call.zero_points + first_input : nullptr});
      }
      gemms_[item % blocks]->multiply(in_place ? image + first * stride : tile, stride, rows, acc,
                                      kBlockColumns);
      kernels::active().epilogue(part_of(call.output, first, rows, columns.first, columns.count),
                                 acc, kBlockColumns);
    });
  }

 private:
  // Whether the image already is the matrix that gathering would build.
  bool reads_in_place(const kernels::Windows& windows) const {
    return blocks_.inputs == depth_ &&
           std::ranges::all_of(windows.axes, [](const kernels::Axis& axis) {
             return axis.kernel == 1 && axis.stride == 1 && axis.pad == 0 &&
                    axis.input == axis.output;
           });
  }

  Blocks blocks_;
  int64_t depth_;
  std::vector<std::unique_ptr<Gemm>> gemms_;
};

}  // namespace

std::unique_ptr<Conv> pack_tiled(const Weights& weights, PackGemm pack) {
  return std::make_unique<TiledConv>(weights, pack);
}

}  // namespace fxq::engines
