// Images have the shape [batch, channels, spatial...]. Kernels want the channels innermost.
#pragma once

#include "ops/checks.h"

namespace fxq::ops {

Tensor empty_image(at::IntArrayRef sizes, at::ScalarType dtype, bool channels_last);

// The same image, dense in the given layout. It copies only if it must.
Tensor in_layout(const Tensor& image, bool channels_last);

// `x` itself if it is dense in some order of its dimensions, or else a copy that is.
Tensor dense(const Tensor& x);

// `x` broadcast to the shape of the dense tensor `model`, with the same order in memory.
Tensor laid_out_like(const Tensor& x, const Tensor& model);

}  // namespace fxq::ops
