// The bins of a histogram, and the searches that pick a range from one.
//
// Bin k holds the values with trunc(x / width) == k, so bin 0 is (-width, width). The width is the
// smallest power of two that fits the range, and depends on nothing else. Doubling it joins whole
// bins, so counts are the same whatever order, thread or process the data came in. Truncation keeps
// that true when x / width underflows, which rounding down would not.
//
// These run once per layer, on bins and not on data, so one version serves all instruction sets.
#pragma once

#include <span>

#include "kernels/kernels.h"

namespace fxq::kernels {

struct Histogram {
  float min;  // of the data; min > max when there is none
  float max;
  std::span<const int64_t> counts;
};

struct Interval {
  double low;
  double high;
};

Bins bins_for(float min, float max, int32_t count);

// Adds counts on the bins `from` to counts on the bins `to`, which must be at least as wide.
void add_counts(Bins from, const int64_t* from_counts, Bins to, int64_t* to_counts);

// Each search returns an interval that contains zero. `steps` is quant_max - quant_min.

// Least squared error of clipping plus rounding. A symmetric range spans twice the larger end.
Interval search_mse(const Histogram& histogram, int64_t steps, bool symmetric);

// Clips at most 1 - fraction of the values from each end.
Interval search_percentile(const Histogram& histogram, double fraction);

// Least Kullback-Leibler divergence between the clipped histogram and its quantized form.
Interval search_entropy(const Histogram& histogram, int64_t steps, bool symmetric);

}  // namespace fxq::kernels
