// A conv as tiles: gather some pixels' windows, multiply by a block of weights, run the epilogue.
#pragma once

#include "engines/engine.h"
#include "engines/gemm.h"

namespace fxq::engines {

std::unique_ptr<Conv> pack_tiled(const Weights& weights, PackGemm pack);

}  // namespace fxq::engines
