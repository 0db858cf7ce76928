// The loop over time of one LSTM or GRU layer, in one direction. ops/recurrent.py defines it.
#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/List.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "engines/support.h"
#include "kernels/dispatch.h"
#include "ops/linear.h"

namespace fxq::ops {
namespace {

constexpr Check check("recurrent");
constexpr size_t kTensorsPerLayer = 4;

struct Rounding {
  int64_t quant_max;  // zero for weight-only
  int64_t group_size;
  std::string_view engine;
};

class Product {
 public:
  Product(const c10::List<OptionalTensor>& tensors, size_t first, int64_t outputs, Rounding how)
      : weight_(tensors.get(first).value_or(Tensor())),
        scale_(tensors.get(first + 1).value_or(Tensor())),
        zero_point_(tensors.get(first + 2)),
        bias_(tensors.get(first + 3)),
        outputs_(outputs),
        how_(how) {}

  Tensor operator()(const Tensor& x) const {
    Tensor y;
    if (how_.quant_max) {
      y = dynamic_linear(x, weight_, scale_, bias_, "none", how_.engine, how_.quant_max,
                         std::nullopt);
    } else if (how_.group_size) {
      y = weight_only_4(x, weight_, scale_, zero_point_, {outputs_, x.size(1)}, how_.group_size,
                        bias_, "none");
    } else {
      y = weight_only_8(x, weight_, scale_, bias_, "none");
    }
    check.that(y.size(1) == outputs_, "a weight must have ", outputs_, " outputs, not ", y.size(1));
    return y;
  }

 private:
  Tensor weight_, scale_;
  OptionalTensor zero_point_, bias_;
  int64_t outputs_;
  Rounding how_;
};

Tensor own_copy(const char* name, const Tensor& state) {
  check.tensor(name, state, at::kFloat);
  check.that(state.dim() == 2 && state.size(1) > 0, name, " must be [sequences, features], not ",
             state.sizes());
  return state.clone(at::MemoryFormat::Contiguous);
}

std::tuple<Tensor, Tensor, Tensor> recurrent(const Tensor& inputs, at::IntArrayRef counts,
                                             const Tensor& first_h, const OptionalTensor& first_c,
                                             bool reverse, const c10::List<OptionalTensor>& weights,
                                             int64_t quant_max, int64_t group_size,
                                             std::string_view engine) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  const Tensor h = own_copy("h", first_h), c = first_c ? own_copy("c", *first_c) : h;
  const bool is_lstm = first_c.has_value(), projects = weights.size() == 2 * kTensorsPerLayer;
  const int64_t cells = c.size(1), width = h.size(1), gates = (is_lstm ? 4 : 3) * cells;
  check.that(weights.size() == kTensorsPerLayer || (projects && is_lstm),
             "weights must hold four tensors, and four more for an LSTM's projection");
  check.that(c.size(0) == h.size(0) && (projects || cells == width), "c has shape ", c.sizes(),
             ", but h has ", h.sizes());
  int64_t total = 0;
  for (const int64_t count : counts) {
    check.that(0 <= count && count <= h.size(0), "counts must be from 0 to ", h.size(0));
    total += count;
  }
  check.tensor("driven", inputs, at::kFloat);
  check.that(inputs.sizes() == at::IntArrayRef{total, gates}, "driven must have shape [", total,
             ", ", gates, "], not ", inputs.sizes());

  const Rounding how{quant_max, group_size, engine};
  const Product hidden(weights, 0, gates, how);
  const Product projection(weights, projects ? kTensorsPerLayer : 0, width, how);
  const Tensor driven = inputs.contiguous(), y = at::empty({total, width}, h.options());
  const Tensor emitted = projects ? at::empty(c.sizes(), c.options()) : h;
  const kernels::Kernels& kernel = kernels::active();
  const auto running = [](const Tensor& state, int64_t count) {
    return count == state.size(0) ? state : state.narrow(0, 0, count);
  };
  for (int64_t step = 0, done = 0; step < std::ssize(counts); ++step) {
    const int64_t count = counts[reverse ? std::ssize(counts) - 1 - step : step];
    const int64_t first = reverse ? total - done - count : done;
    const Tensor own = hidden(running(h, count));
    const float *from = driven.const_data_ptr<float>(), *sums = own.const_data_ptr<float>();
    float *cell = c.mutable_data_ptr<float>(), *to = emitted.mutable_data_ptr<float>();
    at::parallel_for(0, count, divide_up(1 << 11, cells), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const float *a = from + (first + row) * gates, *b = sums + row * gates;
        is_lstm ? kernel.lstm_gates(a, b, cells, cell + row * cells, to + row * cells)
                : kernel.gru_gates(a, b, cells, to + row * cells);
      }
    });
    if (projects) running(h, count).copy_(projection(running(emitted, count)));
    std::copy_n(h.const_data_ptr<float>(), count * width,
                y.mutable_data_ptr<float>() + first * width);
    done += count;
  }
  return {y, h, is_lstm ? c : h.clone()};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def(
      "recurrent(Tensor driven, SymInt[] counts, Tensor h, Tensor? c, bool reverse, Tensor?[] "
      "weights, "
      "int quant_max, int group_size, str engine) -> (Tensor, Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) { library.impl("recurrent", recurrent); }

TORCH_LIBRARY_IMPL(fxq, Autograd, library) {
  library.impl("recurrent", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace fxq::ops
