// Tells values that lie far outside calibration. `definitions.is_far_out` has the rule.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/checks.h"

namespace fxq::ops {

// Raises an IndexError for such values. Their range usually settles it, without asking for them.
void check_bounds(const Check& check, const Tensor& bounds, kernels::Range range,
                  c10::function_ref<Tensor()> values);

}  // namespace fxq::ops
