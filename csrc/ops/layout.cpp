#include "ops/layout.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty_strided.h>

#include "engines/support.h"
#include "kernels/dispatch.h"
#include "ops/recycler.h"

namespace fxq::ops {
namespace {

at::DimVector strides_for(at::IntArrayRef sizes, bool channels_last) {
  at::DimVector strides(sizes.size());
  uint64_t stride = 1;  // unsigned, since sizes too large to allocate may wrap it
  const auto place = [&](size_t dim) {
    strides[dim] = int64_t(stride);
    stride *= std::max<int64_t>(1, sizes[dim]);
  };
  if (channels_last) place(1);
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (!channels_last || dim != 1) place(dim);
  }
  return strides;
}

bool has_strides(const Tensor& x, at::IntArrayRef strides) {
  for (int64_t dim = 0; dim < x.dim(); ++dim) {
    if (x.size(dim) > 1 && x.stride(dim) != strides[dim]) return false;
  }
  return true;
}

bool has_layout(const Tensor& image, bool channels_last) {
  return has_strides(image, strides_for(image.sizes(), channels_last));
}

void transpose_images(const Tensor& from, const Tensor& to, bool to_channels_last) {
  constexpr int64_t kPixels = 256;
  const int64_t channels = from.size(1), pixels = from.numel() / from.size(0) / channels;
  const int64_t bytes = from.element_size(), chunks = divide_up(pixels, kPixels);
  const auto& table = kernels::active();
  const auto transpose = bytes == 1 ? table.transpose_bytes : table.transpose_floats;
  const auto* source = static_cast<const char*>(from.const_data_ptr());
  auto* destination = static_cast<char*>(to.mutable_data_ptr());
  const int64_t grain = divide_up(1 << 16, channels * std::min(pixels, kPixels));
  at::parallel_for(0, from.size(0) * chunks, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t image = i / chunks * channels * pixels, first = i % chunks * kPixels;
      const int64_t planar = (image + first) * bytes, packed = (image + first * channels) * bytes;
      const int64_t count = std::min(kPixels, pixels - first);
      if (to_channels_last) {
        transpose({source + planar, pixels, destination + packed, channels, channels, count});
      } else {
        transpose({source + packed, channels, destination + planar, pixels, count, channels});
      }
    }
  });
}

}  // namespace

Tensor empty_image(at::IntArrayRef sizes, at::ScalarType dtype, bool channels_last) {
  return empty_recycled(sizes, strides_for(sizes, channels_last), dtype);
}

Tensor in_layout(const Tensor& image, bool channels_last) {
  if (has_layout(image, channels_last)) return image;
  const Tensor result = empty_image(image.sizes(), image.scalar_type(), channels_last);
  const bool has_kernel = image.element_size() == 1 || image.element_size() == sizeof(float);
  if (has_kernel && image.numel() > 0 && has_layout(image, !channels_last)) {
    transpose_images(image, result, channels_last);
    return result;
  }
  return result.copy_(image);
}

Tensor dense(const Tensor& x) { return x.is_non_overlapping_and_dense() ? x : x.clone(); }

Tensor laid_out_like(const Tensor& x, const Tensor& model) {
  if (x.sizes() == model.sizes()) {
    if (has_strides(x, model.strides())) return x;
    for (const bool channels_last : {true, false}) {
      if (x.dim() > 2 && has_layout(model, channels_last)) return in_layout(x, channels_last);
    }
  }
  return at::empty_strided(model.sizes(), model.strides(), x.options()).copy_(x);
}

}  // namespace fxq::ops
