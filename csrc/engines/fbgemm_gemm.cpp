// FBGEMM as libtorch_cpu exports it, asked for plain int32 sums.
#include <fbgemm/Fbgemm.h>

#include "engines/gemm.h"
#include "engines/support.h"

namespace fxq::engines {
namespace {

using PackA = fbgemm::PackAMatrix<uint8_t, int32_t>;
using PackB = fbgemm::PackBMatrix<int8_t, int32_t>;

class FbgemmGemm final : public Gemm {
 public:
  FbgemmGemm(const int8_t* weights, int32_t columns, int32_t depth)
      : packed_(fbgemm::matrix_op_t::Transpose, depth, columns, weights, depth) {}

  void multiply(const uint8_t* a, int64_t a_stride, int64_t rows, int32_t* acc,
                int64_t acc_stride) const override {
    static const int64_t block_bytes = PackA::packedBufferSize();
    thread_local Buffer<uint8_t> block;
    PackA activations(fbgemm::matrix_op_t::NoTranspose, int32_t(rows), packed_.numRows(), a,
                      int32_t(a_stride), block.reserve(block_bytes));
    fbgemm::DoNothing<int32_t, int32_t> nothing;
    // With one buffer as both accumulator and output, memCopy has nothing to copy.
    fbgemm::fbgemmPacked(activations, packed_, acc, acc, uint32_t(acc_stride),
                         fbgemm::memCopy<>(nothing), /*thread_id=*/0, /*num_threads=*/1);
  }

 private:
  mutable PackB packed_;  // fbgemmPacked only reads it, but does not say so
};

}  // namespace

bool fbgemm_is_usable() { return fbgemm::fbgemmSupportedCPU(); }

int fbgemm_lanes() {
  static const int lanes = fbgemm::fbgemmHasAvx512Support() ? 16 : 8;
  return lanes;
}

std::unique_ptr<Gemm> pack_fbgemm_gemm(const int8_t* weights, int64_t columns, int64_t depth) {
  return std::make_unique<FbgemmGemm>(weights, int32_t(columns), int32_t(depth));
}

}  // namespace fxq::engines
