// int8 linear, with calibrated or per-token qparams.
#include "ops/linear.h"

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <cmath>

#include "engines/sharing.h"
#include "kernels/dispatch.h"
#include "ops/float_rows.h"
#include "ops/layer_output.h"
#include "ops/qparams.h"
#include "ops/recycler.h"
#include "ops/weight_cache.h"

namespace fxq::ops {
namespace {

constexpr double kMacsPerThread = 1 << 18;
constexpr int64_t kRowsAtOnce = 100;

// The shape of the result.
at::DimVector checked_sizes(const Check& check, const Tensor& x, const Tensor& weight) {
  check.tensor("weight", weight, at::kChar);
  check.sizes("weight's shape", weight.sizes(), 2, 1);
  check.features(x, weight.size(1));
  at::DimVector sizes(x.sizes());
  sizes.back() = weight.size(0);
  return sizes;
}

kernels::Windows rows_of(int64_t count, int64_t width) {
  kernels::Windows windows{1, width, {}};
  windows.axes[2].input = windows.axes[2].output = count;
  return windows;
}

kernels::Windows rows_of(const Tensor& x) { return rows_of(x.numel() / x.size(-1), x.size(-1)); }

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
  const Tensor qdata = x.contiguous(), y = empty_recycled(sizes, output.dtype());
  return output.compute(
      *packed->conv, {rows_of(x), qdata.const_data_ptr<uint8_t>(), uint8_t(from.zero_point()), {}},
      y, y.dim() - 1);
}

// A row with NaN or infinity gets a scale of NaN, so that its results are NaN too.
kernels::TokenQParams qparams_for(kernels::Range range, int32_t quant_max) {
  return range.skipped > 0 ? kernels::TokenQParams{std::nanf(""), 0}
                           : qparams_around(range, quant_max);
}

struct DynamicLayer {
  Tensor weight, weight_scale;
  OptionalTensor bias, smoothing, residual;  // the last is float32, and laid out as the result
  std::string_view activation;

  // What `multiply` works out.
  std::shared_ptr<const Packed> packed = nullptr;
  const float* factors = nullptr;
  Tensor y = {};
};

// Some rows of an input, each rounded on its own range. Layers that smooth them alike share that.
class Tokens {
 public:
  Tokens(const Tensor& x, kernels::FloatType type, int64_t first, int64_t count, int32_t quant_max)
      : type_(type),
        first_(first),
        width_(x.size(-1)),
        row_bytes_(width_ * x.element_size()),
        quant_max_(quant_max),
        from_(static_cast<const char*>(x.const_data_ptr()) + first * row_bytes_),
        qparams_(count),
        memory_(recycled_memory(count * width_)) {}

  void multiply(const Check& check, const DynamicLayer& layer) {
    if (std::exchange(factors_, layer.factors) != layer.factors) round(layer.factors);
    const OptionalTensor none;
    const LayerOutput output(
        check, {layer.weight_scale, layer.bias, layer.residual, none, none, layer.activation},
        layer.packed->sums);
    output.compute_tokens(*layer.packed->conv,
                          {rows_of(std::ssize(qparams_), width_), qdata(), 0, {}}, qparams_,
                          layer.y, first_);
  }

 private:
  uint8_t* qdata() const { return static_cast<uint8_t*>(memory_.get()); }

  // `factors`, unless it is null, multiplies each row first.
  void round(const float* factors) {
    const auto& of = kernels::active().of;
    const kernels::FloatKernels& kernel = of[factors ? kernels::kFloat32 : type_];
    at::parallel_for(
        0, std::ssize(qparams_), divide_up(1 << 14, width_), [&](int64_t begin, int64_t end) {
          float* scaled = factors ? spare_floats(width_) : nullptr;
          for (int64_t row = begin; row < end; ++row) {
            const void* values = from_ + row * row_bytes_;
            if (factors) of[type_].scale(values, width_, factors, scaled), values = scaled;
            kernels::Range range;
            kernel.min_max(values, width_, range);
            const auto [scale, zero_point] = qparams_[row] = qparams_for(range, quant_max_);
            kernel.quantize(values, width_, 1.0f / scale, {zero_point, 0, quant_max_},
                            qdata() + row * width_);
          }
        });
  }

  kernels::FloatType type_;
  int64_t first_, width_, row_bytes_;
  int32_t quant_max_;
  const char* from_;
  c10::SmallVector<kernels::TokenQParams, 16> qparams_;
  c10::DataPtr memory_;
  std::optional<const float*> factors_;  // with which they were last rounded
};

// Gives each layer its result.
void multiply(const Check& check, const Tensor& input, std::span<DynamicLayer> layers,
              std::string_view engine, int64_t quant_max) {
  const kernels::FloatType type = check.floats("x", input);
  check.that(1 <= quant_max && quant_max <= 255, "quant_max must be from 1 to 255");
  int64_t weights = 0, largest = 0;
  for (DynamicLayer& layer : layers) {
    layer.y = empty_recycled(checked_sizes(check, input, layer.weight), at::kFloat);
    layer.factors = check.optional_floats("smoothing", layer.smoothing, input.size(-1));
    layer.packed = packed_for(check, layer.weight, rows_of(input), engine);
    weights += layer.weight.numel(), largest = std::max(largest, layer.weight.numel());
  }
  const Tensor x = input.contiguous();
  const int64_t rows = x.numel() / x.size(-1),
                threads = engines::threads_for(double(rows) * double(weights), kMacsPerThread);
  // A single piece leaves it to each layer to share its own work among the threads.
  const auto pieces = engines::splits_by_rows(rows, largest, threads)
                          ? engines::pieces_of(rows, kRowsAtOnce, threads)
                          : engines::Pieces{rows, 1};
  engines::share(pieces.count, threads, [&](int64_t piece) {
    Tokens tokens(x, type, pieces.first(piece), pieces.size(piece), int32_t(quant_max));
    for (const DynamicLayer& layer : layers) tokens.multiply(check, layer);
  });
}

// Layers that read one input. Each has its weight, scale, bias and smoothing in `tensors`.
std::vector<Tensor> dynamic_many(const Tensor& x, const c10::List<OptionalTensor>& tensors,
                                 std::string_view engine, int64_t quant_max) {
  constexpr Check check("dynamic_many");
  check.that(!tensors.empty() && tensors.size() % 4 == 0, "each layer takes four tensors");
  std::vector<DynamicLayer> layers;
  for (size_t i = 0; i < tensors.size(); i += 4) {
    layers.push_back({tensors.get(i).value_or(Tensor()),
                      tensors.get(i + 1).value_or(Tensor()),
                      tensors.get(i + 2),
                      tensors.get(i + 3),
                      {},
                      "none"});
  }
  multiply(check, x, layers, engine, quant_max);
  std::vector<Tensor> results;
  for (DynamicLayer& layer : layers) results.push_back(std::move(layer.y));
  return results;
}

Tensor dynamic_add(const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
                   const OptionalTensor& bias, std::string_view engine, int64_t quant_max,
                   const OptionalTensor& smoothing, const Tensor& residual) {
  constexpr Check check("dynamic_add");
  check.floats("x", x), check.tensor("residual", residual, at::kFloat);
  expect_in_order(residual);
  const bool fits = residual.sizes() == at::IntArrayRef(checked_sizes(check, x, weight));
  DynamicLayer layer{weight,
                     weight_scale,
                     bias,
                     smoothing,
                     fits ? OptionalTensor(residual.contiguous()) : std::nullopt,
                     "none"};
  multiply(check, x, {&layer, 1}, engine, quant_max);
  return fits ? layer.y : layer.y.add(residual);
}

}  // namespace

Tensor dynamic_linear(const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
                      const OptionalTensor& bias, std::string_view activation,
                      std::string_view engine, int64_t quant_max, const OptionalTensor& smoothing) {
  DynamicLayer layer{weight, weight_scale, bias, smoothing, {}, activation};
  multiply(Check("dynamic_linear"), x, {&layer, 1}, engine, quant_max);
  return layer.y;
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
