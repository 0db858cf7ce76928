#include <cstring>
#include <numeric>

#include "engines/gemm.h"
#include "engines/support.h"
#include "kernels/dispatch.h"

namespace fxq::engines {
namespace {

using kernels::kDepthStep;
using kernels::kPanelColumns;

class NativeGemm final : public Gemm {
 public:
  NativeGemm(const int8_t* weights, int64_t columns, int64_t depth)
      : depth_(depth), panel_count_(divide_up(columns, kPanelColumns)) {
    constexpr int64_t kHeader = kPanelColumns * sizeof(int32_t);
    const int64_t panel_bytes = kHeader + kPanelColumns * depth;
    int8_t* panels = panels_.reserve(panel_count_ * panel_bytes);
    for (int64_t column = 0; column < columns; ++column) {
      const int8_t* from = weights + column * depth;
      int8_t* panel = panels + column / kPanelColumns * panel_bytes;
      const int64_t lane = column % kPanelColumns;
      const int32_t shift = 128 * std::accumulate(from, from + depth, int32_t{0});
      std::memcpy(panel + lane * sizeof shift, &shift, sizeof shift);
      for (int64_t k = 0; k < depth; k += kDepthStep) {
        std::memcpy(panel + kHeader + k * kPanelColumns + lane * kDepthStep, from + k, kDepthStep);
      }
    }
  }

  void multiply(const uint8_t* a, int64_t a_stride, int64_t rows, int32_t* acc,
                int64_t acc_stride) const override {
    kernels::active().gemm(
        {a, a_stride, rows, depth_, panels_.data(), panel_count_, acc, acc_stride});
  }

 private:
  int64_t depth_, panel_count_;
  Buffer<int8_t> panels_;
};

}  // namespace

std::unique_ptr<Gemm> pack_native_gemm(const int8_t* weights, int64_t columns, int64_t depth) {
  return std::make_unique<NativeGemm>(weights, columns, depth);
}

}  // namespace fxq::engines
