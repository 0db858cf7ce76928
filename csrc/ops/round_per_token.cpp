// Rounds the input of a dynamic layer for training. python/fxq/ops/neutral/rounding.py defines it.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "kernels/dispatch.h"
#include "ops/checks.h"
#include "ops/recycler.h"

namespace fxq::ops {
namespace {

constexpr Check check("round_per_token");

Tensor rounded(const Tensor& x, float steps) {
  const kernels::FloatKernels& kernel = kernels::active().of[check.floats("x", x)];
  const Tensor y = empty_recycled(x.sizes(), x.scalar_type());
  const int64_t size = x.size(-1), bytes = size * x.element_size();
  const char* from = static_cast<const char*>(x.const_data_ptr());
  char* to = static_cast<char*>(y.mutable_data_ptr());
  at::parallel_for(0, x.numel() / size, 1 + (1 << 15) / size, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      kernels::Range range{0, 0};
      kernel.min_max(from + row * bytes, size, range);
      const float scale =
          range.skipped ? NAN : std::max(range.max / steps - range.min / steps, FLT_MIN);
      const float zero_point = std::min(std::nearbyint(-range.min / scale), steps);
      const float inverse = 1 / scale, low = -zero_point, high = steps - zero_point;
      kernel.fake_quantize(
          {from + row * bytes, size, -INFINITY, INFINITY, {&scale, &inverse, &low, &high, false}},
          {to + row * bytes, false}, nullptr);
    }
  });
  return y;
}

Tensor round_per_token(const Tensor& x, const OptionalTensor& smoothing, const Tensor& rounding,
                       int64_t quant_max) {
  check.floats("x", x);
  check.that(x.dim() > 0, "x must have a dimension");
  check.that(1 <= quant_max && quant_max <= 255, "quant_max must be from 1 to 255");
  check.optional_floats("smoothing", smoothing, x.size(-1));
  if (!check.flag("rounding", rounding) || x.numel() == 0) {
    return x.clone(at::MemoryFormat::Contiguous);
  }
  if (!smoothing) return rounded(x.contiguous(), float(quant_max));
  const Tensor factors = smoothing->view(-1);
  const Tensor smoothed = x.to(at::kFloat).mul(factors).contiguous();
  return rounded(smoothed, float(quant_max)).div_(factors).to(x.scalar_type());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def(
      "round_per_token(Tensor x, Tensor? smoothing, Tensor rounding, int quant_max) -> Tensor",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) { library.impl("round_per_token", round_per_token); }

}  // namespace fxq::ops
