// The primitives of portable.h for AArch64, with the dot product extension where it is compiled in.
#pragma once

#include <arm_neon.h>

#include "kernels/simd/types.h"

namespace fxq::kernels::FXQ_ISA {

inline constexpr Tiling kTiling = {kLanes, 4, 2, true, 4};
inline constexpr int kAccumulators = 16;
inline constexpr int kInt4Rows = 2;
// NEON multiplies bytes of one signedness only, so activations are moved into -128..127.
inline constexpr bool kDotIsSigned = true;

inline F32 min(F32 a, F32 b) { return vminnmq_f32(a, b); }
inline F32 max(F32 a, F32 b) { return vmaxnmq_f32(a, b); }
inline F32 clamp(F32 v, F32 low, F32 high) { return vminq_f32(vmaxq_f32(v, low), high); }
inline F32 multiply_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

inline F32 load_floats(const float* x) { return load<F32>(x); }
inline F32 load_floats(const double* x) {
  return vcvt_high_f32_f64(vcvt_f32_f64(vld1q_f64(x)), vld1q_f64(x + 2));
}
inline F32 load_floats(const BFloat16* x) { return (F32)vshll_n_u16(load<uint16x4_t>(x), 16); }
inline F32 load_floats(const Float16* x) { return vcvt_f32_f16(load<float16x4_t>(x)); }

// Arm cores notice whole lines being written, and bypass the cache by themselves.
inline void stream(float* y, F32 v) { store(y, v); }
inline void store_halves(void* y, U32 v) { store(y, vmovn_u32(v)); }
inline void store_floats(Float16* y, F32 v) { store(y, vcvt_f16_f32(v)); }

inline uint32_t lane_bits(I32 v) { return vaddvq_s32(v & I32{1, 2, 4, 8}); }

inline I32 load_bytes(const uint8_t* x) {
  const uint8x8_t bytes = vreinterpret_u8_u32(vdup_n_u32(load<uint32_t>(x)));
  return (I32)vmovl_u16(vget_low_u16(vmovl_u8(bytes)));
}
inline void store_bytes(uint8_t* y, I32 v) {
  const uint8x16_t low_bytes = {0, 4, 8, 12};
  store(y, vgetq_lane_u32((uint32x4_t)vqtbl1q_u8((uint8x16_t)v, low_bytes), 0));
}

inline I32 round_to_int(F32 v) { return vcvtnq_s32_f32(v); }

class Narrower {
 public:
  explicit Narrower(Target target)
      : zero_point_(vdupq_n_s16(int16_t(target.zero_point))),
        low_(vdupq_n_u8(uint8_t(target.min))),
        high_(vdupq_n_u8(uint8_t(target.max))) {}

  U8 operator()(F32 a, F32 b, F32 c, F32 d) const {
    return vminq_u8(vmaxq_u8(vqmovun_high_s16(vqmovun_s16(pair(a, b)), pair(c, d)), low_), high_);
  }

 private:
  // Conversion saturates, but would turn NaN into the zero point.
  static I32 whole(F32 v) { return round_to_int(max(v, splat(-kFarAway))); }
  int16x8_t pair(F32 a, F32 b) const {
    return vqaddq_s16(vqmovn_high_s32(vqmovn_s32(whole(a)), whole(b)), zero_point_);
  }

  int16x8_t zero_point_;
  uint8x16_t low_, high_;
};

inline I32 truncate(F32 v) { return vcvtq_s32_f32(min(v, splat(kFarAway))); }

inline I32 load_quad(const uint8_t* a) { return (I32)((U8)splat(load<int32_t>(a)) ^ 0x80); }
inline I32 load_quads(const uint8_t* a) { return (I32)(load<U8>(a) ^ 0x80); }

inline I32 dot4(I32 acc, I32 quad, I32 weights) {
  const int8x16_t a = (int8x16_t)quad, w = (int8x16_t)weights;
#if defined(FXQ_ISA_neon_dot)
  return vdotq_s32(acc, a, w);
#else
  const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(w));
  return vpadalq_s16(acc, vpaddq_s16(low, vmull_high_s8(a, w)));
#endif
}

inline I32 load_widened(const int8_t* x) { return (I32)vmovl_s8(vld1_s8(x)); }
inline I32 load_widened(const uint8_t* x) { return (I32)vmovl_u8(vld1_u8(x)); }

// The two products of a pair stay apart until the end.
struct PairSums {
  int32x4_t low, high;
};
inline PairSums add_pairs(PairSums sums, I32 a, I32 b) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return {vmlal_s16(sums.low, vget_low_s16(x), vget_low_s16(y)), vmlal_high_s16(sums.high, x, y)};
}
inline I32 pair_lanes(PairSums sums) { return vpaddq_s32(sums.low, sums.high); }

inline double sum_of(I32 v) { return double(vaddlvq_s32(v)); }

inline constexpr int kBundledAtOnce = 8;
inline void store_bundles(int32_t* words, const uint8_t* const* from, int64_t at) {
  const uint16x8_t a = vmovl_u8(vld1_u8(from[0] + at)), b = vmovl_u8(vld1_u8(from[1] + at));
  store(words, vzip1q_u16(a, b));
  store(words + kLanes, vzip2q_u16(a, b));
}

// One instruction reads 64 entries, and leaves the lanes whose index is past them.
class ByteTable {
 public:
  explicit ByteTable(const uint8_t* table) {
    for (int quarter = 0; quarter < 4; ++quarter) {
      quarters_[quarter] = load<uint8x16x4_t>(table + 64 * quarter);
    }
  }

  U8 operator()(U8 x) const {
    uint8x16_t y = vqtbl4q_u8(quarters_[0], x);
    y = vqtbx4q_u8(y, quarters_[1], x - 64);
    y = vqtbx4q_u8(y, quarters_[2], x - 128);
    return vqtbx4q_u8(y, quarters_[3], x - 192);
  }

 private:
  uint8x16x4_t quarters_[4];
};

}  // namespace fxq::kernels::FXQ_ISA
