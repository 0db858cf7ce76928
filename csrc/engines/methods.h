// The ways to run a conv on fxq's own kernels. Each packs for the instruction set that is active.
#pragma once

#include "engines/engine.h"

namespace fxq::engines {

// Any conv or linear.
std::unique_ptr<Conv> pack_direct(const Weights& weights);

// One input and one output to each group. These weights need not obey the pair limit.
std::unique_ptr<Conv> pack_depthwise(const Weights& weights);

// Whether it is a depthwise conv that has a faster kernel of its own here.
bool suits_slide(const Shape& shape, const kernels::Windows& windows);
std::unique_ptr<Conv> pack_slide(const Weights& weights);

// Whether the conv is one that Winograd's method can do, and faster than the direct one.
bool suits_winograd(const Shape& shape, const kernels::Windows& windows);
std::unique_ptr<Conv> pack_winograd(const Weights& weights);

}  // namespace fxq::engines
