// Memory for results that are made and dropped again and again.
//
// glibc seldom hands an aligned block back to a request of the same size, so a loop walks through a
// dozen blocks, all out of cache and some unmapped. That costs three times what rounding does.
#pragma once

#include "ops/checks.h"

namespace fxq::ops {

inline constexpr size_t kLargestRecycled = 32 << 20;

// An ordinary tensor. The last ones freed are kept for the next of their size, up to that many
// bytes.
Tensor empty_recycled(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype);
Tensor empty_recycled(at::IntArrayRef sizes, at::ScalarType dtype);
c10::DataPtr recycled_memory(size_t bytes);

}  // namespace fxq::ops
