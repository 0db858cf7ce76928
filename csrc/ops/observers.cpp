// Observer updates. The state is plain tensors that the Python module owns.
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <array>
#include <cmath>
#include <mutex>

#include "kernels/histogram.h"
#include "ops/ranges.h"
#include "ops/statistics.h"

namespace fxq::ops {
namespace {

constexpr int64_t kMinBins = 4, kMaxBins = 1 << 16;

void observe_min_max(const Tensor& x, const Tensor& min, const Tensor& max, const Tensor& skipped,
                     std::optional<int64_t> axis, std::optional<double> averaging,
                     const OptionalTensor& seen, const OptionalTensor& enabled) {
  constexpr Check check("observe_min_max");
  Ranges ranges(check, x, axis, {min, max, skipped, seen}, averaging);
  if (!enabled || is_observing(check, *enabled)) ranges.observe(check.activation("none"));
}

// A view of a histogram's tensors. The caller holds the lock.
kernels::Histogram read_histogram(const Check& check, const Tensor& min, const Tensor& max,
                                  const Tensor& counts) {
  check.array("min", min, at::kFloat, 1);
  check.array("max", max, at::kFloat, 1);
  check.array("counts", counts, at::kLong, counts.numel());
  check.that(kMinBins <= counts.numel() && counts.numel() <= kMaxBins, "a histogram has ", kMinBins,
             " to ", kMaxBins, " bins, not ", counts.numel());
  const float low = *min.const_data_ptr<float>(), high = *max.const_data_ptr<float>();
  const bool empty = low == kernels::Range{}.min && high == kernels::Range{}.max;
  check.that(empty || (std::isfinite(low) && std::isfinite(high) && low <= high),
             "a histogram's range cannot be ", low, " to ", high);
  return {low, high, {counts.const_data_ptr<int64_t>(), size_t(counts.numel())}};
}

kernels::Bins bins_of(const kernels::Histogram& histogram) {
  return kernels::bins_for(histogram.min, histogram.max, int32_t(histogram.counts.size()));
}

void merge(const Check& check, const Tensor& min, const Tensor& max, const Tensor& counts,
           const kernels::Histogram& other) {
  const kernels::Histogram own = read_histogram(check, min, max, counts);
  check.that(own.counts.size() == other.counts.size(), "cannot merge ", other.counts.size(),
             " bins into ", own.counts.size());
  std::vector<int64_t> sum(own.counts.size());
  const kernels::Histogram merged{std::min(own.min, other.min), std::max(own.max, other.max), sum};
  for (const kernels::Histogram& part : {own, other}) {
    kernels::add_counts(bins_of(part), part.counts.data(), bins_of(merged), sum.data());
  }
  *min.mutable_data_ptr<float>() = merged.min;
  *max.mutable_data_ptr<float>() = merged.max;
  std::ranges::copy(sum, counts.mutable_data_ptr<int64_t>());
}

void observe_histogram(const Tensor& x, const Tensor& min, const Tensor& max, const Tensor& counts,
                       const Tensor& skipped) {
  constexpr Check check("observe_histogram");
  const kernels::FloatType type = check.floats("x", x);
  check.array("skipped", skipped, at::kLong, 1);
  std::unique_lock lock(mutex_of(Lock::kObservers));
  kernels::Histogram batch = read_histogram(check, min, max, counts);
  lock.unlock();

  // Most batches fit the bins of the ones before, and then one pass over the data is enough.
  std::optional<Counts> found;
  if (batch.min <= batch.max) found = counts_of(x, type, bins_of(batch));
  const bool fits = found && found->outside == 0;
  const kernels::Range range = fits ? found->range : range_of(x, type);
  batch.min = std::min(batch.min, range.min), batch.max = std::max(batch.max, range.max);
  if (!fits) found = counts_of(x, type, bins_of(batch));
  batch.counts = found->in_bin;

  lock.lock();
  merge(check, min, max, counts, batch);
  *skipped.mutable_data_ptr<int64_t>() += range.skipped;
}

Tensor search_range(const Tensor& min, const Tensor& max, const Tensor& counts,
                    std::string_view method, int64_t steps, bool symmetric, double percentile) {
  constexpr Check check("search_range");
  check.that(method == "mse" || method == "percentile" || method == "entropy",
             "method must be 'mse', 'percentile' or 'entropy', not '", method, "'");
  check.that(1 <= steps && steps <= kMaxExtent, "steps must be from 1 to 2^30, not ", steps);
  check.that(50 < percentile && percentile <= 100, "percentile must be over 50 and at most 100");
  const std::lock_guard lock(mutex_of(Lock::kObservers));
  const kernels::Histogram histogram = read_histogram(check, min, max, counts);
  const auto [low, high] = method == "mse" ? kernels::search_mse(histogram, steps, symmetric)
                           : method == "entropy"
                               ? kernels::search_entropy(histogram, steps, symmetric)
                               : kernels::search_percentile(histogram, percentile / 100);
  const Tensor ends = at::empty({2}, at::TensorOptions(at::kFloat));
  std::ranges::copy(std::array{float(low), float(high)}, ends.mutable_data_ptr<float>());
  return ends;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def(
      "observe_min_max(Tensor x, Tensor(a!) min, Tensor(b!) max, Tensor(c!) skipped, int? axis, "
      "float? averaging, Tensor(d!)? seen, Tensor? enabled) -> ()");
  library.def(
      "observe_histogram(Tensor x, Tensor(a!) min, Tensor(b!) max, Tensor(c!) counts, "
      "Tensor(d!) skipped) -> ()");
  library.def(
      "search_range(Tensor min, Tensor max, Tensor counts, str method, int steps, bool symmetric, "
      "float percentile) -> Tensor");
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) {
  library.impl("observe_min_max", observe_min_max);
  library.impl("observe_histogram", observe_histogram);
  library.impl("search_range", search_range);
}

}  // namespace fxq::ops
