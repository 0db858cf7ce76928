// Linear layers with 8-bit or 4-bit weights, on activations that keep 16 bits.
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <cmath>
#include <numeric>

#include "engines/stored.h"
#include "engines/support.h"
#include "kernels/dispatch.h"
#include "ops/float_rows.h"
#include "ops/linear.h"
#include "ops/recycler.h"

namespace fxq::ops {
namespace {

using kernels::kInt4PerWord;
using kernels::kPanelColumns;

struct Layer {
  int64_t outputs, inputs, group_size;  // the last is zero at 8 bits
  engines::WideJob job;                 // less the activations and the result
  const float* smoothing = nullptr;
};

Layer layer_of(const Check& check, int64_t outputs, int64_t inputs, int64_t group_size,
               const OptionalTensor& bias, std::string_view activation) {
  Layer layer{outputs, inputs, group_size, {}};
  const Activation clamp = check.activation(activation);
  kernels::WideProduct& p = layer.job.product;
  p.depth = group_size ? round_up(inputs, group_size) : inputs, p.columns = p.y_stride = outputs;
  p.bias = check.optional_floats("bias", bias, outputs), p.min = clamp.min, p.max = clamp.max;
  return layer;
}

Layer int8_layer(const Check& check, const Tensor& weight, const Tensor& weight_scale,
                 const OptionalTensor& bias, std::string_view activation) {
  check.tensor("weight", weight, at::kChar);
  check.sizes("weight's shape", weight.sizes(), 2, 1);
  check.array("weight", weight, at::kChar, weight.numel());
  check.array("weight_scale", weight_scale, at::kFloat, weight.size(0));
  Layer layer = layer_of(check, weight.size(0), weight.size(1), 0, bias, activation);
  layer.job.weights = weight.const_data_ptr<int8_t>(),
  layer.job.scales = weight_scale.const_data_ptr<float>();
  return layer;
}

Layer int4_layer(const Check& check, const Tensor& weight, const Tensor& weight_scale,
                 const OptionalTensor& weight_zero_point, at::IntArrayRef shape, int64_t group_size,
                 const OptionalTensor& bias, std::string_view activation) {
  check.sizes("shape", shape, 2, 1);
  check.that(
      group_size > 0 && group_size <= kernels::kLargestGroup && group_size % kInt4PerWord == 0,
      "group_size must be a multiple of 8, up to ", kernels::kLargestGroup, ", not ", group_size);
  const int64_t groups = round_up(shape[0], kPanelColumns) * divide_up(shape[1], group_size);
  check.array("weight", weight, at::kByte, groups * group_size / 2);
  check.array("weight_scale", weight_scale, at::kBFloat16, groups);
  if (weight_zero_point) check.array("weight_zero_point", *weight_zero_point, at::kByte, groups);
  Layer layer = layer_of(check, shape[0], shape[1], group_size, bias, activation);
  layer.job.int4 = {weight.const_data_ptr<uint8_t>(),
                    static_cast<const uint16_t*>(weight_scale.const_data_ptr()),
                    weight_zero_point ? weight_zero_point->const_data_ptr<uint8_t>() : nullptr,
                    group_size, nullptr};
  return layer;
}

// A row with NaN or infinity gets a scale of NaN, so that its results are NaN too.
float scale_for(kernels::Range range) {
  if (range.skipped > 0) return std::nanf("");
  const float reach = std::max(-range.min, range.max);
  return std::max(reach / kernels::kWideLimit, std::numeric_limits<float>::min());
}

// Gives a layer the rows of `x` as int16, padded with zeros to whole groups. It returns their
// memory.
c10::DataPtr round_rows(const Tensor& x, kernels::FloatType type, Layer& layer) {
  kernels::WideProduct& p = layer.job.product;
  const int64_t inputs = layer.inputs, size = layer.group_size, groups = size ? p.depth / size : 0;
  const int64_t row_bytes = inputs * int64_t(x.element_size()),
                wide_bytes = round_up(2 * p.rows * p.depth, 4);
  c10::DataPtr memory = recycled_memory(wide_bytes + 4 * p.rows * (1 + groups));
  auto* qdata = static_cast<int16_t*>(memory.get());
  auto* scales = reinterpret_cast<float*>(qdata + wide_bytes / 2);
  auto* sums = reinterpret_cast<int32_t*>(scales + p.rows);
  p.x = qdata, p.row_scales = scales, layer.job.int4.group_sums = sums;
  const auto& of = kernels::active().of;
  const kernels::FloatKernels& kernel = of[layer.smoothing ? kernels::kFloat32 : type];
  const auto* from = static_cast<const char*>(x.const_data_ptr());
  at::parallel_for(0, p.rows, divide_up(1 << 14, inputs), [&](int64_t begin, int64_t end) {
    float* scaled = layer.smoothing ? spare_floats(inputs) : nullptr;
    for (int64_t row = begin; row < end; ++row) {
      const void* values = from + row * row_bytes;
      if (scaled) of[type].scale(values, inputs, layer.smoothing, scaled), values = scaled;
      kernels::Range range;
      kernel.min_max(values, inputs, range);
      scales[row] = scale_for(range);
      int16_t* to = qdata + row * p.depth;
      kernel.quantize_wide(values, inputs, 1.0f / scales[row], to);
      std::fill(to + inputs, to + p.depth, 0);
      for (int64_t group = 0; group < groups; ++group, to += size)
        sums[row * groups + group] = std::accumulate(to, to + size, int32_t{0});
    }
  });
  return memory;
}

std::vector<Tensor> multiply(const Check& check, const Tensor& input, std::span<Layer> layers) {
  const kernels::FloatType type = check.floats("x", input);
  for (const Layer& layer : layers) check.features(input, layer.inputs);
  const Tensor x = input.contiguous();
  at::DimVector sizes(x.sizes());
  std::vector<Tensor> results;
  c10::SmallVector<c10::DataPtr, 4> rounded;
  c10::SmallVector<engines::WideJob, 4> jobs;
  for (Layer& layer : layers) {
    kernels::WideProduct& p = layer.job.product;
    p.rows = x.numel() / layer.inputs, sizes.back() = layer.outputs;
    p.y = results.emplace_back(empty_recycled(sizes, at::kFloat)).mutable_data_ptr<float>();
    const auto is_alike = [&](const Layer& other) {
      return other.smoothing == layer.smoothing && other.group_size == layer.group_size;
    };
    if (const Layer& first = *std::ranges::find_if(layers, is_alike); &first == &layer) {
      rounded.push_back(round_rows(x, type, layer));
    } else {
      p.x = first.job.product.x, p.row_scales = first.job.product.row_scales;
      layer.job.int4.group_sums = first.job.int4.group_sums;
    }
    jobs.push_back(layer.job);
  }
  engines::weight_only({jobs.data(), jobs.size()});
  return results;
}

// Layers that read one input. Each has its weight, scale, zero point, bias and smoothing in
// `tensors`, and its outputs, inputs and group size in `sizes`. At 8 bits those three are zero.
std::vector<Tensor> weight_only_many(const Tensor& x, const c10::List<OptionalTensor>& tensors,
                                     at::IntArrayRef sizes) {
  constexpr Check check("weight_only_many");
  const size_t count = sizes.size() / 3;
  check.that(count > 0 && tensors.size() == 5 * count,
             "each layer takes five tensors and three sizes");
  c10::SmallVector<Layer, 4> layers;
  for (size_t i = 0; i < count; ++i) {
    const auto tensor = [&](size_t part) { return tensors.get(5 * i + part); };
    const Tensor weight = tensor(0).value_or(Tensor()), scale = tensor(1).value_or(Tensor());
    const int64_t group_size = sizes[3 * i + 2];
    layers.push_back(group_size ? int4_layer(check, weight, scale, tensor(2), sizes.slice(3 * i, 2),
                                             group_size, tensor(3), "none")
                                : int8_layer(check, weight, scale, tensor(3), "none"));
    layers[i].smoothing = check.optional_floats("smoothing", tensor(4), layers[i].inputs);
  }
  return multiply(check, x, {layers.data(), count});
}

// The float32 weights of some outputs. At 8 bits `group_size` is zero.
Tensor weight_rows(const Tensor& ids, const Tensor& weight, const Tensor& weight_scale,
                   const OptionalTensor& weight_zero_point, at::IntArrayRef shape,
                   int64_t group_size) {
  constexpr Check check("weight_rows");
  const Layer layer = group_size ? int4_layer(check, weight, weight_scale, weight_zero_point, shape,
                                              group_size, {}, "none")
                                 : int8_layer(check, weight, weight_scale, {}, "none");
  check.tensor("ids", ids, at::kLong);
  const Tensor flat = ids.contiguous();
  const std::span outputs(flat.const_data_ptr<int64_t>(), flat.numel());
  for (const int64_t id : outputs)
    check.that(0 <= id && id < layer.outputs, "there is no row ", id);
  at::DimVector sizes(ids.sizes());
  sizes.push_back(layer.inputs);
  const Tensor y = empty_recycled(sizes, at::kFloat);
  float* rows = y.mutable_data_ptr<float>();
  at::parallel_for(
      0, flat.numel(), divide_up(1 << 14, layer.inputs), [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i)
          engines::dequantize_row(layer.job, outputs[i], layer.inputs, rows + i * layer.inputs);
      });
  return y;
}

}  // namespace

Tensor weight_only_8(const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
                     const OptionalTensor& bias, std::string_view activation) {
  constexpr Check check("weight_only_8");
  Layer layer = int8_layer(check, weight, weight_scale, bias, activation);
  return multiply(check, x, {&layer, 1})[0];
}

Tensor weight_only_4(const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
                     const OptionalTensor& weight_zero_point, at::IntArrayRef shape,
                     int64_t group_size, const OptionalTensor& bias, std::string_view activation) {
  constexpr Check check("weight_only_4");
  Layer layer = int4_layer(check, weight, weight_scale, weight_zero_point, shape, group_size, bias,
                           activation);
  return multiply(check, x, {&layer, 1})[0];
}

TORCH_LIBRARY_FRAGMENT(fxq_private, library) {
  library.def("weight_only_many(Tensor x, Tensor?[] tensors, int[] sizes) -> Tensor[]",
              weight_only_many);
  library.def(
      "weight_rows(Tensor ids, Tensor weight, Tensor weight_scale, Tensor? weight_zero_point, "
      "int[] shape, int group_size) -> Tensor",
      weight_rows);
}

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def(
      "weight_only_8(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, str activation) "
      "-> Tensor");
  library.def(
      "weight_only_4(Tensor x, Tensor weight, Tensor weight_scale, Tensor? weight_zero_point, "
      "int[] shape, int group_size, Tensor? bias, str activation) -> Tensor");
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) {
  library.impl("weight_only_8", weight_only_8);
  library.impl("weight_only_4", weight_only_4);
}

TORCH_LIBRARY_IMPL(fxq, Autograd, library) {
  library.impl("weight_only_8", torch::autograd::autogradNotImplementedFallback());
  library.impl("weight_only_4", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace fxq::ops
