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

FXQ_INLINE inline void store_floats(float* y, F32 v, int lanes) {
  if (lanes == kLanes) return store(y, v);
  for (int i = 0; i < lanes; ++i) y[i] = v[i];
}

FXQ_INLINE inline void store_bytes(uint8_t* y, I32 v, int lanes) {
  if (lanes == kLanes) return store_bytes(y, v);
  for (int i = 0; i < lanes; ++i) y[i] = uint8_t(v[i]);
}

FXQ_INLINE inline F32 load_operand(const Operand& x, int64_t i, int lanes) {
  return to_float(load_bytes(x.data + i, lanes) - x.zero_point) * x.multiplier;
}

inline F32 zero_if_nan(F32 v) { return (F32)((I32)v & (v == v)); }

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
