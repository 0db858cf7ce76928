// What fxq asks of FBGEMM and QNNPACK: to multiply two matrices.
#pragma once

#include <cstdint>
#include <memory>

namespace fxq::engines {

// A packed block of weights.
class Gemm {
 public:
  virtual ~Gemm() = default;

  // acc[row][column] = sum(a[row][k] * w[column][k]). May write up to the next whole panel.
  virtual void multiply(const uint8_t* a, int64_t a_stride, int64_t rows, int32_t* acc,
                        int64_t acc_stride) const = 0;
};

// `weights` is [columns][depth], with a depth that kDepthStep divides.
using PackGemm = std::unique_ptr<Gemm> (*)(const int8_t* weights, int64_t columns, int64_t depth);

// This one needs weights that obey the pair limit.
std::unique_ptr<Gemm> pack_fbgemm_gemm(const int8_t* weights, int64_t columns, int64_t depth);

std::unique_ptr<Gemm> pack_qnnpack_gemm(const int8_t* weights, int64_t columns, int64_t depth);

bool fbgemm_is_usable();
// The int32 sums in one of its vectors, on this CPU.
int fbgemm_lanes();
bool qnnpack_is_usable();

// `size` is even.
bool obeys_pair_limit(const int8_t* weights, int64_t size);

// As `pack`, but for any weights: those past the pair limit take two multiplies.
std::unique_ptr<Gemm> pack_exactly(PackGemm pack, const int8_t* weights, int64_t columns,
                                   int64_t depth);

}  // namespace fxq::engines
