// The parameters of the float kernels that stand for several of torch's ops. Like those ops, they
// round differently from one instruction set to the next.
#pragma once

#include "kernels/basics.h"

namespace fxq::kernels {

// y = (x - mean) / sqrt(variance + eps) * weight + bias. For an RMS norm the mean is taken as zero.
struct Normalization {
  const float* x;
  int64_t n;
  bool is_centred;
  float eps;
  const float* weight;  // or null
  const float* bias;    // or null
  float* y;
};

enum class Function { kIdentity, kSilu, kGelu, kTanhGelu };

// y = function(x) * factor + addend
struct Activating {
  const float* x;
  int64_t n;
  Function function;
  const float* factor;  // or null
  const float* addend;  // or null
  float* y;
};

// y = x * cos + cat(-x[split:], x[:split]) * sin
struct Rotation {
  const float *x, *cos, *sin;
  int64_t n;
  int64_t split;
  float* y;
};

struct Matrix {
  const float* data;
  int64_t stride;
};

// From this many queries on, `attend` reads each key and value many times, so they should lie
// close.
inline constexpr int64_t kManyQueries = 4;
inline constexpr int64_t kKeyBlock = 96, kQueryBlock = 3 * 16;

// y = softmax(q * k' * scale + mask) * v, and zero for a query that may see no key.
struct Attention {
  Matrix q, k, v;
  int64_t queries, keys, depth, value_depth;
  float scale;
  int64_t first_unseen;  // by the first query. Each later one sees a key more
  const float* bias;     // [query][key], or null
  const bool* allowed;   // likewise
  int64_t mask_stride;
  float* scratch;  // keys + kQueryBlock * (2 * kKeyBlock + depth + value_depth)
  float* y;
  int64_t y_stride;
};

}  // namespace fxq::kernels
