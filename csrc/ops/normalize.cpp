// Cat, batch norm, activation and quantize in one pass over the floats.
#include <torch/library.h>

#include "engines/sharing.h"
#include "kernels/dispatch.h"
#include "ops/bounds.h"
#include "ops/float_rows.h"
#include "ops/layout.h"

namespace fxq::ops {
namespace {

constexpr Check check("quantize_normalized");
constexpr int64_t kGrain = 1 << 14, kPieceBytes = 64 << 10, kHeadStart = 1024;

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

// Channels-last images side by side, each with its share of the gains and shifts.
class Parts {
 public:
  Parts(at::TensorList parts, const Tensor& gain, const Tensor& shift)
      : gain_(gain.const_data_ptr<float>()),
        shift_(shift.const_data_ptr<float>()),
        channels_(gain.numel()) {
    for (const Tensor& part : parts) {
      if (part.size(1) == 0) continue;
      const Tensor image = in_layout(part, /*channels_last=*/true);
      all_.push_back({image, static_cast<const char*>(image.const_data_ptr()), image.size(1),
                      image.size(1) * image.element_size(), check.floats("parts", part)});
    }
  }

  void quantize(int64_t first, int64_t pixels, float inverse_scale, kernels::Target target,
                uint8_t* y, kernels::Range& range) const {
    int64_t c = 0;
    for (const Part& part : all_) {
      // The parts are too short for the CPU to see each one coming.
      if (const Part* next = &part + 1; next != all_.data() + all_.size()) {
        for (int64_t at = 0; at < std::min(kHeadStart, pixels * next->pixel_bytes); at += 64)
          __builtin_prefetch(next->at(first) + at);
      }
      kernels::active().of[part.type].quantize_normalized(
          {part.at(first), pixels, part.channels, gain_ + c, shift_ + c, inverse_scale, target,
           y + first * channels_ + c, channels_},
          range);
      c += part.channels;
    }
  }

  std::span<const float> normalized(int64_t first, int64_t pixels, Activation clamp) const {
    float *const values = spare_floats(pixels * channels_), *to = values;
    const float *gain = gain_, *shift = shift_;
    for (const Part& part : all_) {
      kernels::active().of[part.type].widen(part.at(first), pixels * part.channels, to);
      for (int64_t pixel = 0; pixel < pixels; ++pixel, to += part.channels) {
        for (int64_t c = 0; c < part.channels; ++c)
          to[c] = std::min(std::max(to[c] * gain[c] + shift[c], clamp.min), clamp.max);
      }
      gain += part.channels, shift += part.channels;
    }
    return {values, to};
  }

 private:
  struct Part {
    Tensor image;
    const char* data;
    int64_t channels, pixel_bytes;
    kernels::FloatType type;

    const char* at(int64_t pixel) const { return data + pixel * pixel_bytes; }
  };

  std::vector<Part> all_;
  const float *gain_, *shift_;
  int64_t channels_;
};

Tensor quantize_normalized(at::TensorList given, const Tensor& gain, const Tensor& shift,
                           const Tensor& qparams, std::string_view activation,
                           const OptionalTensor& bounds) {
  const at::DimVector sizes = checked_sizes(given);
  const int64_t items = sizes[0], channels = sizes[1];
  check.that(gain.numel() == channels, "the norm has ", gain.numel(),
             " channels, but its input has ", channels);
  check.array("gain", gain, at::kFloat, channels);
  check.array("shift", shift, at::kFloat, channels);
  const QParams to = check.qparams("grid", qparams);
  const Activation clamp = check.activation(activation);
  const kernels::Target target = clamp.onto(to);
  const Tensor y = empty_image(sizes, at::kByte, /*channels_last=*/true);
  if (y.numel() == 0) return y;

  const Parts parts(given, gain, shift);
  uint8_t* qdata = y.mutable_data_ptr<uint8_t>();
  const int64_t threads = engines::threads_for(double(y.numel()), kGrain);
  const auto pieces =
      engines::pieces_of(y.numel() / channels / items, divide_up(kPieceBytes, channels), threads);
  const auto first = [&](int64_t i) {
    return i / pieces.count * pieces.rows + pieces.first(i % pieces.count);
  };
  std::vector<kernels::Range> ranges(items * pieces.count);
  engines::share(std::ssize(ranges), threads, [&](int64_t i) {
    kernels::Range range;
    parts.quantize(first(i), pieces.size(i % pieces.count), to.inverse_scale(), target, qdata,
                   range);
    ranges[i] = {std::max(range.min, clamp.min), std::min(range.max, clamp.max), range.skipped};
  });
  const auto values = [&](int64_t i) {
    return parts.normalized(first(i), pieces.size(i % pieces.count), clamp);
  };
  if (bounds) check_bounds(check, *bounds, {items, y.numel() / items, ranges, values});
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
