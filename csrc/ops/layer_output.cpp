#include "ops/layer_output.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <cmath>

#include "engines/support.h"
#include "kernels/dispatch.h"
#include "ops/layout.h"

namespace fxq::ops {
namespace {

kernels::Curve curve_named(std::string_view name) {
  if (name == "silu") return kernels::kSilu;
  if (name == "hardswish") return kernels::kHardswish;
  return name == "gelu" ? kernels::kGelu : kernels::kNoCurve;
}

OutputArguments without_gelu(OutputArguments arguments) {
  if (arguments.activation == "gelu") arguments.activation = "none";
  return arguments;
}

}  // namespace

LayerOutput::LayerOutput(const Check& check, const OutputArguments& arguments, const QParams& input,
                         std::span<const int32_t> weight_sums)
    : channels_(std::ssize(weight_sums)),
      curve_(curve_named(arguments.activation)),
      activation_(check.activation(curve_ ? "none" : arguments.activation)) {
  if (arguments.qparams) {
    qparams_ = arguments.rank ? check.qparams("grid", *arguments.qparams, channels_, arguments.rank)
                              : check.qparams("grid", *arguments.qparams);
  }
  const kernels::ChannelQParams outputs = qparams_ ? qparams_->channels : kernels::ChannelQParams{};
  check.that(outputs.scale || !curve_, "'", arguments.activation, "' needs a per-channel grid");
  check.that(!outputs.scale || !arguments.residual, "a per-channel grid takes no residual");
  check.array("weight_scale", arguments.weight_scale, at::kFloat, channels_);
  thread_local Buffer<int32_t> offsets;
  thread_local Buffer<float> multipliers, biases, inverse_scales, zero_points;
  const int64_t room = channels_ + kernels::kPanelColumns;
  terms_ = {channels_,
            arguments.weight_scale.const_data_ptr<float>(),
            weight_sums.data(),
            check.optional_floats("bias", arguments.bias, channels_),
            {input.scale, input.zero_point()},
            qparams_ ? qparams_->scale : 0,
            offsets.reserve(room),
            multipliers.reserve(room),
            biases.reserve(room),
            input.channels,
            outputs,
            inverse_scales.reserve(room),
            zero_points.reserve(room),
            curve_ != kernels::kNoCurve};
  if (const int64_t c = kernels::active().terms(terms_); c < channels_) {
    check.that(terms_.weight_scale[c] > 0 && std::isfinite(terms_.multiplier[c]), "weight_scale[",
               c, "] is ", terms_.weight_scale[c],
               ". It must be positive, and keep the multiplier finite");
    check.that(false, "bias[", c, "] is ", terms_.float_bias[c],
               ", which is past 2^30 as an integer. Quantize the weights with a larger scale");
  }

  check.that(arguments.residual || !arguments.residual_qparams, "residual_grid needs a residual");
  if (!arguments.residual) return;
  if (arguments.residual_qparams) {
    check.tensor("residual", *arguments.residual, at::kByte);
    const QParams from = check.qparams("residual_grid", *arguments.residual_qparams);
    residual_ = *arguments.residual;
    residual_terms_ = {nullptr, from.zero_point(),
                       qparams_ ? check.multiplier(from.scale / qparams_->scale) : from.scale};
  } else {
    check.floats("residual", *arguments.residual);
    residual_ = arguments.residual->scalar_type() == at::kFloat
                    ? *arguments.residual
                    : arguments.residual->to(at::kFloat);
    residual_terms_.multiplier = qparams_ ? qparams_->inverse_scale() : 1;
  }
}

// With a scale and a zero point of 1, the per-column terms are what each token's qparams multiply.
LayerOutput::LayerOutput(const Check& check, const OutputArguments& arguments,
                         std::span<const int32_t> weight_sums)
    : LayerOutput(check, without_gelu(arguments), QParams{1, {1, 0, 255}}, weight_sums) {
  curve_ = curve_named(arguments.activation);
}

bool LayerOutput::rounds_by_channel() const {
  // The largest scale is the first to be stopped short of quant_max.
  const bool is_clamped = activation_.onto(*qparams_).max < qparams_->target.max;
  return qparams_->channels.scale && (curve_ || !qparams_->shares_zero_point || is_clamped);
}

kernels::Epilogue LayerOutput::epilogue_for(const Tensor& y, const Tensor& residual) const {
  kernels::Epilogue e{};
  e.rows = y.numel() / channels_;
  e.columns = e.stride = channels_;
  e.offset = terms_.offset;
  e.multiplier = terms_.multiplier;
  e.float_bias = terms_.float_bias;
  e.residual = residual_terms_;
  if (residual.defined() && residual.scalar_type() == at::kByte) {
    e.residual.data = residual.const_data_ptr<uint8_t>();
  } else if (residual.defined()) {
    e.float_residual = residual.const_data_ptr<float>();
  }
  e.float_min = activation_.min;
  e.float_max = activation_.max;
  e.curve = curve_;
  if (!qparams_) {
    e.floats = y.mutable_data_ptr<float>();
    return e;
  }
  e.bytes = y.mutable_data_ptr<uint8_t>();
  e.target = activation_.onto(*qparams_);
  if (rounds_by_channel()) {
    e.target = {0, qparams_->target.min, qparams_->target.max};
    e.inverse_scale = terms_.inverse_scale;
    e.zero_point = terms_.zero_point;
  }
  return e;
}

Tensor LayerOutput::compute(const engines::Conv& conv, engines::Call call, const Tensor& y,
                            int64_t channel_dim) const {
  if (residual_.defined() && !at::is_expandable_to(residual_.sizes(), y.sizes())) {
    return compute_broadcast(conv, call, y, channel_dim);
  }
  if (y.numel() == 0) return y;
  const Tensor residual = residual_.defined() ? laid_out_like(residual_, y) : residual_;
  call.output = epilogue_for(y, residual);
  conv.run(call);
  return y;
}

void LayerOutput::compute_tokens(const engines::Conv& conv, engines::Call call,
                                 c10::ArrayRef<kernels::TokenQParams> qparams, const Tensor& y,
                                 int64_t first) const {
  if (qparams.empty()) return;
  call.output =
      engines::part_of(epilogue_for(y, residual_), first, std::ssize(qparams), 0, channels_);
  call.output.token_qparams = qparams.data();
  conv.run(call);
}

// The residual is larger than the layer's own output, so one sum feeds several results.
Tensor LayerOutput::compute_broadcast(const engines::Conv& conv, engines::Call call,
                                      const Tensor& y, int64_t channel_dim) const {
  const at::DimVector sizes = at::infer_size_dimvector(y.sizes(), residual_.sizes());
  const Tensor sums = at::empty_strided(y.sizes(), y.strides(), at::TensorOptions(at::kInt));
  call.output.stride = channels_;
  call.output.sums = sums.mutable_data_ptr<int32_t>();
  if (y.numel() > 0) conv.run(call);

  const int64_t dim = channel_dim - y.dim();
  const Tensor residual = residual_.expand(sizes).movedim(dim, -1).contiguous();
  const Tensor result = at::empty(residual.sizes(), y.options());
  const Tensor spread = at::empty({result.numel() + kernels::kPanelColumns}, sums.options());
  spread.narrow(0, 0, result.numel()).view_as(result).copy_(sums.expand(sizes).movedim(dim, -1));
  // Rows of channels_ are right even if a single channel was broadcast: each row is then one value.
  kernels::active().epilogue(epilogue_for(result, residual), spread.const_data_ptr<int32_t>(),
                             channels_);
  return result.movedim(-1, dim);
}

}  // namespace fxq::ops
