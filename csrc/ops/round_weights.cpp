// Rounds many weights for training in one call. python/fxq/ops/neutral/weights.py defines it.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <cstdlib>

#include "engines/support.h"
#include "ops/weight_rows.h"

namespace fxq::ops {
namespace {

constexpr Check check("round_weights");
constexpr int64_t kLargestGroup = 4096;
constexpr size_t kHeld = 3;

struct Rule {
  int64_t limit, pair_limit, group_size, symmetric, is_stack, transposed_groups;
};
constexpr size_t kRuleSize = sizeof(Rule) / sizeof(int64_t);

struct Held {
  OptionalTensor scale, zero_point, smoothing;
};

// In the backward, each rounded weight is freed as a gradient of its size is made. glibc fits an
// aligned block only into a larger hole, so without this room the heap would grow by most of them.
struct RoomyAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    constexpr uintptr_t kAlignment = 64;
    void* const block = std::malloc(size + 2 * kAlignment);
    TORCH_CHECK_WITH(OutOfMemoryError, block, "fxq: there is no memory for ", size, " bytes.");
    const uintptr_t data = (reinterpret_cast<uintptr_t>(block) + kAlignment) & -kAlignment;
    return {reinterpret_cast<void*>(data), block, std::free, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

Tensor empty_result(const Tensor& like) {
  static auto* const allocator = new RoomyAllocator;  // which tensors may need until the very end
  return at::detail::empty_strided_generic(like.sizes(), like.strides(), allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::CPU),
                                           like.scalar_type());
}

// How many rows share a set of smoothing factors.
int64_t rows_for_each(const Tensor& smoothing, const Tensor& rows) {
  const int64_t sets = smoothing.numel() / rows.size(1);
  check.that(sets > 0 && rows.size(0) % sets == 0, "smoothing has ", smoothing.numel(),
             " factors, which do not fit a weight of shape ", rows.sizes());
  check.array("smoothing", smoothing, at::kFloat, sets * rows.size(1));
  return rows.size(0) / sets;
}

Tensor in_groups(const Tensor& weight, const Rule& rule, const Held& held) {
  check.that(weight.dim() == 2, "only a matrix can be rounded in groups");
  const WeightRows rows(weight, check.floats("weight", weight), false);
  const int64_t groups = divide_up(rows.size, rule.group_size);
  const float* scale = check.optional_floats("scale", held.scale, rows.count * groups);
  const float* zero = check.optional_floats("zero_point", held.zero_point, rows.count * groups);
  check.that(!scale || zero, "a scale for each group needs its zero_point");
  const int64_t alike = held.smoothing ? rows_for_each(*held.smoothing, weight) : 1;
  const float* smoothing = held.smoothing ? held.smoothing->const_data_ptr<float>() : nullptr;
  const Tensor y = empty_result(rows.tensor);
  char* const to = static_cast<char*>(y.mutable_data_ptr());
  const int64_t bytes = rows.size * y.element_size();
  at::parallel_for(0, rows.count, rows.grain(), [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      rows.kernel.round_groups(
          {rows[c], to + c * bytes, rows.size, rule.group_size, rule.symmetric != 0,
           smoothing ? smoothing + c / alike * rows.size : nullptr,
           scale ? scale + c * groups : nullptr, scale ? zero + c * groups : nullptr});
    }
  });
  return y;
}

Tensor by_row(const Tensor& weight, const Rule& rule, const OptionalTensor& scale) {
  const WeightRows rows(weight, check.floats("weight", weight), rule.pair_limit);
  const float* given = check.optional_floats("scale", scale, rows.count);
  const Tensor y = empty_result(rows.tensor);
  char* const to = static_cast<char*>(y.mutable_data_ptr());
  const int64_t bytes = rows.size * y.element_size();
  const float high = float(rule.limit), low = -high, far = __builtin_inff();
  at::parallel_for(0, rows.count, rows.grain(), [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      const Peaks peaks = rows.peaks(c);
      const float step = peaks.scale_from(given && peaks.value > 0 ? given[c] : peaks.value / high);
      const float inverse = 1 / step;
      rows.kernel.fake_quantize(
          {rows[c], rows.size, -far, far, {&step, &inverse, &low, &high, false}},
          {to + c * bytes, false}, nullptr);
    }
  });
  return y;
}

Tensor rounded_rows(const Tensor& rows, const Rule& rule, const Held& held) {
  if (rule.group_size) return in_groups(rows, rule, held);
  if (!held.smoothing) return by_row(rows, rule, held.scale);
  const int64_t alike = rows_for_each(*held.smoothing, rows);
  const Tensor sets = rows.to(at::kFloat).unflatten(0, {-1, alike});
  at::DimVector shape(sets.dim(), 1);
  shape[0] = sets.size(0), shape[2] = sets.size(2);
  const Tensor factors = held.smoothing->view(shape);
  const Tensor y = by_row(sets.div(factors).flatten(0, 1), rule, held.scale);
  y.view(sets.sizes()).mul_(factors);
  return y;
}

// A view as [sets, outputs of each, inputs, taps...].
Tensor by_output(const Tensor& weight, const Rule& rule) {
  const int64_t groups = rule.transposed_groups;
  if (rule.is_stack) return groups ? weight.transpose(1, 2) : weight;
  return groups ? weight.unflatten(0, {groups, -1}).transpose(1, 2) : weight.unsqueeze(0);
}

Tensor rounded(const Tensor& weight, const Rule& rule, const Held& held, bool is_on) {
  check.floats("weight", weight);
  check.that(weight.dim() >= 2 + (rule.is_stack != 0) && weight.numel() > 0,
             "a weight cannot have shape ", weight.sizes());
  check.that(1 <= rule.limit && rule.limit <= 127, "limit must be from 1 to 127");
  check.that(0 <= rule.group_size && rule.group_size <= kLargestGroup && rule.group_size % 8 == 0,
             "group_size must be a multiple of 8, up to ", kLargestGroup);
  const int64_t groups = rule.transposed_groups;
  check.that(groups == 0 || (groups > 0 && weight.size(0) % groups == 0), "a weight of shape ",
             weight.sizes(), " cannot have ", groups, " groups");
  if (!is_on) return at::empty_like(weight).copy_(weight);
  const bool is_plain = !rule.is_stack && !groups;
  const Tensor sets = is_plain ? weight : by_output(weight, rule);
  Tensor y = rounded_rows(is_plain ? weight : sets.flatten(0, 1), rule, held);
  if (!is_plain) y = y.view(sets.sizes());
  if (!groups && y.strides() == weight.strides() && y.dtype() == weight.dtype()) return y;
  const Tensor result = at::empty_like(weight);
  (is_plain ? result : by_output(result, rule)).copy_(y);
  return result;
}

std::vector<Tensor> round_weights(at::TensorList weights, at::TensorList switches,
                                  const c10::List<OptionalTensor>& held, at::IntArrayRef rules) {
  const size_t count = weights.size();
  check.that(
      switches.size() == count && held.size() == kHeld * count && rules.size() == kRuleSize * count,
      "each weight needs a switch, ", kHeld, " held tensors and a rule of ", kRuleSize, " numbers");
  std::vector<Tensor> results;
  for (size_t i = 0; i < count; ++i) {
    const int64_t* r = &rules[kRuleSize * i];
    results.push_back(rounded(weights[i], {r[0], r[1], r[2], r[3], r[4], r[5]},
                              {held[kHeld * i], held[kHeld * i + 1], held[kHeld * i + 2]},
                              check.flag("a switch", switches[i])));
  }
  return results;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def(
      "round_weights(Tensor[] weights, Tensor[] switches, Tensor?[] held, int[] rules) -> Tensor[]",
      {at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides});
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) { library.impl("round_weights", round_weights); }

}  // namespace fxq::ops
