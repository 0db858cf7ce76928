// int8 linear, with calibrated or per-token qparams.
#include "ops/linear.h"

#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <cmath>

#include "engines/support.h"
#include "kernels/dispatch.h"
#include "ops/float_rows.h"
#include "ops/layer_output.h"
#include "ops/qparams.h"
#include "ops/recycler.h"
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

Tensor multiply(const engines::Call& call, const Packed& packed, const LayerOutput& output,
                at::IntArrayRef sizes) {
  const Tensor y = empty_recycled(sizes, output.dtype());
  return output.compute(*packed.conv, call, y, y.dim() - 1);
}

Tensor linear(const Tensor& x, const Tensor& x_qparams, const Tensor& weight,
              const Tensor& weight_scale, const OptionalTensor& bias,
              const OptionalTensor& residual, const OptionalTensor& residual_qparams,
              const OptionalTensor& qparams, std::string_view activation, std::string_view engine) {
  constexpr Check check("linear");
  check.tensor("x", x, at::kByte);
  const at::DimVector sizes = checked_sizes(check, x, weight);
  const QParams from = check.qparams("x_grid", x_qparams);
  const auto packed = packed_for(check, weight, rows_of(x), engine);
  const LayerOutput output(check,
                           {weight_scale, bias, residual, residual_qparams, qparams, activation},
                           from, packed->sums);
  const Tensor qdata = x.contiguous();
  return multiply({rows_of(x), qdata.const_data_ptr<uint8_t>(), uint8_t(from.zero_point()), {}},
                  *packed, output, sizes);
}

// A row with NaN or infinity gets a scale of NaN, so that its results are NaN too.
kernels::TokenQParams qparams_for(kernels::Range range, int32_t quant_max) {
  return range.skipped > 0 ? kernels::TokenQParams{std::nanf(""), 0}
                           : qparams_around(range, quant_max);
}

// `factors`, unless it is null, multiplies each row first.
std::vector<kernels::TokenQParams> quantize_rows(const Tensor& x, kernels::FloatType type,
                                                 const float* factors, int32_t quant_max,
                                                 uint8_t* qdata) {
  const auto& of = kernels::active().of;
  const kernels::FloatKernels& kernel = of[factors ? kernels::kFloat32 : type];
  const int64_t width = x.size(-1), row_bytes = width * int64_t(x.element_size());
  const auto* from = static_cast<const char*>(x.const_data_ptr());
  std::vector<kernels::TokenQParams> all_qparams(x.numel() / width);
  at::parallel_for(
      0, std::ssize(all_qparams), divide_up(1 << 14, width), [&](int64_t begin, int64_t end) {
        thread_local Buffer<float> buffer;
        float* scaled = factors ? buffer.reserve(width) : nullptr;
        for (int64_t row = begin; row < end; ++row) {
          const void* values = from + row * row_bytes;
          if (factors) of[type].scale(values, width, factors, scaled), values = scaled;
          kernels::Range range;
          kernel.min_max(values, width, range);
          const auto [scale, zero_point] = all_qparams[row] = qparams_for(range, quant_max);
          kernel.quantize(values, width, 1.0f / scale, {zero_point, 0, quant_max},
                          qdata + row * width);
        }
      });
  return all_qparams;
}

// The rows of an input, each rounded on its own range. Layers that smooth it alike share them.
class PerToken {
 public:
  PerToken(const Check& check, const Tensor& x, int64_t quant_max)
      : check_(check), type_(check.floats("x", x)), x_(x.contiguous()), quant_max_(quant_max) {
    check.that(1 <= quant_max && quant_max <= 255, "quant_max must be from 1 to 255");
  }

  Tensor times(const Tensor& weight, const Tensor& weight_scale, const OptionalTensor& bias,
               const OptionalTensor& smoothing, std::string_view activation,
               std::string_view engine, const OptionalTensor& residual = {}) {
    const at::DimVector sizes = checked_sizes(check_, x_, weight);
    const float* factors = check_.optional_floats("smoothing", smoothing, x_.size(-1));
    const auto packed = packed_for(check_, weight, rows_of(x_), engine);
    if (!memory_ || factors != factors_) {
      memory_ = recycled_memory(x_.numel()), factors_ = factors;
      qparams_ = quantize_rows(x_, type_, factors, int32_t(quant_max_),
                               static_cast<uint8_t*>(memory_.get()));
    }
    const OptionalTensor none;
    const LayerOutput output(check_, {weight_scale, bias, residual, none, none, activation},
                             qparams_, packed->sums);
    return multiply({rows_of(x_), static_cast<uint8_t*>(memory_.get()), 0, {}}, *packed, output,
                    sizes);
  }

 private:
  Check check_;
  kernels::FloatType type_;
  Tensor x_;
  int64_t quant_max_;
  const float* factors_ = nullptr;
  c10::DataPtr memory_;
  std::vector<kernels::TokenQParams> qparams_;
};

// Layers that read one input. Each has its weight, scale, bias and smoothing in `tensors`.
std::vector<Tensor> dynamic_many(const Tensor& x, const c10::List<OptionalTensor>& tensors,
                                 std::string_view engine, int64_t quant_max) {
  constexpr Check check("dynamic_many");
  check.that(tensors.size() % 4 == 0, "each layer takes four tensors");
  PerToken rows(check, x, quant_max);
  std::vector<Tensor> results;
  for (size_t i = 0; i < tensors.size(); i += 4) {
    results.push_back(rows.times(tensors.get(i).value_or(Tensor()),
                                 tensors.get(i + 1).value_or(Tensor()), tensors.get(i + 2),
                                 tensors.get(i + 3), "none", engine));
  }
  return results;
}

Tensor dynamic_add(const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
                   const OptionalTensor& bias, std::string_view engine, int64_t quant_max,
                   const OptionalTensor& smoothing, const Tensor& residual) {
  expect_in_order(residual);
  PerToken rows(Check("dynamic_add"), x, quant_max);
  // The epilogue has qparams for each row of `x`, so the residual must have no more rows.
  const bool fits =
      at::is_expandable_to(residual.sizes(), checked_sizes(Check("dynamic_add"), x, weight));
  const Tensor y = rows.times(weight, weight_scale, bias, smoothing, "none", engine,
                              fits ? OptionalTensor(residual) : std::nullopt);
  return fits ? y : y.add(residual);
}

}  // namespace

Tensor dynamic_linear(const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
                      const OptionalTensor& bias, std::string_view activation,
                      std::string_view engine, int64_t quant_max, const OptionalTensor& smoothing) {
  return PerToken(Check("dynamic_linear"), x, quant_max)
      .times(weight, weight_scale, bias, smoothing, activation, engine);
}

TORCH_LIBRARY_FRAGMENT(fxq_private, library) {
  library.def("dynamic_many(Tensor x, Tensor?[] tensors, str engine, int quant_max) -> Tensor[]",
              dynamic_many);
  library.def(
      "dynamic_add(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, str engine, int "
      "quant_max, Tensor? smoothing, Tensor residual) -> Tensor",
      dynamic_add);
}

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def("linear(" FXQ_LAYER_ARGUMENTS ") -> Tensor");
  library.def(
      "dynamic_linear(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, str activation, "
      "str engine, int quant_max, Tensor? smoothing=None) -> Tensor");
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
