// The qparams with which training rounds a weight. python/fxq/ops/neutral/weights.py defines them.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "ops/weight_rows.h"

namespace fxq::ops {
namespace {

std::vector<Peaks> peaks_of(const WeightRows& rows) {
  std::vector<Peaks> peaks(rows.count);
  at::parallel_for(0, rows.count, rows.grain(), [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) peaks[c] = rows.peaks(c);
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

  const std::vector<Peaks> peaks = peaks_of({weight, type, pair_limit});
  const auto gain_of = [&](int64_t c) { return gains ? std::abs(gains[c]) : 1; };
  std::vector<float> own(rows);
  float largest = 0;
  for (int64_t c = 0; c < rows; ++c) {
    float wanted = given && peaks[c].value > 0 ? given[c] : peaks[c].value / float(limit);
    if (ratios) wanted *= ratios[per_channel ? c : 0];
    own[c] = peaks[c].scale_from(wanted);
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
