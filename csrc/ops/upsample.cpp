// Linear upsampling in one to three dimensions. The result keeps the input's qparams.
#include <ATen/Parallel.h>
#include <torch/library.h>

#include <cmath>
#include <vector>

#include "engines/support.h"
#include "kernels/dispatch.h"
#include "ops/layout.h"

namespace fxq::ops {
namespace {

// The two inputs around one output, along one axis.
struct Neighbours {
  int64_t offset[2];  // in bytes
  float weight[2];
};

// Output o lies at input position o * step + start.
std::vector<Neighbours> neighbours(int64_t inputs, int64_t outputs, double step, double start,
                                   int64_t stride) {
  std::vector<Neighbours> result(outputs);
  for (int64_t o = 0; o < outputs; ++o) {
    const double position = std::clamp(double(o) * step + start, 0.0, double(inputs - 1));
    const auto before = int64_t(position);
    const auto past = float(position - double(before));
    result[o] = {{before * stride, std::min(before + 1, inputs - 1) * stride}, {1 - past, past}};
  }
  return result;
}

// The 2^rank corners around an output pixel, with the last axis changing fastest.
struct Corners {
  int64_t count = 1;
  const uint8_t* pixels[8];
  float weights[8] = {1};

  Corners split(const Neighbours& along) const {
    Corners finer{2 * count, {}, {}};
    for (int64_t i = 0; i < 2 * count; ++i) {
      finer.pixels[i] = pixels[i / 2] + along.offset[i % 2];
      finer.weights[i] = weights[i / 2] * along.weight[i % 2];
    }
    return finer;
  }
};

Tensor upsample_linear(const Tensor& input, at::IntArrayRef size, at::ArrayRef<double> steps,
                       at::ArrayRef<double> starts) {
  constexpr Check check("upsample_linear");
  check.tensor("x", input, at::kByte);
  const int64_t rank = input.dim() - 2;
  check.that(1 <= rank && rank <= 3, "x must have 3 to 5 dimensions, not ", input.dim());
  check.sizes("the image's size", input.sizes().slice(2), rank, 1);
  check.sizes("size", size, rank, 1);
  for (const at::ArrayRef<double> values : {steps, starts}) {
    const auto usable = [](double value) { return std::abs(value) <= kMaxExtent; };
    check.that(std::ssize(values) == rank && std::all_of(values.begin(), values.end(), usable),
               "steps and starts must each hold ", rank, " finite values, not ", values);
  }

  const Tensor x = in_layout(input, /*channels_last=*/true);
  at::DimVector sizes{x.size(0), x.size(1)};
  sizes.append(size.begin(), size.end());
  const Tensor y = empty_image(sizes, at::kByte, /*channels_last=*/true);
  if (y.numel() == 0) return y;
  std::vector<std::vector<Neighbours>> axes;
  for (int64_t d = 0; d < rank; ++d) {
    axes.push_back(neighbours(x.size(2 + d), size[d], steps[d], starts[d], x.stride(2 + d)));
  }

  const auto blend = kernels::active().blend;
  const uint8_t* image = x.const_data_ptr<uint8_t>();
  uint8_t* output = y.mutable_data_ptr<uint8_t>();
  const int64_t channels = x.size(1), line_size = size.back() * channels;
  const int64_t lines = y.numel() / line_size, lines_per_image = lines / x.size(0);
  at::parallel_for(0, lines, divide_up(1 << 14, line_size), [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      Corners outer{1, {image + line / lines_per_image * x.stride(0)}, {1}};
      for (int64_t d = 0, inner = lines_per_image; d < rank - 1; ++d) {
        inner /= size[d];
        outer = outer.split(axes[d][line / inner % size[d]]);
      }
      uint8_t* to = output + line * line_size;
      for (const Neighbours& along : axes.back()) {
        const Corners corners = outer.split(along);
        blend({corners.pixels, corners.count, channels}, corners.weights, to);
        to += channels;
      }
    }
  });
  return y;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def("upsample_linear(Tensor x, int[] size, float[] steps, float[] starts) -> Tensor");
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) { library.impl("upsample_linear", upsample_linear); }

}  // namespace fxq::ops
