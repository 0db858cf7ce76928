#include "engines/stored.h"

#include "engines/sharing.h"
#include "kernels/dispatch.h"

namespace fxq::engines {
namespace {

using kernels::kStoredColumns;

constexpr int64_t kBlockRows = 64;
constexpr int64_t kMacsPerThread = 1 << 17;

struct Block {
  int64_t row, rows, column, columns;
};

// Blocks of the same weights come one after another.
template <typename Visit>
void for_each_block(int64_t rows, int64_t columns, int64_t depth, const Visit& visit) {
  const int64_t down = divide_up(rows, kBlockRows),
                count = down * divide_up(columns, kStoredColumns);
  const double macs = double(rows) * double(columns) * double(depth);
  share(count, threads_for(macs, kMacsPerThread), [&](int64_t item) {
    const int64_t row = item % down * kBlockRows, column = item / down * kStoredColumns;
    visit(Block{row, std::min(kBlockRows, rows - row), column,
                std::min<int64_t>(kStoredColumns, columns - column)});
  });
}

class StoredLinear final : public Conv {
 public:
  StoredLinear(const Weights& weights, std::vector<int32_t> sums)
      : weights_(weights), sums_(std::move(sums)) {}

  const char* method() const override { return "stored"; }

  void run(const Call& call) const override {
    const int64_t depth = weights_.depth();
    for_each_block(call.pixels(), weights_.outputs, depth, [&](Block b) {
      thread_local Buffer<int32_t> buffer;
      int32_t* acc = buffer.reserve((kBlockRows + 1) * kStoredColumns);
      kernels::active().stored_gemm({call.image + b.row * depth, depth, b.rows, depth,
                                     weights_.data + b.column * depth, sums_.data() + b.column,
                                     b.columns, acc, kStoredColumns});
      kernels::active().epilogue(part_of(call.output, b.row, b.rows, b.column, b.columns), acc,
                                 kStoredColumns);
    });
  }

 private:
  Weights weights_;
  std::vector<int32_t> sums_;
};

kernels::WideProduct block_of(kernels::WideProduct p, Block b) {
  p.x += b.row * p.depth;
  p.row_scales += b.row;
  p.bias = p.bias ? p.bias + b.column : nullptr;
  p.y += b.row * p.y_stride + b.column;
  p.rows = b.rows;
  p.columns = b.columns;
  return p;
}

}  // namespace

std::unique_ptr<Conv> read_in_place(const Weights& weights, std::vector<int32_t> sums) {
  return std::make_unique<StoredLinear>(weights, std::move(sums));
}

void weight_only_8(const kernels::WideProduct& p, const int8_t* weights, const float* scales) {
  for_each_block(p.rows, p.columns, p.depth, [&](Block b) {
    kernels::active().weight_only_8(block_of(p, b), weights + b.column * p.depth,
                                    scales + b.column);
  });
}

void weight_only_4(const kernels::WideProduct& p, const kernels::Int4Weights& w) {
  const int64_t groups = p.depth / w.group_size;
  for_each_block(p.rows, p.columns, p.depth, [&](Block b) {
    kernels::active().weight_only_4(
        block_of(p, b), {w.qdata + b.column * p.depth / 2, w.scales + b.column * groups,
                         w.zero_points ? w.zero_points + b.column * groups : nullptr, w.group_size,
                         w.group_sums + b.row * groups});
  });
}

}  // namespace fxq::engines
