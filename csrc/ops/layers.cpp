// int8 conv and linear.
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "ops/layer_output.h"
#include "ops/layout.h"
#include "ops/weight_cache.h"

namespace fxq::ops {
namespace {

// `padding` holds the amounts before and after each axis in turn.
kernels::Windows conv_windows(const Check& check, const Tensor& x, const Tensor& weight,
                              at::IntArrayRef stride, at::IntArrayRef padding,
                              at::IntArrayRef dilation) {
  const int64_t rank = weight.dim() - 2;
  check.sizes("the image's size", x.sizes().slice(2), rank, 0);
  check.sizes("stride", stride, rank, 1);
  check.sizes("padding", padding, 2 * rank, 0);
  check.sizes("dilation", dilation, rank, 1);
  kernels::Windows windows{x.size(0), x.size(1), {}};
  for (int64_t d = 0; d < rank; ++d) {
    const int64_t size = x.size(2 + d), kernel = weight.size(2 + d);
    const int64_t slack =
        size + padding[2 * d] + padding[2 * d + 1] - (kernel - 1) * dilation[d] - 1;
    check.that(slack >= 0, "a kernel of ", weight.sizes().slice(2), " does not fit an image of ",
               x.sizes().slice(2), " with padding ", padding);
    windows.axes[3 - rank + d] = {size,      slack / stride[d] + 1, kernel,
                                  stride[d], dilation[d],           padding[2 * d]};
  }
  return windows;
}

Tensor conv(const Tensor& input, const Tensor& x_grid, const Tensor& weight,
            const Tensor& weight_scale, const OptionalTensor& bias, const OptionalTensor& residual,
            const OptionalTensor& residual_grid, const OptionalTensor& grid,
            std::string_view activation, std::string_view engine, at::IntArrayRef stride,
            at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups, bool channels_last) {
  constexpr Check check("conv");
  check.tensor("x", input, at::kByte);
  check.tensor("weight", weight, at::kChar);
  const int64_t rank = weight.dim() - 2;
  check.that(1 <= rank && rank <= 3, "weight must have 3 to 5 dimensions, not ", weight.dim());
  check.sizes("weight's shape", weight.sizes(), rank + 2, 1);
  check.that(groups >= 1 && weight.size(0) % groups == 0, "groups is ", groups,
             ", which does not divide ", weight.size(0), " output channels");
  const bool batched = input.dim() == rank + 2;
  check.that((batched || input.dim() == rank + 1) && input.size(batched) == weight.size(1) * groups,
             "x must have ", weight.size(1) * groups, " channels and ", rank,
             " spatial dimensions, but has shape ", input.sizes());
  const Grid from = check.grid("x_grid", x_grid);

  const Tensor x = in_layout(batched ? input : input.unsqueeze(0), /*channels_last=*/true);
  const kernels::Windows windows = conv_windows(check, x, weight, stride, padding, dilation);
  const auto packed = packed_for(check, weight, groups, engine);
  const LayerOutput output(check, {weight_scale, bias, residual, residual_grid, grid, activation},
                           from, packed->sums);
  at::DimVector sizes{x.size(0), weight.size(0)};
  for (int64_t d = 3 - rank; d < 3; ++d) sizes.push_back(windows.axes[d].output);
  const Tensor image = empty_image(sizes, output.dtype(), /*channels_last=*/true);
  const engines::Call call{windows, x.const_data_ptr<uint8_t>(), uint8_t(from.zero_point()), {}};
  const Tensor y = output.compute(*packed->conv, call, batched ? image : image.squeeze(0), batched);
  return channels_last ? y : in_layout(y, /*channels_last=*/false);
}

Tensor linear(const Tensor& input, const Tensor& x_grid, const Tensor& weight,
              const Tensor& weight_scale, const OptionalTensor& bias,
              const OptionalTensor& residual, const OptionalTensor& residual_grid,
              const OptionalTensor& grid, std::string_view activation, std::string_view engine) {
  constexpr Check check("linear");
  check.tensor("x", input, at::kByte);
  check.tensor("weight", weight, at::kChar);
  check.sizes("weight's shape", weight.sizes(), 2, 1);
  check.that(input.dim() >= 1 && input.size(-1) == weight.size(1), "x must end in ", weight.size(1),
             " features, but has shape ", input.sizes());
  const Grid from = check.grid("x_grid", x_grid);

  const Tensor x = input.contiguous();
  kernels::Windows windows{1, weight.size(1), {}};
  windows.axes[2].input = windows.axes[2].output = x.numel() / weight.size(1);
  const auto packed = packed_for(check, weight, /*groups=*/1, engine);
  const LayerOutput output(check, {weight_scale, bias, residual, residual_grid, grid, activation},
                           from, packed->sums);
  at::DimVector sizes(x.sizes());
  sizes.back() = weight.size(0);
  const Tensor y = at::empty(sizes, at::TensorOptions(output.dtype()));
  const engines::Call call{windows, x.const_data_ptr<uint8_t>(), uint8_t(from.zero_point()), {}};
  return output.compute(*packed->conv, call, y, y.dim() - 1);
}

}  // namespace

#define FXQ_LAYER_ARGUMENTS                                                                       \
  "Tensor x, Tensor x_grid, Tensor weight, Tensor weight_scale, Tensor? bias, Tensor? residual, " \
  "Tensor? residual_grid, Tensor? grid, str activation, str engine"

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def("linear(" FXQ_LAYER_ARGUMENTS ") -> Tensor");
  library.def("conv(" FXQ_LAYER_ARGUMENTS
              ", int[] stride, int[] padding, int[] dilation, int groups, bool channels_last) "
              "-> Tensor");
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) {
  library.impl("linear", linear);
  library.impl("conv", conv);
}

// A float residual may need gradients. Backward then raises, where the default drops them.
TORCH_LIBRARY_IMPL(fxq, Autograd, library) {
  library.impl("linear", torch::autograd::autogradNotImplementedFallback());
  library.impl("conv", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace fxq::ops
