#include "ops/bounds.h"

#include <ATen/TensorOperators.h>
#include <torch/library.h>

#include <cmath>

#include "engines/sharing.h"
#include "ops/float_rows.h"
#include "ops/recycler.h"
#include "ops/statistics.h"

namespace fxq::ops {
namespace {

constexpr int64_t kGrain = 1 << 12;

bool has_item_outside(const Tensor& x, float low, float high, float slack) {
  const Tensor items = x.detach().to(at::kFloat).reshape({x.dim() > 1 ? x.size(0) : 1, -1});
  const Tensor excess = items - items.clamp(low, high);
  const Tensor is_costly =
      excess.norm(2, 1, false, at::kDouble).mul(10).gt(items.norm(2, 1, false, at::kDouble));
  const Tensor is_common =
      excess.count_nonzero(at::IntArrayRef{1}).ge(std::max<int64_t>(8, items.size(1) / 50));
  const Tensor is_distant =
      items.amin(1).lt(2 * low - slack).logical_or(items.amax(1).gt(2 * high + slack));
  return is_costly.logical_and(is_common.logical_or(is_distant)).any().item<bool>();
}

// It returns the qparams, so that whatever rounds `x` depends on the check.
Tensor bounded_qparams(const Tensor& x, const Tensor& qparams, const Tensor& bounds) {
  constexpr Check check("bounded_qparams");
  check_bounds(check, bounds, range_of(x, check.floats("x", x)), [&] { return x; });
  check.tensor("grid", qparams, at::kFloat);
  return qparams.clone();
}

// Smooths the rows of `x`, checks them and rounds them, in one pass.
Tensor smooth_and_quantize(const Tensor& input, const OptionalTensor& smoothing,
                           const Tensor& qparams, const OptionalTensor& bounds) {
  constexpr Check check("smooth_and_quantize");
  const kernels::FloatType type = check.floats("x", input);
  check.that(input.dim() > 0 && input.numel() > 0, "x must have an axis, and values");
  const QParams to = check.qparams("grid", qparams);
  const int64_t width = input.size(-1);
  const float* factors = check.optional_floats("smoothing", smoothing, width);
  const Tensor x = input.contiguous(), y = empty_recycled(x.sizes(), at::kByte);
  const int64_t threads = engines::threads_for(double(x.numel()), kGrain);
  const auto pieces = engines::pieces_of(x.numel() / width, divide_up(kGrain, width), threads);
  c10::SmallVector<kernels::Range, 8> ranges(pieces.count);
  const auto* from = static_cast<const char*>(x.const_data_ptr());
  uint8_t* qdata = y.mutable_data_ptr<uint8_t>();
  engines::share(pieces.count, threads, [&](int64_t piece) {
    const auto& of = kernels::active().of;
    const kernels::FloatKernels& kernel = of[factors ? kernels::kFloat32 : type];
    const int64_t first = pieces.first(piece) * width, count = pieces.size(piece) * width;
    const void* values = from + first * x.element_size();
    if (factors) {
      float* scaled = spare_floats(count);
      for (int64_t i = 0; i < count; i += width)
        of[type].scale(from + (first + i) * x.element_size(), width, factors, scaled + i);
      values = scaled;
    }
    if (bounds) kernel.min_max(values, count, ranges[piece]);
    kernel.quantize(values, count, to.inverse_scale(), to.target, qdata + first);
  });
  kernels::Range all;
  for (const kernels::Range& range : ranges) all = joined(all, range);
  if (bounds) check_bounds(check, *bounds, all, [&] { return smoothing ? x * *smoothing : x; });
  return y;
}

}  // namespace

void check_bounds(const Check& check, const Tensor& bounds, kernels::Range range,
                  c10::function_ref<Tensor()> values) {
  check.array("bounds", bounds, at::kFloat, 3);
  const float* ends = bounds.const_data_ptr<float>();
  const auto eighth = [](float end) { return std::isfinite(end) ? std::abs(end) / 8 : 0; };
  const float low = ends[0], high = ends[1], slack = eighth(low) + eighth(high);
  const float peak = std::max(range.max, -range.min);
  const bool is_suspect = range.min < low - slack || range.max > high + slack;
  const bool is_far_out = range.skipped > 0 || (0 < peak && peak < ends[2]) ||
                          (is_suspect && has_item_outside(values(), low, high, slack));
  TORCH_CHECK_INDEX(!is_far_out, "fxq: a value lies far outside calibration");
}

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def("bounded_qparams(Tensor x, Tensor grid, Tensor bounds) -> Tensor");
}

TORCH_LIBRARY_FRAGMENT(fxq_private, library) {
  library.def(
      "smooth_and_quantize(Tensor x, Tensor? smoothing, Tensor grid, Tensor? bounds) -> Tensor",
      smooth_and_quantize);
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) { library.impl("bounded_qparams", bounded_qparams); }

// Qparams carry no gradient.
TORCH_LIBRARY_IMPL(fxq, Autograd, library) {
  library.impl("bounded_qparams", torch::CppFunction::makeFallthrough());
}

}  // namespace fxq::ops
