// Fake quantization on the CPU. python/fxq/ops/neutral defines what each op means.
#include <ATen/Parallel.h>
#include <ATen/ops/add.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <atomic>
#include <cfloat>
#include <numeric>
#include <ranges>

#include "engines/support.h"
#include "kernels/dispatch.h"
#include "ops/channel_steps.h"
#include "ops/layout.h"
#include "ops/ranges.h"
#include "ops/recycler.h"

namespace fxq::ops {
namespace {

// Work is cut at multiples of this, so that no two threads share a byte of a mask, and sums do not
// depend on the number of threads.
constexpr int64_t kChunk = 1 << 13, kChunksPerThread = 4;

template <typename Visit>
void in_parallel(int64_t n, Visit visit) {
  at::parallel_for(0, divide_up(n, kChunk), kChunksPerThread, [&](int64_t first, int64_t last) {
    visit(first * kChunk, std::min(n, last * kChunk));
    std::atomic_thread_fence(std::memory_order_seq_cst);
  });
}

// Finds an element by its place in memory.
class Elements {
 public:
  explicit Elements(const Tensor& x)
      : data_(static_cast<char*>(const_cast<void*>(x.const_data_ptr()))), size_(x.element_size()) {}

  char* operator[](int64_t i) const { return data_ + i * size_; }

 private:
  char* data_;
  int64_t size_;
};

class Results {
 public:
  // Smaller ones are still in the cache when the next op reads them. Larger ones get fresh pages,
  // which the system has just zeroed through the cache.
  explicit Results(const Tensor& y)
      : elements_(y),
        bypasses_cache_(y.scalar_type() == at::kFloat && y.nbytes() >= kLargestRecycled / 8 &&
                        y.nbytes() <= kLargestRecycled) {}

  kernels::Output operator[](int64_t i) const { return {elements_[i], bypasses_cache_}; }

 private:
  Elements elements_;
  bool bypasses_cache_;
};

// A tensor and its qparams, checked.
struct Job {
  Job(const Check& check, const Tensor& input, const Tensor& qparams, std::optional<int64_t> axis,
      std::string_view activation_name)
      : kernel(kernels::active().of[check.floats("x", input)]),
        channels(check.channels(input, axis)),
        activation(check.activation(activation_name)),
        x(dense(input)),
        steps(check.optional_floats("grid", qparams, 4 * channels), channels,
              channels > 1 && x.numel() > 0 ? x.stride(*axis) : std::max<int64_t>(1, x.numel())) {}

  Tensor empty_result() const { return empty_recycled(x.sizes(), x.strides(), x.scalar_type()); }

  // Calls visit(first, rounding) for the elements from `begin` to `end`.
  template <typename Visit>
  void over(int64_t begin, int64_t end, Visit visit) const {
    const Elements from(x);
    steps.over(begin, end, [&](int64_t first, int64_t count, kernels::Steps own) {
      visit(first, kernels::Rounding{from[first], count, activation.min, activation.max, own});
    });
  }

  const kernels::FloatKernels& kernel;
  int64_t channels;
  Activation activation;
  Tensor x;
  ChannelSteps steps;
};

std::tuple<Tensor, Tensor> rounded(const Job& job, bool masked) {
  const Tensor y = job.empty_result();
  const Tensor mask =
      empty_recycled({masked ? divide_up(y.numel(), kernels::kMaskBits) : 0}, at::kByte);
  uint8_t* bits = mask.mutable_data_ptr<uint8_t>();
  const Results to(y);
  in_parallel(y.numel(), [&](int64_t begin, int64_t end) {
    job.over(begin, end, [&](int64_t first, const kernels::Rounding& rounding) {
      job.kernel.fake_quantize(rounding, to[first],
                               masked ? bits + first / kernels::kMaskBits : nullptr);
    });
  });
  return {y, mask};
}

std::tuple<Tensor, Tensor> fake_quantize(const Tensor& x, const Tensor& qparams,
                                         const OptionalTensor& ratio, std::optional<int64_t> axis,
                                         std::string_view activation, bool masked) {
  constexpr Check check("fake_quantize");
  return rounded(Job(check, x, qparams, axis, activation), masked && !ratio);
}

Tensor with_residual(const Check& check, const Tensor& x, const Tensor& residual) {
  check.floats("x", x);
  check.tensor("residual", residual, x.scalar_type());
  check.that(residual.sizes() == x.sizes(), "residual has shape ", residual.sizes(), ", but x has ",
             x.sizes());
  const Tensor own = dense(x);
  Tensor sum = empty_recycled(own.sizes(), own.strides(), own.scalar_type());
  return at::add_out(sum, own, residual);
}

std::tuple<Tensor, Tensor, Tensor> observe_fake_quantize(
    const Tensor& input, const Tensor& min, const Tensor& max, const Tensor& seen,
    const Tensor& skipped, const OptionalTensor& observing, const Tensor& rounding,
    const OptionalTensor& ratio, std::optional<int64_t> axis, std::optional<double> averaging,
    int64_t quant_min, int64_t quant_max, bool symmetric, double least_scale,
    std::string_view activation, const OptionalTensor& residual) {
  constexpr Check check("observe_fake_quantize");
  check.that(!residual || !ratio, "a learned ratio needs the sum itself, and takes no residual");
  const Tensor x = residual ? with_residual(check, input, *residual) : input;
  Ranges ranges(check, x, axis, {min, max, skipped, seen}, averaging);
  check.that(-128 <= quant_min && quant_min < quant_max && quant_max <= 255,
             "the codes must lie within -128..255, not ", quant_min, "..", quant_max);
  check.that(FLT_MIN <= least_scale && least_scale <= FLT_MAX, "least_scale must be positive");
  const float* ratios = check.optional_floats("ratio", ratio, ranges.channels());
  const bool rounds = check.flag("rounding", rounding);
  const Activation bounds = check.activation(activation);

  if (observing && is_observing(check, *observing)) ranges.observe(bounds);
  const Tensor qparams = empty_recycled({ranges.channels(), 4}, at::kFloat);
  float* all_qparams = qparams.mutable_data_ptr<float>();
  ranges.write_qparams({quant_min, quant_max, symmetric, float(least_scale)}, ratios, all_qparams);
  for (int64_t c = 0; c < ranges.channels() && !rounds; ++c) all_qparams[4 * c] = 0;
  const auto [y, mask] = rounded(Job(check, x, qparams, axis, activation), !ratio);
  return {y, mask, qparams};
}

// `dy` where it lies if it has the order of `dx`. Otherwise a copy in `dx`, to be worked on there.
const Tensor& in_order_of(const Tensor& dx, const Tensor& dy) {
  for (int64_t d = 0; d < dy.dim(); ++d) {
    if (dy.size(d) > 1 && dy.stride(d) != dx.stride(d)) return dx.copy_(dy);
  }
  return dy;
}

// Of a dense tensor whose dimensions lie in memory in this order, the outermost first.
at::DimVector strides_for(const Check& check, at::IntArrayRef sizes, at::IntArrayRef order) {
  at::DimVector strides(sizes.size());
  std::iota(strides.begin(), strides.end(), 0);
  check.that(std::ranges::is_permutation(order, strides), "order must list each of ", sizes.size(),
             " dimensions once, not ", order);
  int64_t stride = 1;
  for (const int64_t d : order | std::views::reverse) {
    strides[d] = stride;
    stride *= std::max<int64_t>(1, sizes[d]);
  }
  return strides;
}

Tensor masked_gradient(const Tensor& dy, const Tensor& mask, at::IntArrayRef order) {
  constexpr Check check("masked_gradient");
  const auto kernel = kernels::active().of[check.floats("dy", dy)].masked_gradient;
  check.array("mask", mask, at::kByte, divide_up(dy.numel(), kernels::kMaskBits));
  const at::DimVector strides = strides_for(check, dy.sizes(), order);
  const Tensor dx = empty_recycled(dy.sizes(), strides, dy.scalar_type());
  const Elements from(in_order_of(dx, dy));
  const Results to(dx);
  const uint8_t* bits = mask.const_data_ptr<uint8_t>();
  in_parallel(dx.numel(), [&](int64_t begin, int64_t end) {
    kernel(from[begin], bits + begin / kernels::kMaskBits, end - begin, to[begin]);
  });
  return dx;
}

std::tuple<Tensor, Tensor> learned_gradient(const Tensor& dy, const Tensor& x,
                                            const Tensor& qparams, std::optional<int64_t> axis,
                                            std::string_view activation) {
  constexpr Check check("learned_gradient");
  const Job job(check, x, qparams, axis, activation);
  check.tensor("dy", dy, x.scalar_type());
  check.that(dy.sizes() == x.sizes(), "dy has shape ", dy.sizes(), ", but x has ", x.sizes());
  const Tensor dx = job.empty_result();
  const Elements from(in_order_of(dx, dy));
  const Results to(dx);

  // Each part has sums of its own, which are added in order.
  constexpr int64_t kMostParts = 64;
  const int64_t n = x.numel(), part_size = round_up(n / kMostParts + 1, kChunk * kChunksPerThread);
  const int64_t parts = divide_up(n, part_size);
  std::vector<double> partial(parts * job.channels);
  at::parallel_for(0, parts, 1, [&](int64_t first_part, int64_t last_part) {
    float terms[ChannelSteps::kLongestVarying];
    const int64_t end = std::min(n, last_part * part_size);
    for (int64_t begin = first_part * part_size; begin < end; begin += kChunk) {
      double* sums = &partial[begin / part_size * job.channels];
      const auto add = [&](int64_t first, const kernels::Rounding& rounding) {
        const float sum = job.kernel.learned_gradient(rounding, from[first], to[first], terms);
        if (rounding.steps.vary) return job.steps.add_by_channel(first, rounding.n, terms, sums);
        sums[job.steps.channel_of(first)] += sum;
      };
      job.over(begin, std::min(end, begin + kChunk), add);
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);
  });
  const Tensor result = at::empty({job.channels}, at::TensorOptions(at::kFloat));
  float* totals = result.mutable_data_ptr<float>();
  for (int64_t c = 0; c < job.channels; ++c) {
    double total = 0;
    for (int64_t part = 0; part < parts; ++part) total += partial[part * job.channels + c];
    totals[c] = float(total);
  }
  return {dx, result};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  const std::vector tags{at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides};
  library.def(
      "observe_fake_quantize(Tensor x, Tensor(a!) min, Tensor(b!) max, Tensor(c!) seen, "
      "Tensor(d!) skipped, Tensor? observing, Tensor rounding, Tensor? ratio, int? axis, "
      "float? averaging, int quant_min, int quant_max, bool symmetric, float least_scale, "
      "str activation, Tensor? residual=None) -> (Tensor, Tensor, Tensor)",
      tags);
  library.def(
      "fake_quantize(Tensor x, Tensor grid, Tensor? ratio, int? axis, str activation, bool masked) "
      "-> (Tensor, Tensor)",
      tags);
  library.def("masked_gradient(Tensor dy, Tensor mask, int[] order) -> Tensor", tags);
  library.def(
      "learned_gradient(Tensor dy, Tensor x, Tensor grid, int? axis, str activation) "
      "-> (Tensor, Tensor)",
      tags);
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) {
  library.impl("observe_fake_quantize", observe_fake_quantize);
  library.impl("fake_quantize", fake_quantize);
  library.impl("masked_gradient", masked_gradient);
  library.impl("learned_gradient", learned_gradient);
}

}  // namespace fxq::ops
