// Depthwise convs on native kernels, which widen to int16 and so need no pair limit.
#pragma once

#include "engines/engine.h"

namespace fxq::engines {

std::unique_ptr<Conv> pack_depthwise(const Weights& weights);

}  // namespace fxq::engines
