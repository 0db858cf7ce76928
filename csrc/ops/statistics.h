// Statistics of a float tensor with any strides, read where it lies, on torch's threads.
#pragma once

#include <vector>

#include "ops/checks.h"

namespace fxq::ops {

struct ChannelRanges {
  std::vector<float> mins, maxs;  // min > max for a channel with no finite value
  int64_t skipped = 0;

  explicit ChannelRanges(int64_t channels);
};

kernels::Range joined(kernels::Range a, kernels::Range b);

kernels::Range range_of(const Tensor& x, kernels::FloatType type);

ChannelRanges channel_ranges_of(const Tensor& x, kernels::FloatType type, int64_t axis);

struct Counts {
  std::vector<int64_t> in_bin;
  int64_t outside = 0;
  kernels::Range range;  // right only if nothing was outside
};

Counts counts_of(const Tensor& x, kernels::FloatType type, kernels::Bins bins);

}  // namespace fxq::ops
