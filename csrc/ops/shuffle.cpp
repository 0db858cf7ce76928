// A channel shuffle that leaves a channels-last image so, where torch's views would transpose it.
#include <ATen/InferSize.h>
#include <ATen/Parallel.h>
#include <torch/library.h>

#include "ops/checks.h"
#include "ops/layout.h"

namespace fxq::ops {
namespace {

constexpr int64_t kGrain = 1 << 15;

// With the count of groups fixed, compilers vectorise this.
template <typename Count>
void interleave(const uint8_t* __restrict from, uint8_t* __restrict to, int64_t pixels,
                Count groups, int64_t size) {
  for (; pixels > 0; --pixels, from += groups * size, to += groups * size) {
    for (int64_t i = 0; i < size; ++i) {
      for (int64_t group = 0; group < groups; ++group)
        to[i * groups + group] = from[group * size + i];
    }
  }
}

// x.reshape(split).transpose(1, 2).reshape(sizes)
Tensor shuffle(const Tensor& x, at::IntArrayRef split, at::IntArrayRef sizes) {
  constexpr Check check("shuffle");
  check.tensor("x", x, at::kByte);
  const bool is_image =
      x.dim() == 4 && x.numel() > 0 && x.is_contiguous(at::MemoryFormat::ChannelsLast);
  const at::DimVector parts = at::infer_size_dv(split, x.numel());
  if (!is_image || at::infer_size_dv(sizes, x.numel()) != at::DimVector(x.sizes()) ||
      parts.size() != 5 || parts[0] != x.size(0) || parts[1] * parts[2] != x.size(1)) {
    return x.reshape(split).transpose(1, 2).contiguous().reshape(sizes);
  }
  const Tensor y = empty_image(x.sizes(), at::kByte, /*channels_last=*/true);
  const int64_t channels = x.size(1);
  const uint8_t* from = x.const_data_ptr<uint8_t>();
  uint8_t* to = y.mutable_data_ptr<uint8_t>();
  at::parallel_for(0, x.numel() / channels, kGrain / channels + 1, [&](int64_t begin, int64_t end) {
    const auto with = [&](auto groups) {
      interleave(from + begin * channels, to + begin * channels, end - begin, groups, parts[2]);
    };
    parts[1] == 2 ? with(std::integral_constant<int64_t, 2>{}) : with(parts[1]);
  });
  return y;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxq_private, library) {
  library.def("shuffle(Tensor x, int[] split, int[] sizes) -> Tensor", shuffle);
}

}  // namespace fxq::ops
