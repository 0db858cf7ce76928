// int8 linear, with a calibrated grid or with one for each row.
#include "ops/linear.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <cmath>

#include "engines/support.h"
#include "kernels/dispatch.h"
#include "ops/grids.h"
#include "ops/layer_output.h"
#include "ops/weight_cache.h"

namespace fxq::ops {
namespace {

// The shape of the result.
at::DimVector checked_sizes(const Check& check, const Tensor& x, const Tensor& weight) {
  check.tensor("weight", weight, at::kChar);
  check.sizes("weight's shape", weight.sizes(), 2, 1);
  check.features(x, weight.size(1));
  at::DimVector sizes(x.sizes());
  sizes.back() = weight.size(0);
  return sizes;
}

kernels::Windows rows_of(const Tensor& x) {
  kernels::Windows windows{1, x.size(-1), {}};
  windows.axes[2].input = windows.axes[2].output = x.numel() / x.size(-1);
  return windows;
}

Tensor multiply(const Tensor& codes, int32_t zero_point, const Packed& packed,
                const LayerOutput& output, at::IntArrayRef sizes) {
  const Tensor y = at::empty(sizes, at::TensorOptions(output.dtype()));
  const engines::Call call{
      rows_of(codes), codes.const_data_ptr<uint8_t>(), uint8_t(zero_point), {}};
  return output.compute(*packed.conv, call, y, y.dim() - 1);
}

Tensor linear(const Tensor& x, const Tensor& x_grid, const Tensor& weight,
              const Tensor& weight_scale, const OptionalTensor& bias,
              const OptionalTensor& residual, const OptionalTensor& residual_grid,
              const OptionalTensor& grid, std::string_view activation, std::string_view engine) {
  constexpr Check check("linear");
  check.tensor("x", x, at::kByte);
  const at::DimVector sizes = checked_sizes(check, x, weight);
  const Grid from = check.grid("x_grid", x_grid);
  const auto packed = packed_for(check, weight, rows_of(x), engine);
  const LayerOutput output(check, {weight_scale, bias, residual, residual_grid, grid, activation},
                           from, packed->sums);
  return multiply(x.contiguous(), from.zero_point(), *packed, output, sizes);
}

// A row with NaN or infinity gets a scale of NaN, so that its results are NaN too.
kernels::RowGrid grid_for(kernels::Range range, int32_t quant_max) {
  return range.skipped > 0 ? kernels::RowGrid{std::nanf(""), 0} : grid_around(range, quant_max);
}

}  // namespace

Tensor dynamic_linear(const Tensor& input, const Tensor& weight, const Tensor& weight_scale,
                      const OptionalTensor& bias, std::string_view activation,
                      std::string_view engine, int64_t quant_max) {
  constexpr Check check("dynamic_linear");
  const kernels::FloatKernels& kernel = kernels::active().of[check.floats("x", input)];
  const at::DimVector sizes = checked_sizes(check, input, weight);
  check.that(1 <= quant_max && quant_max <= 255, "quant_max must be from 1 to 255");

  const Tensor x = input.contiguous(), codes = at::empty(x.sizes(), at::TensorOptions(at::kByte));
  const int64_t width = x.size(-1), row_bytes = width * int64_t(x.element_size());
  const auto* from = static_cast<const char*>(x.const_data_ptr());
  uint8_t* to = codes.mutable_data_ptr<uint8_t>();
  std::vector<kernels::RowGrid> rows(x.numel() / width);
  at::parallel_for(0, std::ssize(rows), divide_up(1 << 14, width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      kernels::Range range;
      kernel.min_max(from + row * row_bytes, width, range);
      const auto [scale, zero_point] = rows[row] = grid_for(range, int32_t(quant_max));
      kernel.quantize(from + row * row_bytes, width, 1.0f / scale,
                      {zero_point, 0, int32_t(quant_max)}, to + row * width);
    }
  });

  const auto packed = packed_for(check, weight, rows_of(x), engine);
  const OptionalTensor none;
  const LayerOutput output(check, {weight_scale, bias, none, none, none, activation},
                           std::move(rows), packed->sums);
  return multiply(codes, 0, *packed, output, sizes);
}

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def("linear(" FXQ_LAYER_ARGUMENTS ") -> Tensor");
  library.def(
      "dynamic_linear(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, str activation, "
      "str engine, int quant_max) -> Tensor");
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) {
  library.impl("linear", linear);
  library.impl("dynamic_linear", dynamic_linear);
}

// A float input may need gradients. Backward then raises, where the default drops them.
TORCH_LIBRARY_IMPL(fxq, Autograd, library) {
  library.impl("linear", torch::autograd::autogradNotImplementedFallback());
  library.impl("dynamic_linear", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace fxq::ops
