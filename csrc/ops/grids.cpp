#include "ops/grids.h"

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cmath>

#include "ops/statistics.h"

namespace fxq::ops {

kernels::RowGrid grid_around(kernels::Range range, int32_t steps) {
  const float low = std::min(range.min, 0.0f), high = std::max(range.max, 0.0f);
  const auto count = float(steps);
  const float scale = std::max(high / count - low / count, std::numeric_limits<float>::min());
  return {scale, int32_t(std::min(std::nearbyint(-low / scale), count))};
}

namespace {

// `definitions.fitted_grid` gives the reasons.
Tensor fitted_grid(const Tensor& x, const Tensor& grid, const Tensor& seen) {
  constexpr Check check("fitted_grid");
  const kernels::Range range = range_of(x, check.floats("x", x));
  Grid chosen = check.grid("grid", grid);
  check.array("seen", seen, at::kFloat, 2);
  const float* ends = seen.const_data_ptr<float>();
  const float low = std::min(range.min, 0.0f), high = std::max(range.max, 0.0f), span = high - low;
  const int32_t first = chosen.target.min, steps = chosen.target.max - first;
  const bool is_outside = std::max(ends[0] - low, high - ends[1]) * 8 > span;
  const bool is_lost = span > 0 && span * 16 < chosen.scale * float(steps);
  if ((is_outside || is_lost) && steps > 0) {
    const kernels::RowGrid own = grid_around(range, steps);
    chosen = {own.scale, {first + own.zero_point, first, first + steps}};
  }
  const Tensor result = at::empty({4}, at::TensorOptions(at::kFloat));
  const auto [zero_point, least, most] = chosen.target;
  std::ranges::copy(std::array{chosen.scale, float(zero_point), float(least), float(most)},
                    result.mutable_data_ptr<float>());
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def("fitted_grid(Tensor x, Tensor grid, Tensor seen) -> Tensor");
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) { library.impl("fitted_grid", fitted_grid); }

// A grid carries no gradient.
TORCH_LIBRARY_IMPL(fxq, Autograd, library) {
  library.impl("fitted_grid", torch::CppFunction::makeFallthrough());
}

}  // namespace fxq::ops
