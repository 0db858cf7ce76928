#include "ops/checks.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace fxq::ops {

kernels::Target Activation::onto(const QParams& qparams) const {
  const auto [zero_point, low, high] = qparams.target;
  const auto code = [&](float value) {
    const float rounded = std::nearbyint(value * qparams.inverse_scale()) + float(zero_point);
    return int32_t(std::clamp(rounded, float(low), float(high)));
  };
  return {zero_point, code(min), code(max)};
}

void Check::readable(const char* name, const Tensor& value) const {
  that(value.defined(), name, " must be a tensor, not None");
  that(
      value.is_cpu() && value.layout() == at::kStrided && !value.is_nested() && value.has_storage(),
      name, " must be a dense CPU tensor. Move it with .cpu() or .to_dense()");
  if (value.numel() == 0) return;
  const size_t needed = at::detail::computeStorageNbytes(
      value.sizes(), value.strides(), value.element_size(), value.storage_offset());
  that(value.storage().data() != nullptr && needed <= value.storage().nbytes(), name,
       " has no data: its storage was freed or resized");
}

void Check::tensor(const char* name, const Tensor& value, at::ScalarType dtype) const {
  readable(name, value);
  that(value.scalar_type() == dtype, name, " must be ", dtype, ", not ", value.scalar_type());
}

void Check::array(const char* name, const Tensor& value, at::ScalarType dtype, int64_t size) const {
  tensor(name, value, dtype);
  that(value.numel() == size && value.is_contiguous(), name, " must be contiguous with ", size,
       " elements, but has shape ", value.sizes(), " and strides ", value.strides());
}

kernels::FloatType Check::floats(const char* name, const Tensor& value) const {
  readable(name, value);
  constexpr at::ScalarType kTypes[] = {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf};
  const auto* found = std::ranges::find(kTypes, value.scalar_type());
  that(found != std::end(kTypes), name, " must be float32, float64, bfloat16 or float16, not ",
       value.scalar_type());
  return kernels::FloatType(found - kTypes);
}

bool Check::flag(const char* name, const Tensor& value) const {
  array(name, value, at::kFloat, 1);
  return *value.const_data_ptr<float>() != 0;
}

int64_t Check::channels(const Tensor& x, std::optional<int64_t> axis) const {
  if (!axis) return 1;
  that(-x.dim() <= *axis && *axis < x.dim(), "axis ", *axis, " is out of range for shape ",
       x.sizes());
  return x.size(*axis);
}

const float* Check::optional_floats(const char* name, const OptionalTensor& value,
                                    int64_t size) const {
  if (!value) return nullptr;
  array(name, *value, at::kFloat, size);
  return value->const_data_ptr<float>();
}

QParams Check::qparams(const char* name, const Tensor& value) const {
  array(name, value, at::kFloat, 4);
  const float* v = value.const_data_ptr<float>();
  const float scale = v[0], zero_point = v[1], low = v[2], high = v[3];
  that(std::isnormal(scale) && scale > 0, name, " needs a positive, finite scale, not ", scale);
  const auto whole = [](float x) { return x == std::floor(x); };
  that(whole(zero_point) && whole(low) && whole(high) && 0 <= low && low <= zero_point &&
           zero_point <= high && high <= 255,
       name, " needs whole numbers with 0 <= quant_min <= zero_point <= quant_max <= 255, not ",
       low, ", ", zero_point, " and ", high);
  return {scale, {int32_t(zero_point), int32_t(low), int32_t(high)}};
}

QParams Check::qparams(const char* name, const Tensor& value, int64_t channels,
                       int64_t rank) const {
  if (!value.defined() || value.dim() < 2) return qparams(name, value);
  array(name, value, at::kFloat, 4 * channels);
  that(channels > 0 && value.dim() == rank + 2 && value.size(0) == 4 && value.size(1) == channels,
       name, " must have 4 rows of ", channels, " channels and ", rank, " more dimensions, not ",
       value.sizes());
  const float *scale = value.const_data_ptr<float>(), *zero_point = scale + channels;
  const float *lows = zero_point + channels, *highs = lows + channels, low = *lows, high = *highs;
  const auto whole = [](float x) { return (x + 0x1p23f) - 0x1p23f == x; };
  // It runs on every call, so it has no branches, and compares scales by their bits.
  int32_t sound = whole(low) && whole(high) && 0 <= low && high <= 255, shares = 1, largest = 0;
  for (int64_t c = 0; c < channels; ++c) {
    const auto bits = std::bit_cast<int32_t>(scale[c]);
    const float zero = zero_point[c];
    sound &= (bits >= 0x00800000) & (bits < 0x7f800000) & (lows[c] == low) & (highs[c] == high) &
             (low <= zero) & (zero <= high) & whole(zero);
    shares &= zero == *zero_point;
    largest = std::max(largest, bits);
  }
  that(sound, name, " needs positive, finite scales, and whole zero points within one range of ",
       "codes from 0 to 255");
  return {std::bit_cast<float>(largest),
          {int32_t(*zero_point), int32_t(low), int32_t(high)},
          {scale, zero_point},
          shares != 0};
}

Activation Check::activation(std::string_view name) const {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  if (name == "relu") return {0, kInfinity};
  if (name == "relu6") return {0, 6};
  that(name == "none", "activation must be 'none', 'relu' or 'relu6', not '", name, "'");
  return {-kInfinity, kInfinity};
}

void Check::sizes(const char* name, at::IntArrayRef values, int64_t count, int64_t least) const {
  const auto fits = [&](int64_t value) { return least <= value && value <= kMaxExtent; };
  that(std::ssize(values) == count && std::all_of(values.begin(), values.end(), fits), name,
       " must hold ", count, " values from ", least, " to 2^30, not ", values);
}

void Check::features(const Tensor& x, int64_t count) const {
  that(x.dim() >= 1 && x.size(-1) == count, "x must end in ", count, " features, but has shape ",
       x.sizes());
}

float Check::multiplier(float value) const {
  // Times a difference of two quantized values it must still be finite, or two terms could sum to
  // NaN.
  that(value <= std::numeric_limits<float>::max() / 256,
       "the input scale is too large for the output scale: their ratio is ", value);
  return value;
}

}  // namespace fxq::ops
