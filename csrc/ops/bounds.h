// Tells values that lie far outside calibration. `definitions.is_far_out` has the rule.
#pragma once

#include <c10/util/FunctionRef.h>

#include <span>

#include "ops/checks.h"

namespace fxq::ops {

// A tensor's items, each cut into as many pieces, whose values are made only if they are needed.
struct Stretches {
  int64_t items;
  int64_t item_size;
  c10::ArrayRef<kernels::Range> ranges;  // of each piece. They may include zero
  c10::function_ref<std::span<const float>(int64_t)> values;  // of a piece, in any order
};

// Raises an IndexError for such values. Their ranges usually settle it.
void check_bounds(const Check& check, const Tensor& bounds, const Stretches& x);

}  // namespace fxq::ops
