// The linear layers that take and give float. These are the ops themselves, with all their checks.
#pragma once

#include "ops/checks.h"

namespace fxq::ops {

Tensor dynamic_linear(const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
                      const OptionalTensor& bias, std::string_view activation,
                      std::string_view engine, int64_t quant_max, const OptionalTensor& smoothing);

Tensor weight_only_8(const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
                     const OptionalTensor& bias, std::string_view activation);

Tensor weight_only_4(const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
                     const OptionalTensor& weight_zero_point, at::IntArrayRef shape,
                     int64_t group_size, const OptionalTensor& bias, std::string_view activation);

}  // namespace fxq::ops
