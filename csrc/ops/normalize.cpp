// Cat, batch norm, activation and quantize in one pass over the floats.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <torch/library.h>

#include "engines/sharing.h"
#include "kernels/dispatch.h"
#include "ops/bounds.h"
#include "ops/layout.h"
#include "ops/statistics.h"

namespace fxq::ops {
namespace {

constexpr Check check("quantize_normalized");
constexpr int64_t kGrain = 1 << 14, kPieceBytes = 32 << 10;

// Of all the parts, joined along their channels.
at::DimVector checked_sizes(at::TensorList parts) {
  check.that(!parts.empty() && parts[0].dim() >= 2, "it needs tensors with a batch and channels");
  at::DimVector sizes(parts[0].sizes());
  int64_t channels = 0;
  for (const Tensor& part : parts) {
    check.floats("parts", part);
    if (part.dim() > 1) channels += sizes[1] = part.size(1);
    check.that(part.sizes() == at::IntArrayRef(sizes),
               "the parts may differ only in their channels, but have shapes ", parts[0].sizes(),
               " and ", part.sizes());
  }
  sizes[1] = channels;
  return sizes;
}

Tensor quantize_normalized(at::TensorList parts, const Tensor& gain, const Tensor& shift,
                           const Tensor& qparams, std::string_view activation,
                           const OptionalTensor& bounds) {
  const at::DimVector sizes = checked_sizes(parts);
  const int64_t channels = sizes[1];
  check.that(gain.numel() == channels, "the norm has ", gain.numel(),
             " channels, but its input has ", channels);
  check.array("gain", gain, at::kFloat, channels);
  check.array("shift", shift, at::kFloat, channels);
  const QParams to = check.qparams("grid", qparams);
  const Activation clamp = check.activation(activation);
  const kernels::Target target = clamp.onto(to);
  const Tensor y = empty_image(sizes, at::kByte, /*channels_last=*/true);
  if (y.numel() == 0) return y;

  std::vector<std::pair<Tensor, kernels::FloatType>> images;
  for (const Tensor& part : parts) {
    if (part.size(1) > 0)
      images.emplace_back(in_layout(part, /*channels_last=*/true), check.floats("parts", part));
  }
  uint8_t* qdata = y.mutable_data_ptr<uint8_t>();
  const int64_t threads = engines::threads_for(double(y.numel()), kGrain);
  const auto pieces =
      engines::pieces_of(y.numel() / channels, divide_up(kPieceBytes, channels), threads);
  std::vector<kernels::Range> ranges(pieces.count);
  engines::share(pieces.count, threads, [&](int64_t piece) {
    const int64_t first = pieces.first(piece);
    int64_t c = 0;
    for (const auto& [image, type] : images) {
      const int64_t own = image.size(1), start = first * own * image.element_size();
      kernels::active().of[type].quantize_normalized(
          {static_cast<const char*>(image.const_data_ptr()) + start, pieces.size(piece), own,
           gain.const_data_ptr<float>() + c, shift.const_data_ptr<float>() + c, to.inverse_scale(),
           target, qdata + first * channels + c, channels},
          ranges[piece]);
      c += own;
    }
  });
  kernels::Range all;
  for (const kernels::Range& range : ranges) all = joined(all, range);
  all.min = std::max(all.min, clamp.min), all.max = std::min(all.max, clamp.max);
  const auto normalized = [&] {
    const Tensor joined = at::cat(parts, 1).to(at::kFloat).movedim(1, -1);
    return (joined * gain.flatten() + shift.flatten()).clamp(clamp.min, clamp.max);
  };
  if (bounds) check_bounds(check, *bounds, all, normalized);
  return y;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def(
      "quantize_normalized(Tensor[] parts, Tensor gain, Tensor shift, Tensor grid, str activation, "
      "Tensor? bounds=None) -> Tensor");
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) { library.impl("quantize_normalized", quantize_normalized); }

}  // namespace fxq::ops
