// The range of a min-max observer: how a batch moves it, and the qparams that cover it.
#pragma once

#include "ops/checks.h"
#include "ops/locks.h"

namespace fxq::ops {

// Whether a switch is on, and this is not a checkpoint's second forward. A compiled model can only
// learn the latter here.
bool is_observing(const Check& check, const Tensor& on);

// A channel has no range while min > max. With `seen`, it has none while that is zero, and its
// range is min / seen to max / seen, which stays right when all three are averaged over time.
struct RangeState {
  const Tensor& min;
  const Tensor& max;
  const Tensor& skipped;
  OptionalTensor seen;
};

struct QParamsRule {
  int64_t quant_min;
  int64_t quant_max;
  bool symmetric;
  float least_scale;
};

class Ranges {
 public:
  // Checks its arguments, which must outlive it.
  Ranges(const Check& check, const Tensor& x, std::optional<int64_t> axis, const RangeState& state,
         std::optional<double> averaging);

  int64_t channels() const { return channels_; }

  // Takes in the range that `x` has after the activation.
  void observe(Activation activation);

  // Writes [scale, zero_point, quant_min, quant_max] for each channel, with a scale of zero where
  // there is no range. `ratios` is null, or multiplies the scales.
  void write_qparams(const QParamsRule& rule, const float* ratios, float* all_qparams) const;

 private:
  kernels::Range current(int64_t channel) const;

  const Tensor& x_;
  kernels::FloatType type_;
  std::optional<int64_t> axis_;
  std::optional<double> averaging_;
  int64_t channels_;
  float *mins_, *maxs_, *seen_ = nullptr;
  int64_t* skipped_;
};

}  // namespace fxq::ops
