// Linear layers that read their weights where the model stores them, and so keep no second copy.
#pragma once

#include "engines/engine.h"

namespace fxq::engines {

// From this many weights on, every engine hands a linear layer to `read_in_place`.
inline constexpr int64_t kLargeLayer = 1 << 22;

// Smaller ones are read in place for a few rows, and by `for_many` otherwise.
bool suits_stored(const Shape& shape);

// `weights` has one tap and one group, obeys the pair limit, and must outlast every `run`.
std::unique_ptr<Conv> read_in_place(const Weights& weights, std::vector<int32_t> sums,
                                    Method for_many);

// A weight-only layer's product. It has 8-bit weights with their scales, or else 4-bit ones.
struct WideJob {
  kernels::WideProduct product;
  const int8_t* weights;
  const float* scales;
  kernels::Int4Weights int4;
};

// Shares some products of as many rows among threads, all at once.
void weight_only(std::span<const WideJob> jobs);

// The first weights of one output.
void dequantize_row(const WideJob& job, int64_t output, int64_t count, float* y);

}  // namespace fxq::engines
