// Qparams that are chosen at run time, from the values that they are for.
#pragma once

#include "ops/checks.h"

namespace fxq::ops {

// The qparams of `steps` steps that hold zero and the finite values of `range`.
kernels::TokenQParams qparams_around(kernels::Range range, int32_t steps);

}  // namespace fxq::ops
