// quantize, dequantize and add. Results keep the memory order of their input.
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include "kernels/dispatch.h"
#include "ops/layout.h"

namespace fxq::ops {
namespace {

constexpr int64_t kGrain = 1 << 15;

Tensor empty_in_order_of(const Tensor& model, at::ScalarType dtype) {
  return at::empty_strided(model.sizes(), model.strides(), at::TensorOptions(dtype));
}

Tensor quantize(const Tensor& input, const Tensor& grid) {
  constexpr Check check("quantize");
  const auto kernel = kernels::active().of[check.floats("x", input)].quantize;
  const Grid to = check.grid("grid", grid);
  const Tensor x = dense(input), y = empty_in_order_of(x, at::kByte);
  const auto* from = static_cast<const char*>(x.const_data_ptr());
  uint8_t* codes = y.mutable_data_ptr<uint8_t>();
  at::parallel_for(0, x.numel(), kGrain, [&](int64_t begin, int64_t end) {
    kernel(from + begin * x.element_size(), end - begin, to.inverse_scale(), to.target,
           codes + begin);
  });
  return y;
}

Tensor dequantize(const Tensor& input, const Tensor& grid) {
  constexpr Check check("dequantize");
  check.tensor("x", input, at::kByte);
  const Grid from = check.grid("grid", grid);
  const Tensor x = dense(input), y = empty_in_order_of(x, at::kFloat);
  const uint8_t* codes = x.const_data_ptr<uint8_t>();
  float* values = y.mutable_data_ptr<float>();
  at::parallel_for(0, x.numel(), kGrain, [&](int64_t begin, int64_t end) {
    kernels::active().dequantize({codes + begin, from.zero_point(), from.scale}, end - begin,
                                 values + begin);
  });
  return y;
}

Tensor add(const Tensor& a, const Tensor& a_grid, const Tensor& b, const Tensor& b_grid,
           const Tensor& grid, std::string_view activation) {
  constexpr Check check("add");
  check.tensor("a", a, at::kByte);
  check.tensor("b", b, at::kByte);
  const Grid first = check.grid("a_grid", a_grid), second = check.grid("b_grid", b_grid);
  const Grid to = check.grid("grid", grid);
  const kernels::Target target = check.activation(activation).onto(to);
  const float a_multiplier = check.multiplier(first.scale / to.scale);
  const float b_multiplier = check.multiplier(second.scale / to.scale);

  const Tensor x = dense(a.expand(at::infer_size_dimvector(a.sizes(), b.sizes())));
  const Tensor other = laid_out_like(b, x), y = empty_in_order_of(x, at::kByte);
  const uint8_t *left = x.const_data_ptr<uint8_t>(), *right = other.const_data_ptr<uint8_t>();
  uint8_t* codes = y.mutable_data_ptr<uint8_t>();
  at::parallel_for(0, x.numel(), kGrain, [&](int64_t begin, int64_t end) {
    kernels::active().add({left + begin, first.zero_point(), a_multiplier},
                          {right + begin, second.zero_point(), b_multiplier}, end - begin, target,
                          codes + begin);
  });
  return y;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def("quantize(Tensor x, Tensor grid) -> Tensor");
  library.def("dequantize(Tensor x, Tensor grid) -> Tensor");
  library.def(
      "add(Tensor a, Tensor a_grid, Tensor b, Tensor b_grid, Tensor grid, str activation) "
      "-> Tensor");
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) {
  library.impl("quantize", quantize);
  library.impl("dequantize", dequantize);
  library.impl("add", add);
}

}  // namespace fxq::ops
