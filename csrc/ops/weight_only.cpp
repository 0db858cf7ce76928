// Linear layers with 8-bit or 4-bit weights, on activations that keep 16 bits.
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <cmath>
#include <numeric>

#include "engines/stored.h"
#include "engines/support.h"
#include "kernels/dispatch.h"
#include "ops/linear.h"
#include "ops/recycler.h"

namespace fxq::ops {
namespace {

using kernels::kInt4PerWord;
using kernels::kPanelColumns;

// The rows of a float tensor as int16, padded with zeros to a whole number of groups.
class WideRows {
 public:
  WideRows(const Check& check, const Tensor& input, int64_t inputs, int64_t group_size) {
    const kernels::FloatKernels& kernel = kernels::active().of[check.floats("x", input)];
    check.features(input, inputs);
    const Tensor x = input.contiguous();
    const int64_t rows = x.numel() / inputs, row_bytes = inputs * int64_t(x.element_size());
    const int64_t groups = group_size ? divide_up(inputs, group_size) : 0;
    sizes_ = x.sizes();
    depth_ = groups ? groups * group_size : inputs;
    qdata_ = empty_recycled({rows, depth_}, at::kShort);
    scales_.resize(rows);
    group_sums_.resize(rows * groups);
    const auto* from = static_cast<const char*>(x.const_data_ptr());
    int16_t* qdata = qdata_.mutable_data_ptr<int16_t>();
    at::parallel_for(0, rows, divide_up(1 << 15, inputs), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        kernels::Range range;
        kernel.min_max(from + row * row_bytes, inputs, range);
        scales_[row] = scale_for(range);
        int16_t* to = qdata + row * depth_;
        kernel.quantize_wide(from + row * row_bytes, inputs, 1.0f / scales_[row], to);
        std::fill(to + inputs, to + depth_, 0);
        for (int64_t group = 0; group < groups; ++group, to += group_size) {
          group_sums_[row * groups + group] = std::accumulate(to, to + group_size, int32_t{0});
        }
      }
    });
  }

  const int32_t* group_sums() const { return group_sums_.data(); }

  // Has run(product) fill the result.
  template <typename Run>
  Tensor times(int64_t outputs, const float* bias, Activation activation, const Run& run) {
    sizes_.back() = outputs;
    const Tensor y = empty_recycled(sizes_, at::kFloat);
    run(kernels::WideProduct{qdata_.const_data_ptr<int16_t>(), scales_.data(), std::ssize(scales_),
                             depth_, outputs, bias, activation.min, activation.max,
                             y.mutable_data_ptr<float>(), outputs});
    return y;
  }

 private:
  // A row with NaN or infinity gets a scale of NaN, so that its results are NaN too.
  static float scale_for(kernels::Range range) {
    if (range.skipped > 0) return std::nanf("");
    const float reach = std::max(-range.min, range.max);
    return std::max(reach / kernels::kWideLimit, std::numeric_limits<float>::min());
  }

  at::DimVector sizes_;
  int64_t depth_;
  Tensor qdata_;
  std::vector<float> scales_;
  std::vector<int32_t> group_sums_;
};

}  // namespace

Tensor weight_only_8(const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
                     const OptionalTensor& bias, std::string_view activation) {
  constexpr Check check("weight_only_8");
  check.tensor("weight", weight, at::kChar);
  check.sizes("weight's shape", weight.sizes(), 2, 1);
  const int64_t outputs = weight.size(0);
  check.array("weight", weight, at::kChar, weight.numel());
  check.array("weight_scale", weight_scale, at::kFloat, outputs);
  return WideRows(check, x, weight.size(1), /*group_size=*/0)
      .times(outputs, check.optional_floats("bias", bias, outputs), check.activation(activation),
             [&](const kernels::WideProduct& product) {
               engines::weight_only_8(product, weight.const_data_ptr<int8_t>(),
                                      weight_scale.const_data_ptr<float>());
             });
}

Tensor weight_only_4(const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
                     const OptionalTensor& weight_zero_point, at::IntArrayRef shape,
                     int64_t group_size, const OptionalTensor& bias, std::string_view activation) {
  constexpr Check check("weight_only_4");
  check.sizes("shape", shape, 2, 1);
  check.that(
      group_size > 0 && group_size <= kernels::kLargestGroup && group_size % kInt4PerWord == 0,
      "group_size must be a multiple of 8, up to ", kernels::kLargestGroup, ", not ", group_size);
  const int64_t outputs = shape[0], inputs = shape[1];
  const int64_t groups = round_up(outputs, kPanelColumns) * divide_up(inputs, group_size);
  check.array("weight", weight, at::kByte, groups * group_size / 2);
  check.array("weight_scale", weight_scale, at::kBFloat16, groups);
  if (weight_zero_point) check.array("weight_zero_point", *weight_zero_point, at::kByte, groups);
  WideRows rows(check, x, inputs, group_size);
  const kernels::Int4Weights weights{
      weight.const_data_ptr<uint8_t>(), static_cast<const uint16_t*>(weight_scale.const_data_ptr()),
      weight_zero_point ? weight_zero_point->const_data_ptr<uint8_t>() : nullptr, group_size,
      rows.group_sums()};
  return rows.times(
      outputs, check.optional_floats("bias", bias, outputs), check.activation(activation),
      [&](const kernels::WideProduct& product) { engines::weight_only_4(product, weights); });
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
