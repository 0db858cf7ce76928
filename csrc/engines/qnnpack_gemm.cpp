// QNNPACK as libtorch_cpu exports it.
//
// Its convs write only uint8, with no residual, and keep per-call state in the operator. Its
// dynamic linear is stateless and writes float32(sum) * scale, so with a scale of 1 it gives the
// sums themselves, as long as they stay below 2^24. It widens before it multiplies, and cannot
// saturate.
#include <c10/util/Exception.h>
#include <qnnpack_func.h>

#include <algorithm>
#include <vector>

#include "engines/gemm.h"
#include "engines/support.h"

namespace fxq::engines {
namespace {

constexpr int64_t kExactDepth = 512;  // 512 * 255 * 128 < 2^24
constexpr int64_t kOverread = 16;     // QNNPACK loads per-column arrays a whole vector at a time
constexpr uint8_t kWeightZero = 128;  // its weights are unsigned

class QnnpackGemm final : public Gemm {
 public:
  QnnpackGemm(const int8_t* weights, int64_t columns, int64_t depth)
      : columns_(columns),
        zero_points_(columns + kOverread, kWeightZero),
        ones_(columns + kOverread, 1),
        zeros_(columns + kOverread, 0) {
    const std::vector<int32_t> no_bias(columns + kOverread);
    for (int64_t first = 0; first < depth; first += kExactDepth) {
      const int64_t size = std::min(kExactDepth, depth - first);
      std::vector<uint8_t> slice(columns * size);
      for (int64_t column = 0; column < columns; ++column) {
        std::transform(weights + column * depth + first, weights + column * depth + first + size,
                       slice.data() + column * size, [](int8_t w) { return w + kWeightZero; });
      }
      slices_.push_back(std::make_unique<qnnpack::PackBMatrix>(
          size, columns, zero_points_.data(), ones_.data(), slice.data(), no_bias.data()));
    }
  }

  void multiply(const uint8_t* a, int64_t a_stride, int64_t rows, int32_t* acc,
                int64_t acc_stride) const override {
    thread_local Buffer<float> scratch;
    float* sums = scratch.reserve(rows * acc_stride);
    std::fill_n(acc, rows * acc_stride, 0);
    for (const auto& slice : slices_) {
      const auto status = qnnpack::qnnpackLinearDynamic(
          rows, slice->getInputChannels(), columns_, /*input_zero_point=*/0, zero_points_.data(),
          ones_.data(), a, a_stride, slice->getPackedWeights(), zeros_.data(), sums, acc_stride,
          /*threadpool=*/nullptr);
      TORCH_CHECK(status == pytorch_qnnp_status_success, "fxq: QNNPACK failed with ", int(status));
      for (int64_t i = 0; i < rows * acc_stride; i += acc_stride) {
        for (int64_t c = 0; c < columns_; ++c) acc[i + c] += int32_t(sums[i + c]);
      }
      a += kExactDepth;
    }
  }

 private:
  int64_t columns_;
  std::vector<uint8_t> zero_points_;
  std::vector<float> ones_, zeros_;
  std::vector<std::unique_ptr<qnnpack::PackBMatrix>> slices_;
};

}  // namespace

bool qnnpack_is_usable() { return pytorch_qnnp_initialize() == pytorch_qnnp_status_success; }

std::unique_ptr<Gemm> pack_qnnpack_gemm(const int8_t* weights, int64_t columns, int64_t depth) {
  return std::make_unique<QnnpackGemm>(weights, columns, depth);
}

}  // namespace fxq::engines
