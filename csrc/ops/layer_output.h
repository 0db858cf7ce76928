// Everything about a conv or linear that comes after the sums: bias, residual, activation, and
// requantization or float output. docs/arithmetic.md has the formulas.
#pragma once

#include <vector>

#include "engines/engine.h"
#include "ops/checks.h"

namespace fxq::ops {

// How the schemas of conv and linear start.
#define FXQ_LAYER_ARGUMENTS                                                                       \
  "Tensor x, Tensor x_grid, Tensor weight, Tensor weight_scale, Tensor? bias, Tensor? residual, " \
  "Tensor? residual_grid, Tensor? grid, str activation, str engine"

struct OutputArguments {
  const Tensor& weight_scale;
  const OptionalTensor& bias;
  const OptionalTensor& residual;
  const OptionalTensor& residual_qparams;  // absent for a float residual
  const OptionalTensor& qparams;           // absent for float output
  std::string_view activation;
  int64_t rank = 0;  // of a conv, whose qparams may be per-channel
};

// It works in its thread's scratch memory, so a thread may have only one at a time.
class LayerOutput {
 public:
  // A per-channel `input` has an entry for each output.
  LayerOutput(const Check& check, const OutputArguments& arguments, const QParams& input,
              std::span<const int32_t> weight_sums);

  // For inputs with per-token qparams. The output is float, and the activation may be "gelu".
  LayerOutput(const Check& check, const OutputArguments& arguments,
              std::span<const int32_t> weight_sums);

  at::ScalarType dtype() const { return qparams_ ? at::kByte : at::kFloat; }

  // Runs `conv` for the dense tensor `y`, whose innermost dimension in memory is `channel_dim`.
  // Returns `y`, or a larger tensor if the residual broadcasts it.
  Tensor compute(const engines::Conv& conv, engines::Call call, const Tensor& y,
                 int64_t channel_dim) const;

  // Fills the rows of `y` from `first` on, one for each of `qparams`. A residual is laid out as
  // `y`.
  void compute_tokens(const engines::Conv& conv, engines::Call call,
                      c10::ArrayRef<kernels::TokenQParams> qparams, const Tensor& y,
                      int64_t first) const;

 private:
  kernels::Epilogue epilogue_for(const Tensor& y, const Tensor& residual) const;
  Tensor compute_broadcast(const engines::Conv& conv, engines::Call call, const Tensor& y,
                           int64_t channel_dim) const;

  // Whether the multipliers alone cannot tell the channels' qparams apart.
  bool rounds_by_channel() const;

  int64_t channels_;
  std::optional<QParams> qparams_;
  kernels::Curve curve_;
  Activation activation_;
  kernels::Terms terms_;
  Tensor residual_;
  kernels::Operand residual_terms_{nullptr, 0, 1};
};

}  // namespace fxq::ops
