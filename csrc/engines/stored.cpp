#include "engines/stored.h"

#include <bit>

#include "engines/sharing.h"
#include "kernels/dispatch.h"

namespace fxq::engines {
namespace {

using kernels::kPanelColumns, kernels::kStoredColumns, kernels::kStoredRows;

constexpr int64_t kMacsPerThread = 1 << 16, kLongestRun = 1 << 20;  // weights, with a few rows

struct Block {
  int64_t row, rows, column, columns;
};

// Blocks of the same weights come one after another. Each starts with a panel.
template <typename Visit>
void for_each_block(int64_t rows, int64_t columns, int64_t depth, const Visit& visit) {
  if (rows == 0) return;
  const int64_t threads =
      threads_for(double(rows) * double(columns) * double(depth), kMacsPerThread);
  const Pieces down = pieces_of(rows, kStoredRows);
  const int64_t widest =
      std::max<int64_t>(kStoredColumns, rows > kernels::kFewRows ? 0 : kLongestRun / depth);
  // Units of several panels leave none of a kernel's strands short.
  const int64_t unit = columns > 4 * kStoredColumns * threads ? kStoredColumns : kPanelColumns;
  const Pieces across = pieces_of(divide_up(columns, unit), widest / unit, threads);
  share(down.count * across.count, threads, [&](int64_t item) {
    const int64_t i = item % down.count, j = item / down.count, column = across.first(j) * unit;
    visit(Block{down.first(i), down.size(i), column,
                std::min(across.size(j) * unit, columns - column)});
  });
}

class StoredLinear final : public Conv {
 public:
  StoredLinear(const Weights& weights, std::vector<int32_t> sums, Method for_many)
      : weights_(weights),
        sums_(std::move(sums)),
        packed_(weights.outputs * weights.depth() < kLargeLayer ? for_many(weights) : nullptr) {}

  const char* method() const override { return packed_ ? packed_->method() : "stored"; }

  void run(const Call& call) const override {
    if (packed_ && call.pixels() > kernels::kFewRows) return packed_->run(call);
    const int64_t depth = weights_.depth();
    for_each_block(call.pixels(), weights_.outputs, depth, [&](Block b) {
      thread_local Buffer<int32_t> buffer;
      int32_t* acc = buffer.reserve(b.rows * b.columns + kPanelColumns);
      kernels::active().stored_gemm({call.image + b.row * depth, depth, b.rows, depth,
                                     weights_.data + b.column * depth, sums_.data() + b.column,
                                     b.columns, acc, b.columns});
      kernels::active().epilogue(part_of(call.output, b.row, b.rows, b.column, b.columns), acc,
                                 b.columns);
    });
  }

 private:
  Weights weights_;
  std::vector<int32_t> sums_;
  std::unique_ptr<Conv> packed_;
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

void run(const WideJob& job, Block b) {
  const auto& [p, weights, scales, w] = job;
  if (weights)
    return kernels::active().weight_only_8(block_of(p, b), weights + b.column * p.depth,
                                           scales + b.column);
  const int64_t groups = p.depth / w.group_size;
  kernels::active().weight_only_4(
      block_of(p, b), {w.qdata + b.column * p.depth / 2, w.scales + b.column * groups,
                       w.zero_points ? w.zero_points + b.column * groups : nullptr, w.group_size,
                       w.group_sums + b.row * groups});
}

}  // namespace

// Adding across lanes costs too much for short rows.
bool suits_stored(const Shape& shape) {
  return shape.depth() >= 256 || shape.outputs * shape.depth() >= kLargeLayer;
}

std::unique_ptr<Conv> read_in_place(const Weights& weights, std::vector<int32_t> sums,
                                    Method for_many) {
  return std::make_unique<StoredLinear>(weights, std::move(sums), for_many);
}

// The layers are cut up as if they were one, with each of them filled up to whole panels.
void weight_only(std::span<const WideJob> jobs) {
  int64_t columns = 0;
  for (const WideJob& job : jobs) columns += round_up(job.product.columns, kPanelColumns);
  for_each_block(jobs[0].product.rows, columns, jobs[0].product.depth, [&](Block b) {
    for (const WideJob& job : jobs) {
      const int64_t first = std::max<int64_t>(b.column, 0),
                    end = std::min(b.column + b.columns, job.product.columns);
      if (first < end) run(job, {b.row, b.rows, first, end - first});
      b.column -= round_up(job.product.columns, kPanelColumns);
    }
  });
}

void dequantize_row(const WideJob& job, int64_t output, int64_t count, float* y) {
  const auto& [p, weights, scales, w] = job;
  if (weights) {
    const float scale = scales[output];
    std::transform(weights + output * p.depth, weights + output * p.depth + count, y,
                   [=](int8_t value) { return value * scale; });
    return;
  }
  const int64_t panel = output / kPanelColumns, lane = output % kPanelColumns;
  const uint8_t* words = w.qdata + panel * kPanelColumns * p.depth / 2 + 4 * lane;
  for (int64_t k = 0; k < count; k += kernels::kInt4PerWord, words += 4 * kPanelColumns) {
    const int64_t group = (panel * p.depth + k) / w.group_size * kPanelColumns + lane;
    const float scale = std::bit_cast<float>(uint32_t{w.scales[group]} << 16);
    const int zero_point = w.zero_points ? w.zero_points[group] & 15 : 8;
    for (int i = 0; i < std::min<int64_t>(kernels::kInt4PerWord, count - k); ++i) {
      y[k + i] = float((words[i % 2 * 2 + i / 4] >> (i / 2 % 2 * 4) & 15) - zero_point) * scale;
    }
  }
}

}  // namespace fxq::engines
