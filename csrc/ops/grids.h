// Grids that are chosen at run time, from the values that they are for.
#pragma once

#include "ops/checks.h"

namespace fxq::ops {

// The grid of `steps` steps that holds zero and the finite values of `range`.
kernels::RowGrid grid_around(kernels::Range range, int32_t steps);

}  // namespace fxq::ops
