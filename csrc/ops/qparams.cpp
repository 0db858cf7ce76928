#include "ops/qparams.h"

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cmath>

#include "ops/statistics.h"

namespace fxq::ops {

kernels::TokenQParams qparams_around(kernels::Range range, int32_t steps) {
  const float low = std::min(range.min, 0.0f), high = std::max(range.max, 0.0f);
  const auto count = float(steps);
  const float scale = std::max(high / count - low / count, std::numeric_limits<float>::min());
  return {scale, int32_t(std::min(std::nearbyint(-low / scale), count))};
}

namespace {

Tensor fitted_qparams(const Tensor& x) {
  constexpr Check check("fitted_qparams");
  const kernels::TokenQParams own = qparams_around(range_of(x, check.floats("x", x)), 255);
  const Tensor result = at::empty({4}, at::TensorOptions(at::kFloat));
  std::ranges::copy(std::array{own.scale, float(own.zero_point), 0.0f, 255.0f},
                    result.mutable_data_ptr<float>());
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxq, library) { library.def("fitted_qparams(Tensor x) -> Tensor"); }

TORCH_LIBRARY_IMPL(fxq, CPU, library) { library.impl("fitted_qparams", fitted_qparams); }

// Qparams carry no gradient.
TORCH_LIBRARY_IMPL(fxq, Autograd, library) {
  library.impl("fitted_qparams", torch::CppFunction::makeFallthrough());
}

}  // namespace fxq::ops
