// Pooling in one to three dimensions. The ops differ in where their windows lie, and in what they
// do with one.
#include <ATen/Parallel.h>
#include <torch/library.h>

#include <vector>

#include "engines/support.h"
#include "kernels/dispatch.h"
#include "ops/layout.h"

namespace fxq::ops {
namespace {

// Sums of this many values fit int32.
constexpr int64_t kMaxTaps = int64_t{1} << 23;

// The part of one window that lies inside the image, along one axis.
struct Span {
  int64_t first = 0;
  int64_t count = 1;
  int64_t step = 1;
  int64_t divisor = 1;  // this axis's factor of an average's divisor
};

struct PoolAxis {
  int64_t input = 1;
  std::vector<Span> spans{Span{}};  // one for each output
};

using Axes = std::vector<PoolAxis>;

at::IntArrayRef spatial_sizes(const Check& check, const Tensor& x, int64_t rank) {
  check.tensor("x", x, at::kByte);
  check.that(1 <= rank && rank <= 3, "pooling has one to three dimensions, not ", rank);
  check.that(x.dim() == rank + 1 || x.dim() == rank + 2, "x must have ", rank + 1, " or ", rank + 2,
             " dimensions, but has shape ", x.sizes());
  const at::IntArrayRef sizes = x.sizes().slice(x.dim() - rank);
  check.sizes("the image's size", sizes, rank, 1);
  return sizes;
}

struct Sliding {
  at::IntArrayRef kernel, stride, padding, dilation;
  bool ceil_mode;
  bool count_padding;
};

Axes sliding_axes(const Check& check, const Tensor& x, const Sliding& window) {
  const int64_t rank = std::ssize(window.kernel);
  const at::IntArrayRef sizes = spatial_sizes(check, x, rank);
  check.sizes("kernel_size", window.kernel, rank, 1);
  check.sizes("stride", window.stride, rank, 1);
  check.sizes("padding", window.padding, rank, 0);
  check.sizes("dilation", window.dilation, rank, 1);
  Axes axes;
  for (int64_t d = 0; d < rank; ++d) {
    const int64_t size = sizes[d], kernel = window.kernel[d], stride = window.stride[d];
    const int64_t pad = window.padding[d], step = window.dilation[d];
    check.that(2 * pad <= kernel, "padding ", pad, " is more than half of kernel size ", kernel);
    const int64_t slack =
        size + 2 * pad - (kernel - 1) * step - 1 + (window.ceil_mode ? stride - 1 : 0);
    check.that(slack >= 0, "kernel ", window.kernel, " does not fit an image of ", sizes);
    PoolAxis& axis = axes.emplace_back(PoolAxis{size, {}});
    for (int64_t start = -pad; start <= slack - pad; start += stride) {
      if (window.ceil_mode && start >= size) break;
      const int64_t skipped = start < 0 ? divide_up(-start, step) : 0;
      const int64_t count =
          std::max<int64_t>(0, std::min(kernel, divide_up(size - start, step)) - skipped);
      const int64_t padded = std::min(kernel, size + pad - start);
      axis.spans.push_back(
          {start + skipped * step, count, step, window.count_padding ? padded : count});
    }
  }
  return axes;
}

Axes adaptive_axes(const Check& check, const Tensor& x, at::IntArrayRef output_size) {
  const int64_t rank = std::ssize(output_size);
  const at::IntArrayRef sizes = spatial_sizes(check, x, rank);
  check.sizes("output_size", output_size, rank, 0);
  Axes axes;
  for (int64_t d = 0; d < rank; ++d) {
    const int64_t size = sizes[d], outputs = output_size[d];
    check.that(outputs <= kMaxTaps, "output_size ", output_size, " is too large");
    PoolAxis& axis = axes.emplace_back(PoolAxis{size, {}});
    for (int64_t o = 0; o < outputs; ++o) {
      const int64_t first = o * size / outputs, count = divide_up((o + 1) * size, outputs) - first;
      axis.spans.push_back({first, count, 1, count});
    }
  }
  return axes;
}

int64_t most_taps(const Check& check, const Axes& axes) {
  int64_t taps = 1;
  for (const PoolAxis& axis : axes) {
    taps *= std::ranges::max(axis.spans, {}, &Span::count).count;
    check.that(taps <= kMaxTaps, "a window may hold at most 2^23 pixels");
  }
  return std::max<int64_t>(1, taps);
}

// Calls reduce(taps, divisor, output pixel) for each window.
template <typename Reduce>
Tensor pool(const Check& check, const Tensor& input, Axes axes, Reduce reduce) {
  const bool batched = input.dim() == std::ssize(axes) + 2;
  const Tensor x = in_layout(batched ? input : input.unsqueeze(0), /*channels_last=*/true);
  const int64_t channels = x.size(1);
  at::DimVector sizes{x.size(0), channels};
  for (const PoolAxis& axis : axes) sizes.push_back(std::ssize(axis.spans));
  const Tensor y = empty_image(sizes, at::kByte, /*channels_last=*/true);
  if (y.numel() == 0) return batched ? y : y.squeeze(0);

  axes.insert(axes.begin(), 3 - axes.size(), PoolAxis{});
  const PoolAxis &depth = axes[0], &height = axes[1], &width = axes[2];
  const int64_t capacity = most_taps(check, axes), line_size = std::ssize(width.spans) * channels;
  const uint8_t* image = x.const_data_ptr<uint8_t>();
  uint8_t* output = y.mutable_data_ptr<uint8_t>();
  const int64_t grain = divide_up(divide_up(1 << 16, line_size), capacity);
  at::parallel_for(0, y.numel() / line_size, grain, [&](int64_t begin, int64_t end) {
    std::vector<const uint8_t*> pixels(capacity);
    for (int64_t line = begin; line < end; ++line) {
      const int64_t plane = line / std::ssize(height.spans), n = plane / std::ssize(depth.spans);
      const Span z = depth.spans[plane % depth.spans.size()];
      const Span v = height.spans[line % height.spans.size()];
      uint8_t* to = output + line * line_size;
      for (const Span& h : width.spans) {
        const uint8_t** tap = pixels.data();
        for (int64_t i = 0; i < z.count; ++i) {
          for (int64_t j = 0; j < v.count; ++j) {
            const int64_t row =
                (n * depth.input + z.first + i * z.step) * height.input + v.first + j * v.step;
            for (int64_t k = 0; k < h.count; ++k) {
              *tap++ = image + (row * width.input + h.first + k * h.step) * channels;
            }
          }
        }
        reduce(kernels::Taps{pixels.data(), tap - pixels.data(), channels},
               double(z.divisor) * double(v.divisor) * double(h.divisor), to);
        to += channels;
      }
    }
  });
  return batched ? y : y.squeeze(0);
}

Tensor maximum(const Check& check, const Tensor& x, Axes axes) {
  const auto kernel = kernels::active().max_pool;
  return pool(check, x, std::move(axes),
              [=](kernels::Taps taps, double, uint8_t* y) { kernel(taps, y); });
}

Tensor average(const Check& check, const Tensor& x, const Tensor& x_qparams, const Tensor& qparams,
               Axes axes, std::optional<int64_t> divisor_override) {
  const int64_t rank = std::ssize(axes), channels = x.size(-rank - 1);
  const QParams from = check.qparams("x_grid", x_qparams, channels, rank),
                to = check.qparams("grid", qparams);
  const float ratio = check.multiplier(from.scale / to.scale);
  std::vector<float> ratios(from.channels.scale ? channels : 0);
  for (size_t c = 0; c < ratios.size(); ++c) ratios[c] = from.channels.scale[c] / to.scale;
  const kernels::ChannelQParams each{ratios.empty() ? nullptr : ratios.data(),
                                     from.channels.zero_point};
  const auto kernel = kernels::active().average_pool;
  return pool(check, x, std::move(axes), [&](kernels::Taps taps, double divisor, uint8_t* y) {
    const float by = divisor_override ? float(*divisor_override) : float(divisor);
    kernel(taps, {from.zero_point(), ratio, each, by, to.target}, y);
  });
}

Tensor max_pool(const Tensor& x, at::IntArrayRef kernel_size, at::IntArrayRef stride,
                at::IntArrayRef padding, at::IntArrayRef dilation, bool ceil_mode) {
  constexpr Check check("max_pool");
  const Sliding window{kernel_size, stride, padding, dilation, ceil_mode, false};
  return maximum(check, x, sliding_axes(check, x, window));
}

Tensor adaptive_max_pool(const Tensor& x, at::IntArrayRef output_size) {
  constexpr Check check("adaptive_max_pool");
  return maximum(check, x, adaptive_axes(check, x, output_size));
}

Tensor avg_pool(const Tensor& x, const Tensor& x_qparams, const Tensor& qparams,
                at::IntArrayRef kernel_size, at::IntArrayRef stride, at::IntArrayRef padding,
                bool ceil_mode, bool count_include_pad, std::optional<int64_t> divisor_override) {
  constexpr Check check("avg_pool");
  check.that(divisor_override != 0, "divisor_override must not be zero");
  const std::vector<int64_t> dilation(kernel_size.size(), 1);
  const Sliding window{kernel_size, stride, padding, dilation, ceil_mode, count_include_pad};
  return average(check, x, x_qparams, qparams, sliding_axes(check, x, window), divisor_override);
}

Tensor adaptive_avg_pool(const Tensor& x, const Tensor& x_qparams, const Tensor& qparams,
                         at::IntArrayRef output_size) {
  constexpr Check check("adaptive_avg_pool");
  return average(check, x, x_qparams, qparams, adaptive_axes(check, x, output_size), std::nullopt);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def(
      "max_pool(Tensor x, int[] kernel_size, int[] stride, int[] padding, int[] dilation, "
      "bool ceil_mode) -> Tensor");
  library.def("adaptive_max_pool(Tensor x, SymInt[] output_size) -> Tensor");
  library.def(
      "avg_pool(Tensor x, Tensor x_grid, Tensor grid, int[] kernel_size, int[] stride, "
      "int[] padding, bool ceil_mode, bool count_include_pad, int? divisor_override) -> Tensor");
  library.def(
      "adaptive_avg_pool(Tensor x, Tensor x_grid, Tensor grid, SymInt[] output_size) -> Tensor");
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) {
  library.impl("max_pool", max_pool);
  library.impl("adaptive_max_pool", adaptive_max_pool);
  library.impl("avg_pool", avg_pool);
  library.impl("adaptive_avg_pool", adaptive_avg_pool);
}

}  // namespace fxq::ops
