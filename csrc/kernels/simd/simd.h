// The primitives of the instruction set being compiled, and the helpers that all loops share.
#pragma once

#if defined(FXQ_ISA_avx512_vnni)
#include "kernels/simd/avx512.h"
#elif defined(FXQ_ISA_avx2) || defined(FXQ_ISA_avx_vnni)
#include "kernels/simd/avx2.h"
#elif defined(FXQ_ISA_neon) || defined(FXQ_ISA_neon_dot)
#include "kernels/simd/neon.h"
#else
#include "kernels/simd/portable.h"
#endif

#define FXQ_INLINE __attribute__((always_inline))
#define FXQ_NOINLINE __attribute__((noinline))
#define FXQ_UNROLL _Pragma("GCC unroll 16")

namespace fxq::kernels::FXQ_ISA {

inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }

// Calls body(i, lanes) for each vector of n elements. Inlining makes `lanes` a constant in all but
// the last call, so the partial loads and stores below cost nothing in the main loop.
template <int kWidth = kLanes, typename Body>
FXQ_INLINE inline void for_each_vector(int64_t n, Body body) {
  int64_t i = 0;
  for (; i + kWidth <= n; i += kWidth) body(i, kWidth);
  if (i < n) body(i, int(n - i));
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<n>), for n from 1 to kMost.
template <int kMost, typename Body>
FXQ_INLINE inline void with_constant(int64_t n, const Body& body) {
  if constexpr (kMost > 1) {
    if (n < kMost) return with_constant<kMost - 1>(n, body);
  }
  body(Constant<kMost>{});
}

// Short runs are common, and calling memcpy costs more than copying them. `n` is below 2 * kMost.
template <int kMost>
FXQ_INLINE inline void copy_short(void* to, const void* from, int64_t n) {
  if (n >= kMost) {
    __builtin_memcpy(to, from, kMost);
    const int64_t rest = n & (kMost - 1);
    __builtin_memcpy(static_cast<char*>(to) + rest, static_cast<const char*>(from) + rest, kMost);
  } else if constexpr (kMost > 1) {
    copy_short<kMost / 2>(to, from, n);
  }
}

#if !defined(FXQ_HAS_MASKS)
// Less than a whole vector. The rest is zero, and its memory is not touched.
FXQ_INLINE inline U8 load_part(const void* x, int bytes) {
  U8 part{};
  copy_short<kVectorBytes / 2>(&part, x, bytes);
  return part;
}
FXQ_INLINE inline void store_part(void* y, U8 v, int bytes) {
  copy_short<kVectorBytes / 2>(y, &v, bytes);
}
#endif

// Lanes past `lanes` are zero, and their memory is not touched.
template <typename T>
FXQ_INLINE inline F32 load_floats(const T* x, int lanes) {
  if (lanes == kLanes) return load_floats(x);
  if constexpr (sizeof(T) <= sizeof(float)) {
    const U8 part = load_part(x, lanes * sizeof(T));
    return load_floats(reinterpret_cast<const T*>(&part));
  }
  T part[kLanes] = {};
  for (int i = 0; i < lanes; ++i) part[i] = x[i];
  return load_floats(part);
}

FXQ_INLINE inline I32 load_bytes(const uint8_t* x, int lanes) {
  if (lanes == kLanes) return load_bytes(x);
  const U8 part = load_part(x, lanes);
  return load_bytes(reinterpret_cast<const uint8_t*>(&part));
}

inline void store_floats(float* y, F32 v) { store(y, v); }
inline void store_floats(double* y, F32 v) {
  using F64 = double __attribute__((vector_size(2 * kVectorBytes)));
  const F64 wide = __builtin_convertvector(v, F64);
  __builtin_memcpy(y, &wide, sizeof wide);
}
inline void store_floats(BFloat16* y, F32 v) {
  const U32 bits = (U32)v, half_to_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_halves(y, v == v ? half_to_even : U32{} + 0x7fc0);
}

template <typename T>
FXQ_INLINE inline void store_floats(T* y, F32 v, int lanes) {
  if (lanes == kLanes) return store_floats(y, v);
  if constexpr (sizeof(T) == sizeof(float)) return store_part(y, (U8)v, lanes * sizeof(T));
  T part[kLanes];
  store_floats(part, v);
  for (int i = 0; i < lanes; ++i) y[i] = part[i];
}

FXQ_INLINE inline void store_bytes(uint8_t* y, I32 v, int lanes) {
  if (lanes == kLanes) return store_bytes(y, v);
  U8 part{};
  store_bytes(reinterpret_cast<uint8_t*>(&part), v);
  store_part(y, part, lanes);
}

FXQ_INLINE inline F32 load_operand(const Operand& x, int64_t i, int lanes) {
  return to_float(load_bytes(x.data + i, lanes) - x.zero_point) * x.multiplier;
}

inline F32 zero_unless(I32 condition, F32 v) { return (F32)((I32)v & condition); }
inline F32 zero_if_nan(F32 v) { return zero_unless(v == v, v); }
inline I32 is_finite(F32 v) { return ((I32)v & 0x7f800000) != 0x7f800000; }

inline I32 lane_numbers() {
  I32 numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// Rounds onto a Target. It clamps first, because converting a huge float to int32 is not portable.
class Rounder {
 public:
  explicit Rounder(Target target)
      : low_(splat(float(target.min - target.zero_point))),
        high_(splat(float(target.max - target.zero_point))),
        zero_point_(splat(target.zero_point)) {}

  I32 operator()(F32 v) const { return round_to_int(min(max(v, low_), high_)) + zero_point_; }

 private:
  F32 low_, high_;
  I32 zero_point_;
};

// Adding this to a float below 2^22 leaves no fraction, and so rounds it half to even.
inline constexpr float kRoundingShift = 0x1.8p23f;

// round(v) + zero_point, for a Narrower. Where that is inexact, it is far past any uint8.
FXQ_INLINE inline F32 rounded_from(F32 zero_point, F32 v) {
  return (v + kRoundingShift) - (kRoundingShift - zero_point);
}

// Writes n bytes, of value(i, lanes) for each vector.
template <typename Value>
FXQ_INLINE inline void round_all(int64_t n, Target target, uint8_t* y, const Value& value) {
  const Narrower narrow(target);
  int64_t i = 0;
  for (; i + kVectorBytes <= n; i += kVectorBytes) {
    const auto part = [&](int v) FXQ_INLINE { return value(i + v * kLanes, kLanes); };
    store(y + i, narrow(part(0), part(1), part(2), part(3)));
  }
  const Rounder round(target);
  for_each_vector(n - i, [&](int64_t rest, int lanes) FXQ_INLINE {
    store_bytes(y + i + rest, round(value(i + rest, lanes)), lanes);
  });
}

}  // namespace fxq::kernels::FXQ_ISA
