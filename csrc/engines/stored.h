// Linear layers that read their weights where the model stores them, and so keep no second copy.
#pragma once

#include "engines/engine.h"

namespace fxq::engines {

// From this many weights on, every engine hands a linear layer to `read_in_place`.
inline constexpr int64_t kLargeLayer = 1 << 22;

// `weights` has one tap and one group, obeys the pair limit, and must outlast every `run`.
std::unique_ptr<Conv> read_in_place(const Weights& weights, std::vector<int32_t> sums);

// These share a whole product among threads.
void weight_only_8(const kernels::WideProduct& product, const int8_t* weights, const float* scales);
void weight_only_4(const kernels::WideProduct& product, const kernels::Int4Weights& weights);

}  // namespace fxq::engines
