// The exact path for weights that break the pair limit.
//
// Without VNNI, x86 adds two u8 x s8 products in saturating int16, which is safe while weights 2k
// and 2k+1 sum to at most 128 in magnitude. Half of any int8 weight is within 64, so two halves
// multiplied apart and then added are always safe.
#include <algorithm>
#include <cstdlib>
#include <vector>

#include "engines/gemm.h"
#include "engines/support.h"

namespace fxq::engines {
namespace {

class SplitGemm final : public Gemm {
 public:
  SplitGemm(PackGemm pack, const int8_t* weights, int64_t columns, int64_t depth)
      : columns_(columns) {
    std::vector<int8_t> half(columns * depth);
    for (int64_t i = 0; i < columns * depth; ++i) half[i] = int8_t(weights[i] / 2);
    first_ = pack(half.data(), columns, depth);
    for (int64_t i = 0; i < columns * depth; ++i) half[i] = int8_t(weights[i] - half[i]);
    second_ = pack(half.data(), columns, depth);
  }

  void multiply(const uint8_t* a, int64_t a_stride, int64_t rows, int32_t* acc,
                int64_t acc_stride) const override {
    thread_local Buffer<int32_t> scratch;
    int32_t* rest = scratch.reserve(rows * acc_stride);
    first_->multiply(a, a_stride, rows, acc, acc_stride);
    second_->multiply(a, a_stride, rows, rest, acc_stride);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t c = 0; c < columns_; ++c)
        acc[row * acc_stride + c] += rest[row * acc_stride + c];
    }
  }

 private:
  int64_t columns_;
  std::unique_ptr<Gemm> first_, second_;
};

}  // namespace

bool obeys_pair_limit(const int8_t* weights, int64_t size) {
  int largest = 0;
  for (int64_t i = 0; i < size; i += 2)
    largest = std::max(largest, std::abs(weights[i] + weights[i + 1]));
  return largest <= 128;
}

std::unique_ptr<Gemm> pack_exactly(PackGemm pack, const int8_t* weights, int64_t columns,
                                   int64_t depth) {
  if (obeys_pair_limit(weights, columns * depth)) return pack(weights, columns, depth);
  return std::make_unique<SplitGemm>(pack, weights, columns, depth);
}

}  // namespace fxq::engines
