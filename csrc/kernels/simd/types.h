// Vector types. Arithmetic and comparisons come from the compiler's vector extensions, so each
// instruction set only supplies what those cannot say: conversions and widening multiplies.
#pragma once

#include "kernels/kernels.h"

namespace fxq::kernels::FXQ_ISA {

#if defined(FXQ_ISA_avx512_vnni)
inline constexpr int kVectorBytes = 64;
#elif defined(FXQ_ISA_avx2) || defined(FXQ_ISA_avx_vnni)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif
inline constexpr int kLanes = kVectorBytes / 4;

using F32 = float __attribute__((vector_size(kVectorBytes)));
using I32 = int32_t __attribute__((vector_size(kVectorBytes)));
using U32 = uint32_t __attribute__((vector_size(kVectorBytes)));
using U8 = uint8_t __attribute__((vector_size(kVectorBytes)));
using I16 = int16_t __attribute__((vector_size(kVectorBytes)));
using U16 = uint16_t __attribute__((vector_size(kVectorBytes)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <typename V>
inline V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename V>
inline void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

inline F32 splat(float value) { return value - F32{}; }
inline I32 splat(int32_t value) { return value + I32{}; }
inline F32 to_float(I32 v) { return __builtin_convertvector(v, F32); }

// What `truncate` may return for NaN and huge values: anything at least this far from zero.
inline constexpr float kFarAway = 0x1p30f;

}  // namespace fxq::kernels::FXQ_ISA
