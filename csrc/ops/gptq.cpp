// GPTQ's inner loop over one tile of inputs. python/fxq/ops/neutral/gptq.py defines it.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>

#include "kernels/dispatch.h"
#include "ops/checks.h"

namespace fxq::ops {
namespace {

constexpr int64_t kOutputsInTask = 64;

std::tuple<Tensor, Tensor> round_in_turn(const Tensor& targets, const Tensor& weight,
                                         const Tensor& step, const Tensor& low, const Tensor& high,
                                         const Tensor& feedback) {
  constexpr Check check("round_in_turn");
  check.tensor("targets", targets, at::kFloat);
  check.that(targets.dim() == 3 && targets.size(1) <= kernels::kGptqTile,
             "targets must be [blocks, up to ", kernels::kGptqTile, " inputs, outputs], not ",
             targets.sizes());
  const int64_t blocks = targets.size(0), inputs = targets.size(1), outputs = targets.size(2);
  const auto dense = [&](const char* name, const Tensor& value, int64_t columns) {
    check.tensor(name, value, at::kFloat);
    check.that(value.sizes() == at::IntArrayRef{blocks, inputs, columns}, name,
               " cannot have shape ", value.sizes());
    return value.contiguous();
  };
  const Tensor given[] = {dense("targets", targets, outputs), dense("weight", weight, outputs),
                          dense("step", step, outputs),       dense("low", low, outputs),
                          dense("high", high, outputs),       dense("feedback", feedback, inputs)};
  const Tensor steps = at::empty(targets.sizes(), at::kFloat);
  const Tensor errors = at::empty(targets.sizes(), at::kFloat);
  if (!targets.numel()) return {steps, errors};
  float *all_steps = steps.mutable_data_ptr<float>(),
        *all_errors = errors.mutable_data_ptr<float>();
  const int64_t tasks = (outputs + kOutputsInTask - 1) / kOutputsInTask;
  const int64_t grain = 1 + (1 << 14) / (inputs * std::min(outputs, kOutputsInTask));
  const kernels::Kernels& kernel = kernels::active();
  at::parallel_for(0, blocks * tasks, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t block = task / tasks, first = task % tasks * kOutputsInTask;
      const int64_t at = block * inputs * outputs + first;
      const auto data = [&](int i) { return given[i].const_data_ptr<float>(); };
      kernel.round_in_turn({inputs, std::min(kOutputsInTask, outputs - first), outputs,
                            data(0) + at, data(1) + at, data(2) + at, data(3) + at, data(4) + at,
                            data(5) + block * inputs * inputs, all_steps + at, all_errors + at});
    }
  });
  return {steps, errors};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def(
      "round_in_turn(Tensor targets, Tensor weight, Tensor step, Tensor low, Tensor high, "
      "Tensor feedback) -> (Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) { library.impl("round_in_turn", round_in_turn); }

}  // namespace fxq::ops
