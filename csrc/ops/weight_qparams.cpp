// The qparams with which training rounds a weight. python/fxq/ops/neutral/weights.py defines them.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "kernels/dispatch.h"
#include "ops/checks.h"

namespace fxq::ops {
namespace {

constexpr float kPairMeanLimit = 127.99f / 2;
constexpr int64_t kGrain = 1 << 15;

// Pairs are neighbours in [spatial..., in_channel] order. A row is read where it lies, as
// [inputs][taps], so most pairs are `taps` apart. With an odd number of inputs, the others join the
// last input of one tap to the first of the next.
class Pairing {
 public:
  Pairing(int64_t inputs, int64_t taps) : taps_(taps), last_input_((inputs - 1) * taps) {
    starts_pair_.reserve(inputs * taps);
    for (int64_t input = 0; input < inputs; ++input) {
      for (int64_t tap = 0; tap < taps; ++tap) {
        starts_pair_.push_back((tap * inputs + input) % 2 ? 0 : -1);
      }
    }
  }

  float largest_mean(const kernels::FloatKernels& kernel, const char* row, int64_t bytes) const {
    const int32_t* starts = starts_pair_.data();
    return std::max(kernel.largest_pair_mean(row, row + taps_ * bytes, starts, last_input_),
                    kernel.largest_pair_mean(row + last_input_ * bytes, row + bytes,
                                             starts + last_input_, taps_ - 1));
  }

 private:
  int64_t taps_, last_input_;
  std::vector<int32_t> starts_pair_;
};

struct Peaks {
  float value = 0;
  float pair_mean = 0;
};

std::vector<Peaks> peaks_of(const Tensor& weight, kernels::FloatType type, bool pairs) {
  const bool in_pair_order = weight.movedim(1, -1).is_contiguous();
  const Tensor rows = in_pair_order ? weight : weight.contiguous();
  const int64_t size = rows.numel() / rows.size(0), bytes = rows.element_size();
  const int64_t inputs = in_pair_order ? size : rows.size(1);
  const Pairing pairing(inputs, size / inputs);
  const kernels::FloatKernels& kernel = kernels::active().of[type];
  const auto* data = static_cast<const char*>(rows.const_data_ptr());
  std::vector<Peaks> peaks(rows.size(0));
  at::parallel_for(0, rows.size(0), 1 + kGrain / size, [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      const char* row = data + c * size * bytes;
      kernels::Range range;
      kernel.min_max(row, size, range);
      peaks[c] = {std::max({0.0f, -range.min, range.max}),
                  pairs ? pairing.largest_mean(kernel, row, bytes) : 0};
    }
  });
  return peaks;
}

std::tuple<Tensor, Tensor> weight_qparams(const Tensor& weight, const OptionalTensor& gain,
                                          const OptionalTensor& scale, const OptionalTensor& ratio,
                                          const Tensor& rounding, int64_t limit, bool pair_limit,
                                          bool per_channel, double least_scale) {
  constexpr Check check("weight_qparams");
  const kernels::FloatType type = check.floats("weight", weight);
  check.that(weight.dim() >= 2 && weight.numel() > 0, "weight cannot have shape ", weight.sizes());
  check.that(1 <= limit && limit <= 127, "limit must be from 1 to 127, not ", limit);
  check.that(FLT_MIN <= least_scale && least_scale <= FLT_MAX, "least_scale must be positive");
  const int64_t rows = weight.size(0);
  const float* gains = check.optional_floats("gain", gain, rows);
  const float* given = check.optional_floats("scale", scale, rows);
  const float* ratios = check.optional_floats("ratio", ratio, per_channel ? rows : 1);
  const bool rounds = check.flag("rounding", rounding);

  const std::vector<Peaks> peaks = peaks_of(weight, type, pair_limit);
  const auto gain_of = [&](int64_t c) { return gains ? std::abs(gains[c]) : 1; };
  std::vector<float> own(rows);
  float largest = 0;
  for (int64_t c = 0; c < rows; ++c) {
    float wanted = given && peaks[c].value > 0 ? given[c] : peaks[c].value / float(limit);
    if (ratios) wanted *= ratios[per_channel ? c : 0];
    own[c] = std::clamp(std::max(wanted, peaks[c].pair_mean / kPairMeanLimit), FLT_MIN, FLT_MAX);
    largest = std::max(largest, own[c] * gain_of(c));
  }

  const at::TensorOptions floats(at::kFloat);
  const Tensor qparams = at::empty({rows, 4}, floats), folded_scale = at::empty({rows}, floats);
  float *all_qparams = qparams.mutable_data_ptr<float>(),
        *folded = folded_scale.mutable_data_ptr<float>();
  for (int64_t c = 0; c < rows; ++c, all_qparams += 4) {
    const float needed = own[c] * gain_of(c);
    folded[c] = std::max(per_channel ? needed : largest, float(least_scale));
    const bool raised = folded[c] > needed && gain_of(c) > 0;
    const float step = raised ? std::min(folded[c] / gain_of(c), FLT_MAX) : own[c];
    all_qparams[0] = rounds ? step : 0, all_qparams[1] = 0, all_qparams[2] = -float(limit),
    all_qparams[3] = float(limit);
  }
  return {qparams, folded_scale};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def(
      "weight_qparams(Tensor weight, Tensor? gain, Tensor? scale, Tensor? ratio, Tensor rounding, "
      "int limit, bool pair_limit, bool per_channel, float least_scale) -> (Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) { library.impl("weight_qparams", weight_qparams); }

}  // namespace fxq::ops
