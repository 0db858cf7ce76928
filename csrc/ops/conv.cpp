// int8 conv, plain and transposed. Both take weights as [outputs, inputs / groups, kernel...].
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "ops/conv_parts.h"
#include "ops/layer_output.h"
#include "ops/layout.h"
#include "ops/weight_cache.h"

namespace fxq::ops {
namespace {

struct Operands {
  int64_t rank;
  bool batched;
  Tensor image;     // batched, and channels-last
  QParams qparams;  // if it is per-channel, with an entry for each output
  Tensor repeated_qparams = {};
  std::vector<uint8_t> zero_points = {};  // of each input, if they differ

  engines::Call call(const kernels::Windows& windows) const {
    return {windows,
            image.const_data_ptr<uint8_t>(),
            uint8_t(qparams.zero_point()),
            {},
            zero_points.empty() ? nullptr : zero_points.data()};
  }
};

void take_channel_qparams(const Check& check, Operands& in, const Tensor& x_qparams,
                          const Tensor& weight) {
  check.that(weight.size(1) == 1, "only a depthwise conv takes a per-channel x_grid");
  const int64_t channels = in.image.size(1), outputs = weight.size(0);
  const float* zero_points = in.qparams.channels.zero_point;
  if (!in.qparams.shares_zero_point) in.zero_points.assign(zero_points, zero_points + channels);
  if (outputs == channels) return;
  in.repeated_qparams = x_qparams.repeat_interleave(outputs / channels, 1).contiguous();
  in.qparams = check.qparams("x_grid", in.repeated_qparams, outputs, in.rank);
}

// `padding` holds the amounts before and after each axis in turn.
struct Geometry {
  at::IntArrayRef stride, padding, dilation;
  int64_t groups;
};

Operands checked(const Check& check, const Tensor& x, const Tensor& x_qparams, const Tensor& weight,
                 const Geometry& geometry, int64_t least_padding) {
  check.tensor("x", x, at::kByte);
  check.tensor("weight", weight, at::kChar);
  const int64_t rank = weight.dim() - 2, groups = geometry.groups;
  check.that(1 <= rank && rank <= 3, "weight must have 3 to 5 dimensions, not ", weight.dim());
  check.sizes("weight's shape", weight.sizes(), rank + 2, 1);
  check.that(groups >= 1 && weight.size(0) % groups == 0, "groups is ", groups,
             ", which does not divide ", weight.size(0), " output channels");
  const bool batched = x.dim() == rank + 2;
  check.that((batched || x.dim() == rank + 1) && x.size(batched) == weight.size(1) * groups,
             "x must have ", weight.size(1) * groups, " channels and ", rank,
             " spatial dimensions, but has shape ", x.sizes());
  check.sizes("the image's size", x.sizes().slice(x.dim() - rank), rank, 0);
  check.sizes("stride", geometry.stride, rank, 1);
  check.sizes("padding", geometry.padding, 2 * rank, least_padding);
  check.sizes("dilation", geometry.dilation, rank, 1);
  Operands in{rank, batched, in_layout(batched ? x : x.unsqueeze(0), /*channels_last=*/true),
              check.qparams("x_grid", x_qparams, x.size(batched), rank)};
  if (in.qparams.channels.scale) take_channel_qparams(check, in, x_qparams, weight);
  return in;
}

// A conv with all but its geometry settled.
struct Layer {
  const Check& check;
  const Operands& in;
  const Tensor& weight;
  OutputArguments output;
  std::string_view engine;

  Tensor image_for(const kernels::Windows& windows) const {
    at::DimVector sizes{windows.batch, weight.size(0)};
    for (int64_t d = 3 - in.rank; d < 3; ++d) sizes.push_back(windows.axes[d].output);
    const Tensor image =
        empty_image(sizes, output.qparams ? at::kByte : at::kFloat, /*channels_last=*/true);
    return in.batched ? image : image.squeeze(0);
  }

  Tensor compute(const kernels::Windows& windows, at::IntArrayRef taps = {}) const {
    const auto packed = packed_for(check, weight, windows, engine, taps);
    return LayerOutput(check, output, in.qparams, packed->sums)
        .compute(*packed->conv, in.call(windows), image_for(windows), in.batched);
  }

  // There must be no residual.
  Tensor compute_in_parts(const kernels::Windows& whole, const Parts& parts) const {
    const Tensor y = image_for(whole);
    int64_t count = 1;
    for (const auto& choices : parts) count *= std::ssize(choices);
    for (int64_t number = 0; number < count; ++number) {
      kernels::Windows windows = whole;
      std::vector<int64_t> taps;
      Tensor place = y;
      for (int64_t d = 0, rest = number; d < in.rank; rest /= std::ssize(parts[d++])) {
        const Part& part = parts[d][rest % std::ssize(parts[d])];
        const int64_t last = part.first_output + (part.axis.output - 1) * part.output_step;
        place = place.slice(d - in.rank, part.first_output, last + 1, part.output_step);
        windows.axes[3 - in.rank + d] = part.axis;
        taps.insert(taps.end(), part.taps.begin(), part.taps.end());
      }
      place.copy_(compute(windows, taps));
    }
    return y;
  }
};

Tensor conv(const Tensor& x, const Tensor& x_qparams, const Tensor& weight,
            const Tensor& weight_scale, const OptionalTensor& bias, const OptionalTensor& residual,
            const OptionalTensor& residual_qparams, const OptionalTensor& qparams,
            std::string_view activation, std::string_view engine, at::IntArrayRef stride,
            at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups, bool channels_last) {
  constexpr Check check("conv");
  const Operands in = checked(check, x, x_qparams, weight, {stride, padding, dilation, groups}, 0);
  kernels::Windows windows{in.image.size(0), in.image.size(1), {}};
  for (int64_t d = 0; d < in.rank; ++d) {
    const int64_t size = in.image.size(2 + d), kernel = weight.size(2 + d);
    const int64_t slack =
        size + padding[2 * d] + padding[2 * d + 1] - (kernel - 1) * dilation[d] - 1;
    check.that(slack >= 0, "a kernel of ", weight.sizes().slice(2), " does not fit an image of ",
               in.image.sizes().slice(2), " with padding ", padding);
    const int64_t outputs = slack / stride[d] + 1;
    windows.axes[3 - in.rank + d] = {size, outputs, kernel, stride[d], dilation[d], padding[2 * d]};
  }
  const Layer layer{check,
                    in,
                    weight,
                    {weight_scale, bias, residual, residual_qparams, qparams, activation, in.rank},
                    engine};
  const Parts parts = residual ? Parts{} : without_padding(windows, in.rank);
  const Tensor y = parts.empty() ? layer.compute(windows) : layer.compute_in_parts(windows, parts);
  return channels_last ? y : in_layout(y, /*channels_last=*/false);
}

// Here `padding` is cut from the result, so output_padding is a smaller amount after.
Tensor conv_transpose(const Tensor& x, const Tensor& x_qparams, const Tensor& weight,
                      const Tensor& weight_scale, const OptionalTensor& bias,
                      const OptionalTensor& residual, const OptionalTensor& residual_qparams,
                      const OptionalTensor& qparams, std::string_view activation,
                      std::string_view engine, at::IntArrayRef stride, at::IntArrayRef padding,
                      at::IntArrayRef dilation, int64_t groups, bool channels_last) {
  constexpr Check check("conv_transpose");
  check.that(!residual, "it takes no residual");
  const Operands in =
      checked(check, x, x_qparams, weight, {stride, padding, dilation, groups}, -kMaxExtent);
  kernels::Windows whole{in.image.size(0), in.image.size(1), {}};
  int64_t phases = 1;
  for (int64_t d = 0; d < in.rank; ++d) {
    const int64_t size = in.image.size(2 + d), kernel = weight.size(2 + d);
    const int64_t outputs = (size - 1) * stride[d] + (kernel - 1) * dilation[d] + 1 -
                            padding[2 * d] - padding[2 * d + 1];
    check.that(1 <= outputs && outputs <= kMaxExtent, "the output's size would be ", outputs);
    whole.axes[3 - in.rank + d] = {size, outputs, kernel, stride[d], dilation[d], padding[2 * d]};
    phases *= std::min(stride[d], outputs);
    check.that(phases <= 1 << 16, "stride ", stride, " is too large");
  }

  const Layer layer{check,
                    in,
                    weight,
                    {weight_scale, bias, residual, residual_qparams, qparams, activation, in.rank},
                    engine};
  const Tensor y = layer.compute_in_parts(whole, phases_of(whole, in.rank));
  return channels_last ? y : in_layout(y, /*channels_last=*/false);
}

}  // namespace

#define FXQ_CONV_SIGNATURE \
  "(" FXQ_LAYER_ARGUMENTS  \
  ", int[] stride, int[] padding, int[] dilation, int groups, bool channels_last) -> Tensor"

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def("conv" FXQ_CONV_SIGNATURE);
  library.def("conv_transpose" FXQ_CONV_SIGNATURE);
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) {
  library.impl("conv", conv);
  library.impl("conv_transpose", conv_transpose);
}

// A float residual may need gradients. Backward then raises, where the default drops them.
TORCH_LIBRARY_IMPL(fxq, Autograd, library) {
  library.impl("conv", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace fxq::ops
