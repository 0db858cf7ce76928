// Ops that treat every element alike. Results keep the memory order of their input.
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <torch/library.h>

#include <cstring>

#include "kernels/dispatch.h"
#include "ops/layout.h"
#include "ops/recycler.h"

namespace fxq::ops {
namespace {

constexpr int64_t kGrain = 1 << 15;

Tensor empty_in_order_of(const Tensor& model, at::ScalarType dtype) {
  return empty_recycled(model.sizes(), model.strides(), dtype);
}

// Its readers are depthwise convs, so the result is channels-last.
Tensor quantize_channels(const Check& check, const Tensor& input, const Tensor& qparams) {
  const auto kernel = kernels::active().of[check.floats("x", input)].quantize_columns;
  const int64_t rank = qparams.dim() - 2;
  check.that(input.dim() == rank + 1 || input.dim() == rank + 2, "a grid of shape ",
             qparams.sizes(), " does not fit x of shape ", input.sizes());
  const bool batched = input.dim() == rank + 2;
  const int64_t channels = input.size(batched);
  const QParams to = check.qparams("grid", qparams, channels, rank);
  const Tensor x = in_layout(batched ? input : input.unsqueeze(0), /*channels_last=*/true);
  const Tensor y = empty_image(x.sizes(), at::kByte, /*channels_last=*/true);
  std::vector<float> inverse(channels);
  for (int64_t c = 0; c < channels; ++c) inverse[c] = 1.0f / to.channels.scale[c];
  const auto* from = static_cast<const char*>(x.const_data_ptr());
  uint8_t* qdata = y.mutable_data_ptr<uint8_t>();
  at::parallel_for(0, x.numel() / channels, kGrain / channels + 1, [&](int64_t begin, int64_t end) {
    kernel({from + begin * channels * x.element_size(),
            end - begin,
            channels,
            inverse.data(),
            to.channels.zero_point,
            {0, to.target.min, to.target.max},
            qdata + begin * channels});
  });
  return batched ? y : y.squeeze(0);
}

Tensor quantize(const Tensor& input, const Tensor& qparams) {
  constexpr Check check("quantize");
  if (qparams.defined() && qparams.dim() > 1) return quantize_channels(check, input, qparams);
  const auto kernel = kernels::active().of[check.floats("x", input)].quantize;
  const QParams to = check.qparams("grid", qparams);
  const Tensor x = dense(input), y = empty_in_order_of(x, at::kByte);
  const auto* from = static_cast<const char*>(x.const_data_ptr());
  uint8_t* qdata = y.mutable_data_ptr<uint8_t>();
  at::parallel_for(0, x.numel(), kGrain, [&](int64_t begin, int64_t end) {
    kernel(from + begin * x.element_size(), end - begin, to.inverse_scale(), to.target,
           qdata + begin);
  });
  return y;
}

Tensor dequantize(const Tensor& input, const Tensor& qparams) {
  constexpr Check check("dequantize");
  check.tensor("x", input, at::kByte);
  const QParams from = check.qparams("grid", qparams);
  const Tensor x = dense(input), y = empty_in_order_of(x, at::kFloat);
  const uint8_t* qdata = x.const_data_ptr<uint8_t>();
  float* values = y.mutable_data_ptr<float>();
  at::parallel_for(0, x.numel(), kGrain, [&](int64_t begin, int64_t end) {
    kernels::active().dequantize({qdata + begin, from.zero_point(), from.scale}, end - begin,
                                 values + begin);
  });
  return y;
}

Tensor lookup(const Tensor& input, const Tensor& table) {
  constexpr Check check("lookup");
  check.tensor("x", input, at::kByte);
  check.array("table", table, at::kByte, 256);
  const Tensor x = dense(input), y = empty_in_order_of(x, at::kByte);
  const uint8_t *from = x.const_data_ptr<uint8_t>(), *entries = table.const_data_ptr<uint8_t>();
  uint8_t* to = y.mutable_data_ptr<uint8_t>();
  at::parallel_for(0, x.numel(), kGrain, [&](int64_t begin, int64_t end) {
    kernels::active().lookup(from + begin, end - begin, entries, to + begin);
  });
  return y;
}

constexpr int64_t kPiece = 1024;

// `count` values that are `stride` apart, side by side.
const uint8_t* adjacent(const char* data, int64_t stride, int64_t count, uint8_t* piece) {
  if (stride == 1) return reinterpret_cast<const uint8_t*>(data);
  if (stride == 0) return static_cast<uint8_t*>(std::memset(piece, *data, count));
  for (int64_t i = 0; i < count; ++i) piece[i] = uint8_t(data[i * stride]);
  return piece;
}

using BinaryKernel = decltype(kernels::Kernels::add);

// A broadcast operand is read where it lies: a gate of [N, C, 1, 1] is one short run for each
// pixel.
Tensor binary(BinaryKernel kernel, const Tensor& a, kernels::Operand first, const Tensor& b,
              kernels::Operand second, kernels::Target target) {
  Tensor y;
  auto iterator =
      at::TensorIteratorConfig().add_output(y).add_const_input(a).add_const_input(b).build();
  iterator.for_each([&](char** data, const int64_t* strides, int64_t size, int64_t runs) {
    uint8_t pieces[2][kPiece];
    kernels::Operand operands[2] = {first, second};
    for (int64_t run = 0; run < runs; ++run) {
      for (int64_t start = 0; start < size; start += kPiece) {
        const int64_t count = std::min(kPiece, size - start);
        const auto at = [&](int i) { return data[i] + run * strides[3 + i] + start * strides[i]; };
        for (int i : {0, 1})
          operands[i].data = adjacent(at(i + 1), strides[i + 1], count, pieces[i]);
        kernel(operands[0], operands[1], count, target, reinterpret_cast<uint8_t*>(at(0)));
      }
    }
  });
  return iterator.output();
}

template <bool kMultiplies>
Tensor arithmetic(const Tensor& a, const Tensor& a_qparams, const Tensor& b,
                  const Tensor& b_qparams, const Tensor& qparams, std::string_view activation) {
  constexpr Check check(kMultiplies ? "mul" : "add");
  check.tensor("a", a, at::kByte);
  check.tensor("b", b, at::kByte);
  const QParams first = check.qparams("a_grid", a_qparams),
                second = check.qparams("b_grid", b_qparams);
  const QParams to = check.qparams("grid", qparams);
  const float a_scale = kMultiplies ? first.scale * second.scale : first.scale;
  const float b_multiplier = kMultiplies ? 1 : check.multiplier(second.scale / to.scale);
  return binary(kMultiplies ? kernels::active().multiply : kernels::active().add, a,
                {nullptr, first.zero_point(), check.multiplier(a_scale / to.scale)}, b,
                {nullptr, second.zero_point(), b_multiplier},
                check.activation(activation).onto(to));
}

kernels::GateFunction gate_function(const Check& check, std::string_view name) {
  if (name == "sigmoid") return kernels::GateFunction::kSigmoid;
  if (name == "hardsigmoid") return kernels::GateFunction::kHardsigmoid;
  check.that(name == "none", "function must be 'none', 'sigmoid' or 'hardsigmoid', not '", name,
             "'");
  return kernels::GateFunction::kNone;
}

Tensor gate(const Tensor& input, const Tensor& x_qparams, const Tensor& values,
            const Tensor& qparams, std::string_view function, std::string_view activation) {
  constexpr Check check("gate");
  check.tensor("x", input, at::kByte);
  check.floats("values", values);
  const int64_t rank = x_qparams.defined() ? x_qparams.dim() - 2 : 0;
  check.that(1 <= rank && rank <= 3 && (input.dim() == rank + 1 || input.dim() == rank + 2),
             "x_grid must be per-channel qparams for x of shape ", input.sizes());
  const bool batched = input.dim() == rank + 2;
  const Tensor x = in_layout(batched ? input : input.unsqueeze(0), /*channels_last=*/true);
  const int64_t channels = x.size(1);
  at::DimVector wanted(input.sizes());
  std::fill(wanted.end() - rank, wanted.end(), 1);
  check.that(values.sizes() == at::IntArrayRef(wanted), "values must have shape ",
             at::IntArrayRef(wanted), ", not ", values.sizes());
  const QParams from = check.qparams("x_grid", x_qparams, channels, rank),
                to = check.qparams("grid", qparams);
  check.multiplier(from.scale / to.scale);
  std::vector<float> ratios(channels);
  for (int64_t c = 0; c < channels; ++c) ratios[c] = from.channels.scale[c] / to.scale;
  const kernels::GateFunction kind = gate_function(check, function);
  const kernels::Target target = check.activation(activation).onto(to);

  const Tensor gates = values.to(at::kFloat).contiguous();
  const Tensor y = empty_image(x.sizes(), at::kByte, /*channels_last=*/true);
  const int64_t rows = x.numel() / channels, pixels = rows ? rows / x.size(0) : 0;
  const uint8_t* qdata = x.const_data_ptr<uint8_t>();
  const float* gate_values = gates.const_data_ptr<float>();
  uint8_t* result = y.mutable_data_ptr<uint8_t>();
  at::parallel_for(0, rows, kGrain / channels + 1, [&](int64_t row, int64_t end) {
    std::vector<float> scratch(channels);
    while (row < end) {
      const int64_t item = row / pixels, count = std::min(end, (item + 1) * pixels) - row;
      kernels::active().gate({qdata + row * channels, count, channels, from.channels.zero_point,
                              gate_values + item * channels, ratios.data(), kind, scratch.data(),
                              target, result + row * channels});
      row += count;
    }
  });
  return batched ? y : y.squeeze(0);
}

}  // namespace

#define FXQ_BINARY_SIGNATURE \
  "(Tensor a, Tensor a_grid, Tensor b, Tensor b_grid, Tensor grid, str activation) -> Tensor"

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def("quantize(Tensor x, Tensor grid) -> Tensor");
  library.def("dequantize(Tensor x, Tensor grid) -> Tensor");
  library.def("lookup(Tensor x, Tensor table) -> Tensor");
  library.def("add" FXQ_BINARY_SIGNATURE);
  library.def("mul" FXQ_BINARY_SIGNATURE);
  library.def(
      "gate(Tensor x, Tensor x_grid, Tensor values, Tensor grid, str function, str activation) "
      "-> Tensor");
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) {
  library.impl("quantize", quantize);
  library.impl("dequantize", dequantize);
  library.impl("lookup", lookup);
  library.impl("add", arithmetic<false>);
  library.impl("mul", arithmetic<true>);
  library.impl("gate", gate);
}

}  // namespace fxq::ops
