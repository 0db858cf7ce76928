// The primitives of the instruction set being compiled, and the helpers that all loops share.
#pragma once

#if defined(FXQ_ISA_avx2)
#include "kernels/simd/avx2.h"
#elif defined(FXQ_ISA_neon) || defined(FXQ_ISA_neon_dot)
#include "kernels/simd/neon.h"
#else
#include "kernels/simd/portable.h"
#endif

#define FXQ_INLINE __attribute__((always_inline))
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

// Lanes past `lanes` are zero, and their memory is not touched.
template <typename T>
FXQ_INLINE inline F32 load_floats(const T* x, int lanes) {
  if (lanes == kLanes) return load_floats(x);
  T part[kLanes] = {};
  for (int i = 0; i < lanes; ++i) part[i] = x[i];
  return load_floats(part);
}

FXQ_INLINE inline I32 load_bytes(const uint8_t* x, int lanes) {
  if (lanes == kLanes) return load_bytes(x);
  uint8_t part[kLanes] = {};
  for (int i = 0; i < lanes; ++i) part[i] = x[i];
  return load_bytes(part);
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
  T part[kLanes];
  store_floats(part, v);
  for (int i = 0; i < lanes; ++i) y[i] = part[i];
}

FXQ_INLINE inline void store_bytes(uint8_t* y, I32 v, int lanes) {
  if (lanes == kLanes) return store_bytes(y, v);
  for (int i = 0; i < lanes; ++i) y[i] = uint8_t(v[i]);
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

}  // namespace fxq::kernels::FXQ_ISA
