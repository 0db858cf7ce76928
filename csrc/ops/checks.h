// Argument checks. Ops are the boundary: nothing below them checks again, so no argument that gets
// past these may be able to crash the process.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "kernels/kernels.h"

namespace fxq::ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Sizes, strides and padding are held below this, so that their products cannot overflow.
inline constexpr int64_t kMaxExtent = int64_t{1} << 30;

// What uint8 values mean: (value - zero_point) * scale. Ops take it as a float32 tensor of
// [scale, zero_point, quant_min, quant_max], so that it travels in a state_dict.
// Per-channel qparams have the shape [4, channels, 1...], so that their rows broadcast against
// images.
struct QParams {
  float scale;             // the largest, if there are several
  kernels::Target target;  // with the first zero point
  kernels::ChannelQParams channels = {};
  bool shares_zero_point = true;

  float inverse_scale() const { return 1.0f / scale; }
  int32_t zero_point() const { return target.zero_point; }
};

// An activation that is a clamp.
struct Activation {
  float min;
  float max;

  // The target, narrowed to the values that the activation can give.
  kernels::Target onto(const QParams& qparams) const;
};

// Checks the arguments of one op, and names it in every error.
class Check {
 public:
  explicit constexpr Check(const char* op) : op_(op) {}

  template <typename... Message>
  void that(bool condition, const Message&... message) const {
    TORCH_CHECK_VALUE(condition, "fxq::", op_, ": ", message...);
  }

  void tensor(const char* name, const Tensor& value, at::ScalarType dtype) const;
  // Contiguous, and of exactly this many elements.
  void array(const char* name, const Tensor& value, at::ScalarType dtype, int64_t size) const;
  kernels::FloatType floats(const char* name, const Tensor& value) const;
  // A switch is a float32 tensor, so that other devices can read it without the host.
  bool flag(const char* name, const Tensor& value) const;
  // How many channels `x` has along `axis`, or 1 without one.
  int64_t channels(const Tensor& x, std::optional<int64_t> axis) const;
  // The float32 values of an argument that may be None, which gives null.
  const float* optional_floats(const char* name, const OptionalTensor& value, int64_t size) const;
  QParams qparams(const char* name, const Tensor& value) const;
  // Per-tensor, or else per-channel for images of this many channels and spatial dimensions.
  QParams qparams(const char* name, const Tensor& value, int64_t channels, int64_t rank) const;
  Activation activation(std::string_view name) const;
  void sizes(const char* name, at::IntArrayRef values, int64_t count, int64_t least) const;
  void features(const Tensor& x, int64_t count) const;
  // A ratio of scales that must not have overflowed.
  float multiplier(float value) const;

 private:
  void readable(const char* name, const Tensor& value) const;

  const char* op_;
};

}  // namespace fxq::ops
