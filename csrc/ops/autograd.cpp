// The gradients of fake quantization. They go back through the dispatcher, so they serve every
// device, and torch.compile can trace them.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <numeric>

#include "ops/checks.h"

namespace fxq::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Axis = std::optional<int64_t>;

template <typename Signature>
auto find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

Tensor masked_gradient(const Tensor& dy, const Tensor& mask, at::IntArrayRef order) {
  static const auto op = find_op<decltype(masked_gradient)>("fxq::masked_gradient");
  return op.call(dy, mask, order);
}

std::tuple<Tensor, Tensor> learned_gradient(const Tensor& dy, const Tensor& x,
                                            const Tensor& qparams, Axis axis,
                                            std::string_view activation) {
  static const auto op = find_op<decltype(learned_gradient)>("fxq::learned_gradient");
  return op.call(dy, x, qparams, axis, activation);
}

// Outermost first. Unlike strides, this is the same for all the sizes that a compiled graph takes.
std::vector<int64_t> memory_order(const Tensor& x) {
  std::vector<int64_t> order(x.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
    return TORCH_GUARD_OR_FALSE(x.sym_stride(a).sym_gt(x.sym_stride(b)));
  });
  return order;
}

// What an op has computed from x, and what its gradient needs: nothing if it passes whole, else a
// mask, or else x itself with its qparams.
struct Result {
  Tensor y;
  Tensor mask;
  Tensor unrounded;
  Tensor qparams;
  Axis axis;
  std::string_view activation;
};

bool is_tracked(const Tensor& x) { return at::GradMode::is_enabled() && x.requires_grad(); }

// Gives y, which is already computed, its place in the autograd graph. `other` is the learned ratio
// if there is no mask, and else a residual that was added to x.
struct StraightThrough : torch::autograd::Function<StraightThrough> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& /*x*/, const OptionalTensor& other,
                        const Result& result) {
    if (result.mask.defined()) {
      context->save_for_backward({result.mask});
      // The table is costly, so the usual case leaves it empty.
      if (!result.y.is_contiguous_or_false()) context->saved_data["order"] = memory_order(result.y);
      if (other) context->saved_data["sums"] = true;
      return result.y;
    }
    context->save_for_backward({result.unrounded, result.qparams, other.value_or(Tensor())});
    context->saved_data["axis"] = result.axis;
    context->saved_data["activation"] = std::string(result.activation);
    return result.y;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& dy = gradients[0];
    auto& data = context->saved_data;
    if (saved.size() == 1) {
      at::DimVector order(dy.dim());
      std::iota(order.begin(), order.end(), 0);
      if (!data.empty() && data.count("order")) order = data["order"].toDimVector();
      std::optional<at::AutoDispatchBelowADInplaceOrView> untracked;
      if (!is_tracked(dy)) untracked.emplace();
      const Tensor dx = masked_gradient(dy, saved[0], order);
      return {dx, !data.empty() && data.count("sums") ? dx : Tensor(), {}};
    }
    const Tensor &x = saved[0], &ratio = saved[2];
    if (!x.defined()) return {dy, {}, {}};
    const auto [dx, sums] = learned_gradient(dy, x, saved[1], data["axis"].toOptional<int64_t>(),
                                             data["activation"].toStringView());
    if (!ratio.defined()) return {dx, {}, {}};
    return {dx, sums.sum_to_size_symint(ratio.sym_sizes()).div(ratio.detach()), {}};
  }
};

// Where the whole gradient passes, y takes the place of x in the graph, and no node runs for it.
// A node made at the start of a step would run at its very end, and hold back DDP's all-reduces.
void pass_gradient(const Tensor& y, const Tensor& x) {
  namespace variables = torch::autograd::impl;
  if (is_tracked(x)) variables::set_gradient_edge(y, variables::gradient_edge(x));
}

Tensor attached(const Tensor& x, const OptionalTensor& other, const Result& result) {
  if (!is_tracked(x) && !(other && is_tracked(*other))) return result.y;
  return StraightThrough::apply(x, other, result);
}

template <typename Op, typename... Arguments>
auto below_autograd(const Op& op, const Arguments&... arguments) {
  const at::AutoGradMode no_grad(false);
  const at::AutoDispatchBelowADInplaceOrView guard;
  return op.call(arguments...);
}

std::tuple<Tensor, Tensor> fake_quantize(const Tensor& x, const Tensor& qparams,
                                         const OptionalTensor& ratio, Axis axis,
                                         std::string_view activation, bool masked) {
  static const auto op = find_op<decltype(fake_quantize)>("fxq::fake_quantize");
  const auto [y, mask] = below_autograd(op, x, qparams, ratio, axis, activation, masked);
  const Result result = ratio ? Result{y, {}, x, qparams, axis, activation}
                              : Result{y, masked ? mask : Tensor(), {}, {}, {}, {}};
  return {attached(x, ratio, result), mask};
}

std::tuple<Tensor, Tensor, Tensor> observe_fake_quantize(
    const Tensor& x, const Tensor& min, const Tensor& max, const Tensor& seen,
    const Tensor& skipped, const OptionalTensor& observing, const Tensor& rounding,
    const OptionalTensor& ratio, Axis axis, std::optional<double> averaging, int64_t quant_min,
    int64_t quant_max, bool symmetric, double least_scale, std::string_view activation,
    const OptionalTensor& residual) {
  static const auto op = find_op<decltype(observe_fake_quantize)>("fxq::observe_fake_quantize");
  const auto [y, mask, qparams] =
      below_autograd(op, x, min, max, seen, skipped, observing, rounding, ratio, axis, averaging,
                     quant_min, quant_max, symmetric, least_scale, activation, residual);
  const Result result =
      ratio ? Result{y, {}, x, qparams, axis, activation} : Result{y, mask, {}, {}, {}, {}};
  return {attached(x, ratio ? ratio : residual, result), mask, qparams};
}

std::vector<Tensor> round_weights(at::TensorList weights, at::TensorList switches,
                                  const c10::List<OptionalTensor>& held, at::IntArrayRef rules) {
  static const auto op = find_op<decltype(round_weights)>("fxq::round_weights");
  const std::vector<Tensor> rounded = below_autograd(op, weights, switches, held, rules);
  for (size_t i = 0; i < rounded.size(); ++i) pass_gradient(rounded[i], weights[i]);
  return rounded;
}

Tensor round_per_token(const Tensor& x, const OptionalTensor& smoothing, const Tensor& rounding,
                       int64_t quant_max) {
  static const auto op = find_op<decltype(round_per_token)>("fxq::round_per_token");
  const Tensor y = below_autograd(op, x, smoothing, rounding, quant_max);
  pass_gradient(y, x);
  return y;
}

// For gradient penalties. A gradient is linear in dy, so its own gradient passes at the same
// places.

Tensor tracked_masked_gradient(const Tensor& dy, const Tensor& mask, at::IntArrayRef order) {
  static const auto op = find_op<decltype(masked_gradient)>("fxq::masked_gradient");
  return attached(dy, {}, {below_autograd(op, dy, mask, order), mask, {}, {}, {}, {}});
}

std::tuple<Tensor, Tensor> tracked_learned_gradient(const Tensor& dy, const Tensor& x,
                                                    const Tensor& qparams, Axis axis,
                                                    std::string_view activation) {
  static const auto op = find_op<decltype(learned_gradient)>("fxq::learned_gradient");
  const auto [dx, sums] = below_autograd(op, dy, x, qparams, axis, activation);
  return {attached(dy, {}, {dx, {}, x, qparams, axis, activation}), sums};
}

// The op's results are constants to autograd.
void untracked(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::AutoGradMode no_grad(false);
  const at::AutoDispatchBelowADInplaceOrView guard;
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(fxq, Autograd, library) {
  library.impl("fake_quantize", fake_quantize);
  library.impl("observe_fake_quantize", observe_fake_quantize);
  library.impl("round_weights", round_weights);
  library.impl("round_per_token", round_per_token);
  library.impl("masked_gradient", tracked_masked_gradient);
  library.impl("learned_gradient", tracked_learned_gradient);
  for (const char* name : {"weight_qparams", "observe_min_max", "observe_histogram"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<untracked>());
  }
}

}  // namespace fxq::ops
