// Float ops that each stand for several of torch's, in one pass. fxq/executor/fusions.py puts them
// into programs, and has the ops that each replaces.
#include <ATen/ExpandUtils.h>
#include <torch/library.h>

#include "engines/sharing.h"
#include "ops/float_rows.h"
#include "ops/recycler.h"

namespace fxq::ops {
namespace {

constexpr int64_t kGrain = 1 << 12;

// Calls visit(first, count) for runs of rows, with one row in each unless they may be joined.
template <typename Visit>
void for_each_run(const Check& check, const Tensor& x, bool may_join, const Visit& visit) {
  check.that(x.dim() > 0, "x must have an axis");
  if (x.numel() == 0) return;
  const int64_t length = x.size(-1), threads = engines::threads_for(double(x.numel()), kGrain / 2);
  const auto pieces = engines::pieces_of(x.numel() / length, divide_up(kGrain, length), threads);
  engines::share(pieces.count, threads, [&](int64_t piece) {
    const int64_t first = pieces.first(piece), count = pieces.size(piece);
    if (may_join) return visit(first, count * length);
    for (int64_t row = first; row < first + count; ++row) visit(row, length);
  });
}

std::optional<FloatRows> rows_if_given(const Check& check, const char* name,
                                       const OptionalTensor& x, at::IntArrayRef sizes) {
  return x ? std::make_optional<FloatRows>(check, name, *x, sizes) : std::nullopt;
}

Tensor normalize(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                 double eps, bool is_centred, at::ScalarType dtype) {
  constexpr Check check("normalize");
  const FloatRows x(check, "x", input, input.sizes());
  const int64_t n = input.size(-1);
  for (const OptionalTensor* each : {&weight, &bias}) {
    check.that(!*each || (*each)->sizes() == at::IntArrayRef(n),
               "weight and bias must have the length of a row");
  }
  const auto weights = rows_if_given(check, "weight", weight, n),
             biases = rows_if_given(check, "bias", bias, n);
  // layer_norm gives a contiguous result, and ops on each element keep their input's order.
  const Tensor result =
      is_centred ? empty_recycled(input.sizes(), dtype) : empty_with_rows_like(input, n, dtype);
  const FloatRows y(check, "the result", result, input.sizes());
  for_each_run(check, input, false, [&](int64_t row, int64_t) {
    float* spare = spare_floats(3 * n);
    y.write(row, n, spare, [&](float* to) {
      kernels::active().normalize({x.read(row, n, spare), n, is_centred, float(eps),
                                   weights ? weights->read(0, n, spare + n) : nullptr,
                                   biases ? biases->read(0, n, spare + 2 * n) : nullptr, to});
    });
  });
  return result;
}

kernels::Function function_named(const Check& check, std::string_view name) {
  constexpr std::string_view kNames[] = {"none", "silu", "gelu", "tanh_gelu"};
  const auto* found = std::ranges::find(kNames, name);
  check.that(found != std::end(kNames), "there is no function '", name, "'");
  return kernels::Function(found - kNames);
}

Tensor pointwise(const Tensor& given, std::string_view name, const OptionalTensor& factor,
                 const OptionalTensor& addend, at::ScalarType dtype) {
  constexpr Check check("pointwise");
  const kernels::Function function = function_named(check, name);
  Tensor input = given;
  expect_in_order(given);
  for (const OptionalTensor* other : {&factor, &addend}) {
    if (*other) expect_in_order(**other);
    if (*other && (*other)->sizes() != input.sizes())
      input = input.expand(at::infer_size_dimvector(input.sizes(), (*other)->sizes()));
  }
  const FloatRows x(check, "x", input, input.sizes());
  const auto factors = rows_if_given(check, "factor", factor, input.sizes()),
             addends = rows_if_given(check, "addend", addend, input.sizes());
  const Tensor result = empty_recycled(input.sizes(), dtype);
  const FloatRows y(check, "the result", result, input.sizes());
  const bool are_packed = x.is_packed() && y.is_packed() && (!factors || factors->is_packed()) &&
                          (!addends || addends->is_packed());
  for_each_run(check, input, are_packed, [&](int64_t row, int64_t n) {
    float* spare = spare_floats(3 * n);
    y.write(row, n, spare, [&](float* to) {
      kernels::active().activate({x.read(row, n, spare), n, function,
                                  factors ? factors->read(row, n, spare + n) : nullptr,
                                  addends ? addends->read(row, n, spare + 2 * n) : nullptr, to});
    });
  });
  return result;
}

Tensor rotary(const Tensor& input, const Tensor& cosines, const Tensor& sines, int64_t split) {
  constexpr Check check("rotary");
  const FloatRows x(check, "x", input, input.sizes()), cos(check, "cos", cosines, input.sizes()),
      sin(check, "sin", sines, input.sizes());
  check.that(0 <= split && split <= input.size(-1), "split must lie within a row");
  const Tensor result = empty_with_rows_like(input, input.size(-1), input.scalar_type());
  const FloatRows y(check, "the result", result, input.sizes());
  for_each_run(check, input, false, [&](int64_t row, int64_t n) {
    float* spare = spare_floats(4 * n);
    y.write(row, n, spare + 3 * n, [&](float* to) {
      kernels::active().rotate({x.read(row, n, spare), cos.read(row, n, spare + n),
                                sin.read(row, n, spare + 2 * n), n, split, to});
    });
  });
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxq_private, library) {
  library.def(
      "normalize(Tensor x, Tensor? weight, Tensor? bias, float eps, bool is_centred, ScalarType "
      "dtype) -> Tensor",
      normalize);
  library.def(
      "pointwise(Tensor x, str function, Tensor? factor, Tensor? addend, ScalarType dtype) -> "
      "Tensor",
      pointwise);
  library.def("rotary(Tensor x, Tensor cos, Tensor sin, int split) -> Tensor", rotary);
}

}  // namespace fxq::ops
