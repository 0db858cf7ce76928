// Norms, activations and rotary embedding, on one row of floats.
#pragma once

#include <utility>

#include "kernels/loops/curves.h"

namespace fxq::kernels::FXQ_ISA {

template <typename T>
void widen(const void* x, int64_t n, float* y) {
  for_each_vector(n, [&](int64_t i, int lanes) FXQ_INLINE {
    store_floats(y + i, load_floats(static_cast<const T*>(x) + i, lanes), lanes);
  });
}

template <typename T>
void narrow(const float* x, int64_t n, void* y) {
  for_each_vector(n, [&](int64_t i, int lanes) FXQ_INLINE {
    store_floats(static_cast<T*>(y) + i, load_floats(x + i, lanes), lanes);
  });
}

// The sums of neighbouring lanes: those of `a`, and then those of `b`.
FXQ_INLINE inline F32 add_neighbours(F32 a, F32 b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) FXQ_INLINE {
    return __builtin_shufflevector(a, b, (2 * kLane)...) +
           __builtin_shufflevector(a, b, (2 * kLane + 1)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

FXQ_INLINE inline float lane_sum(F32 v) {
  FXQ_UNROLL
  for (int count = kLanes; count > 1; count /= 2) v = add_neighbours(v, v);
  return v[0];
}

// The sum of term(i, lanes) over the vectors of a row, in several chains that overlap.
template <typename Term>
FXQ_INLINE inline float row_sum(int64_t n, const Term& term) {
  F32 sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kLanes <= n; i += 4 * kLanes) {
    FXQ_UNROLL
    for (int v = 0; v < 4; ++v) sums[v] += term(i + v * kLanes, kLanes);
  }
  for_each_vector(n - i, [&](int64_t rest, int lanes) FXQ_INLINE {
    sums[0] += zero_unless(lane_numbers() < lanes, term(i + rest, lanes));
  });
  return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

inline void normalize(const Normalization& row) {
  const auto [x, n, is_centred, eps, weight, bias, y] = row;
  const auto value = [x = x](int64_t i, int lanes) FXQ_INLINE { return load_floats(x + i, lanes); };
  const float mean = is_centred ? row_sum(n, value) / float(n) : 0;
  const float squares = row_sum(n, [&](int64_t i, int lanes) FXQ_INLINE {
    const F32 centred = value(i, lanes) - mean;
    return centred * centred;
  });
  const float gain = 1 / __builtin_sqrtf(squares / float(n) + eps);
  for_each_vector(n, [&, weight = weight, bias = bias, y = y](int64_t i, int lanes) FXQ_INLINE {
    F32 v = (value(i, lanes) - mean) * gain;
    if (weight) v *= load_floats(weight + i, lanes);
    if (bias) v += load_floats(bias + i, lanes);
    store_floats(y + i, v, lanes);
  });
}

// For x up to zero. It is exactly zero from -87 down, and NaN stays NaN.
FXQ_INLINE inline F32 exp_of_negative(F32 x) {
  const F32 shifted = multiply_add(x, splat(1.44269504f), splat(kRoundingShift));
  const F32 whole = shifted - kRoundingShift;
  F32 rest = multiply_add(whole, splat(-0.693359375f), x);
  rest = multiply_add(whole, splat(2.12194440e-4f), rest);
  F32 series = splat(8.2903147e-3f);
  constexpr float kTerms[] = {4.1897932e-2f, 0.16667636f, 0.49999150f, 0.99999970f, 1.0f};
  FXQ_UNROLL
  for (const float term : kTerms) series = multiply_add(series, rest, splat(term));
  return zero_unless(~(x < -87.0f), series * (F32)(((U32)shifted + 127) << 23));
}

// x * sigmoid(z), where those two have one sign.
FXQ_INLINE inline F32 gated_by(F32 x, F32 z) {
  const F32 small = exp_of_negative((F32)((U32)z | 0x80000000u));
  return (z < 0 ? x * small : x) / (small + 1.0f);
}

template <typename Curve>
FXQ_INLINE inline void activate_with(const Activating a, const Curve& curve) {
  for_each_vector(a.n, [&](int64_t i, int lanes) FXQ_INLINE {
    F32 v = curve(load_floats(a.x + i, lanes));
    if (a.factor) v *= load_floats(a.factor + i, lanes);
    if (a.addend) v += load_floats(a.addend + i, lanes);
    store_floats(a.y + i, v, lanes);
  });
}

inline void activate(const Activating& a) {
  switch (a.function) {
    case Function::kIdentity:
      return activate_with(a, [](F32 x) FXQ_INLINE { return x; });
    case Function::kSilu:
      return activate_with(a, [](F32 x) FXQ_INLINE { return gated_by(x, x); });
    case Function::kGelu:
      return activate_with(a, [](F32 x) FXQ_INLINE { return gelu(x); });
    case Function::kTanhGelu:  // since (1 + tanh(u)) / 2 is sigmoid(2 * u)
      return activate_with(a, [](F32 x) FXQ_INLINE {
        return gated_by(x, x * multiply_add(x * x, splat(0.0713548163f), splat(1.5957691216f)));
      });
  }
}

inline void rotate(const Rotation& row) {
  const auto part = [r = row](int64_t first, int64_t count, int64_t partner,
                              float sign) FXQ_INLINE {
    for_each_vector(count, [&](int64_t i, int lanes) FXQ_INLINE {
      const auto at = [&](const float* p) FXQ_INLINE { return load_floats(p + i, lanes); };
      const F32 turned = at(r.x + partner) * sign * at(r.sin + first);
      store_floats(r.y + first + i, at(r.x + first) * at(r.cos + first) + turned, lanes);
    });
  };
  part(0, row.n - row.split, row.split, -1);
  part(row.n - row.split, row.split, 0, 1);
}

}  // namespace fxq::kernels::FXQ_ISA
