// python/fxq/ops/neutral/ranges.py defines this arithmetic, float32 step for step.
#include "ops/ranges.h"

#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "ops/statistics.h"

namespace fxq::ops {

bool is_observing(const Check& check, const Tensor& on) {
  return check.flag("the observer's switch", on) &&
         torch::autograd::get_current_graph_task_id() == -1;
}

Ranges::Ranges(const Check& check, const Tensor& x, std::optional<int64_t> axis,
               const RangeState& state, std::optional<double> averaging)
    : x_(x),
      type_(check.floats("x", x)),
      axis_(axis),
      averaging_(averaging),
      channels_(check.channels(x, axis)) {
  check.that(!averaging || (0 <= *averaging && *averaging <= 1), "averaging must be within 0..1");
  check.array("min", state.min, at::kFloat, channels_);
  check.array("max", state.max, at::kFloat, channels_);
  check.array("skipped", state.skipped, at::kLong, 1);
  check.optional_floats("seen", state.seen, channels_);
  mins_ = state.min.mutable_data_ptr<float>(), maxs_ = state.max.mutable_data_ptr<float>();
  skipped_ = state.skipped.mutable_data_ptr<int64_t>();
  if (state.seen) seen_ = state.seen->mutable_data_ptr<float>();
}

kernels::Range Ranges::current(int64_t channel) const {
  const float seen = seen_ ? seen_[channel] : 1;
  const kernels::Range range{mins_[channel] / seen, maxs_[channel] / seen};
  return seen > 0 && range.min <= range.max ? range : kernels::Range{};
}

void Ranges::observe(Activation activation) {
  if (x_.numel() == 0) return;
  ChannelRanges batch(1);
  if (axis_) {
    batch = channel_ranges_of(x_, type_, (*axis_ + x_.dim()) % x_.dim());
  } else {
    const kernels::Range range = range_of(x_, type_);
    batch.mins[0] = range.min, batch.maxs[0] = range.max, batch.skipped = range.skipped;
  }
  const float rate = float(averaging_.value_or(0));
  const std::lock_guard lock(mutex_of(Lock::kObservers));
  for (int64_t c = 0; c < channels_; ++c) {
    if (batch.mins[c] > batch.maxs[c]) continue;
    const float low = std::clamp(batch.mins[c], activation.min, activation.max);
    const float high = std::clamp(batch.maxs[c], activation.min, activation.max);
    const kernels::Range old = current(c);
    const bool moves = averaging_ && old.min <= old.max;
    mins_[c] = moves ? old.min + (rate * low - rate * old.min) : std::min(old.min, low);
    maxs_[c] = moves ? old.max + (rate * high - rate * old.max) : std::max(old.max, high);
    if (seen_) seen_[c] = 1;
  }
  *skipped_ += batch.skipped;
}

void Ranges::write_qparams(const QParamsRule& rule, const float* ratios, float* all_qparams) const {
  const float first = float(rule.quant_min), last = float(rule.quant_max);
  const float middle = std::floor((first + last + 1) / 2);
  const std::lock_guard lock(mutex_of(Lock::kObservers));
  for (int64_t c = 0; c < channels_; ++c, all_qparams += 4) {
    const kernels::Range range = current(c);
    const float low = std::min(range.min, 0.0f), high = std::max(range.max, 0.0f);
    float scale = rule.symmetric ? std::max(-low, high) / std::max(1.0f, last - middle)
                                 : (high * 0.5f - low * 0.5f) / ((last - first) * 0.5f);
    scale = scale > 0 ? std::clamp(scale, rule.least_scale, FLT_MAX) : 1;
    all_qparams[1] =
        rule.symmetric ? middle : std::clamp(std::nearbyint(first - low / scale), first, last);
    if (ratios) scale = std::clamp(scale * ratios[c], rule.least_scale, FLT_MAX);
    all_qparams[0] = range.min <= range.max ? scale : 0, all_qparams[2] = first,
    all_qparams[3] = last;
  }
}

}  // namespace fxq::ops
