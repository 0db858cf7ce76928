// What follows every conv and linear, on every engine, while the sums are still in cache.
#pragma once

#include "kernels/loops/curves.h"

namespace fxq::kernels::FXQ_ISA {

// Calls put(column, whether each is sound) for each vector.
template <typename Put>
FXQ_INLINE inline void make_terms(const Terms t, const Put& put) {
  for_each_vector(t.columns, [&](int64_t c, int lanes) FXQ_INLINE {
    const F32 weight_scale = load_floats(t.weight_scale + c, lanes);
    const F32 bias = t.bias ? load_floats(t.bias + c, lanes) : F32{};
    const auto own_or = [&](const float* own, float shared) FXQ_INLINE {
      return own ? load_floats(own + c, lanes) : splat(shared);
    };
    const F32 scale = own_or(t.inputs.scale, t.input.scale) * weight_scale;
    const U32 zero_point =
        (U32)round_to_int(own_or(t.inputs.zero_point, float(t.input.zero_point)));
    const F32 output_scale = own_or(t.outputs.scale, t.output_scale);
    F32 multiplier = scale, steps{};
    if (t.output_scale != 0) steps = zero_unless(bias != 0, bias / scale);
    if (t.output_scale != 0 && !t.has_curve) multiplier /= output_scale;
    if (t.outputs.scale) {
      store(t.inverse_scale + c, 1.0f / output_scale);
      store(t.zero_point + c, load_floats(t.outputs.zero_point + c, lanes));
    }
    const I32 fits = (steps >= -kLargestBias) & (steps <= kLargestBias);
    const U32 sums = lanes == kLanes ? load<U32>(t.weight_sums + c)
                                     : (U32)load_part(t.weight_sums + c, lanes * sizeof(int32_t));
    store(t.offset + c, (U32)round_to_int(zero_unless(fits, steps)) - zero_point * sums);
    store(t.multiplier + c, multiplier);
    store(t.float_bias + c, bias);
    put(c, (fits & (weight_scale > 0) & is_finite(multiplier)) | (lane_numbers() >= lanes));
  });
}

inline int64_t terms(const Terms& t) {
  I32 all = splat(-1);
  make_terms(t, [&](int64_t, I32 sound) FXQ_INLINE { all &= sound; });
  int64_t first = t.columns;
  if (sum_of(all) == -kLanes) return first;
  make_terms(t, [&](int64_t c, I32 sound) {
    for (int i = 0; i < kLanes; ++i) first = sound[i] ? first : lesser(first, c + i);
  });
  return first;
}

enum class Residual { kNone, kBytes, kFloats };

// Sums for some rows of an Epilogue, in place of its own.
struct SumRows {
  const int32_t* acc;
  int64_t acc_stride;
  int64_t first;
  int64_t count;
};

// Either term may have wrapped around; their sum has not.
FXQ_INLINE inline F32 corrected(const int32_t* acc, U32 offset) {
  return to_float((I32)(load<U32>(acc) + offset));
}

template <Residual kResidual>
FXQ_INLINE inline F32 with_residual(F32 v, Operand bytes, const float* floats, int64_t at,
                                    int lanes) {
  if constexpr (kResidual == Residual::kBytes) v += load_operand(bytes, at, lanes);
  if constexpr (kResidual == Residual::kFloats)
    v += load_floats(floats + at, lanes) * bytes.multiplier;
  return v;
}

// The vector holds kRows rows, end to end.
template <int kRows>
FXQ_INLINE inline void store_rows(uint8_t* y, int64_t stride, U8 qdata) {
  constexpr int kBytes = kVectorBytes / kRows;
  FXQ_UNROLL
  for (int row = 0; row < kRows; ++row) {
    __builtin_memcpy(y + row * stride, reinterpret_cast<char*>(&qdata) + row * kBytes, kBytes);
  }
}

// The last step before bytes, where all columns share their qparams.
template <Residual kResidual>
struct AddResidual {
  static constexpr Curve kFirst = kNoCurve;

  template <int kVectors>
  AddResidual(const Epilogue& e, Constant<kVectors>)
      : bytes(e.residual), floats(e.float_residual) {}

  FXQ_INLINE F32 operator()(F32 product, int, int64_t at, int lanes) const {
    const F32 sum = with_residual<kResidual>(product, bytes, floats, at, lanes);
    return kResidual == Residual::kFloats ? zero_if_nan(sum) : sum;
  }

  Operand bytes;
  const float* floats;
};

// The same where each column has its own.
template <Curve kCurve>
struct RoundColumns {
  static constexpr Curve kFirst = kCurve;  // which its caller applies, to several vectors at once

  template <int kVectors>
  RoundColumns(const Epilogue& e, Constant<kVectors>) : low(e.float_min), high(e.float_max) {
    FXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      inverse[v] = load<F32>(e.inverse_scale + v * kLanes);
      zero_point[v] = load<F32>(e.zero_point + v * kLanes);
    }
  }

  FXQ_INLINE F32 operator()(F32 product, int v, int64_t, int) const {
    if (kCurve != kNoCurve) return product * inverse[v] + zero_point[v];
    return rounded_from(zero_point[v], min(max(product, inverse[v] * low), inverse[v] * high));
  }

  float low, high;
  F32 inverse[4], zero_point[4];
};

// For up to four vectors of columns, whose terms stay in registers. Arguments are copied, so that
// the compiler knows that stores to the output do not change them.
template <int kVectors, bool kIsWhole, typename Last>
void finish_bytes(const Epilogue& e, const SumRows& arguments) {
  const SumRows rows = arguments;
  const Narrower narrow(e.target);
  const int columns = kIsWhole ? kVectors * kLanes : int(e.columns);
  const int64_t stride = e.stride;
  const Last last(e, Constant<kVectors>{});
  uint8_t* bytes = e.bytes;
  U32 offset[kVectors];
  F32 multiplier[kVectors];
  FXQ_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    offset[v] = load<U32>(e.offset + v * kLanes);
    multiplier[v] = load<F32>(e.multiplier + v * kLanes);
  }
  // Narrowing takes four vectors. `place(i)` is the row and the vector of each.
  const auto qdata_of = [&](const auto& place) FXQ_INLINE {
    F32 values[4];
    FXQ_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto [row, v] = place(i);
      values[i] =
          corrected(rows.acc + row * rows.acc_stride + v * kLanes, offset[v]) * multiplier[v];
    }
    apply_curve<Last::kFirst>(values);
    const auto nth = [&](int i) FXQ_INLINE {
      const auto [row, v] = place(i);
      const int lanes = v + 1 < kVectors ? kLanes : columns - v * kLanes;
      return last(values[i], v, (rows.first + row) * stride + v * kLanes, lanes);
    };
    return narrow(nth(0), nth(1), nth(2), nth(3));
  };
  struct Place {
    int64_t row;
    int vector;
  };
  int64_t row = 0;
  constexpr int kRows = kIsWhole ? 4 / kVectors : 1;  // short ones go through it together
  for (; kRows > 1 && row + kRows <= rows.count; row += kRows) {
    const auto place = [&](int i) FXQ_INLINE { return Place{row + i / kVectors, i % kVectors}; };
    store_rows<kRows>(bytes + (rows.first + row) * stride, stride, qdata_of(place));
  }
  for (; row < rows.count; ++row) {
    const int64_t at = (rows.first + row) * stride;
    // A repeat costs nothing, or little under a curve.
    const U8 qdata =
        qdata_of([&](int i) FXQ_INLINE { return Place{row, i < kVectors ? i : i % 2 % kVectors}; });
    if constexpr (kIsWhole && kVectors != 3) {
      __builtin_memcpy(bytes + at, &qdata, kVectors * kLanes);
    } else {
      store_part(bytes + at, qdata, columns);
    }
  }
}

template <bool kPerToken, Residual kResidual, bool kHasGelu = false>
void finish_floats(const Epilogue& arguments, const SumRows& sums) {
  const Epilogue e = arguments;
  const SumRows rows = sums;
  const F32 low = splat(e.float_min), high = splat(e.float_max);
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
    const int32_t* acc = rows.acc + (row - rows.first) * rows.acc_stride;
    const TokenQParams own = kPerToken ? e.token_qparams[row] : TokenQParams{1, 1};
    for_each_vector(e.columns, [&](int64_t c, int lanes) FXQ_INLINE {
      const int64_t at = row * e.stride + c;
      F32 v = corrected(acc + c, load<U32>(e.offset + c) * uint32_t(own.zero_point)) *
              (load<F32>(e.multiplier + c) * own.scale);
      v = with_residual<kResidual>(v + load<F32>(e.float_bias + c), e.residual, e.float_residual,
                                   at, lanes);
      if constexpr (kHasGelu) return store_floats(e.floats + at, gelu(v), lanes);
      v = v < low ? low : v;  // not max(), so that NaN passes through as it does in float
      store_floats(e.floats + at, v > high ? high : v, lanes);
    });
  }
}

inline void copy_sums(const Epilogue& e, const SumRows& rows) {
  for (int64_t row = 0; row < rows.count; ++row) {
    __builtin_memcpy(e.sums + (rows.first + row) * e.stride, rows.acc + row * rows.acc_stride,
                     e.columns * sizeof *e.sums);
  }
}

// Finishes a tile of two whole vectors in its registers, for byte output.
template <typename Last>
class InRegisters {
 public:
  explicit InRegisters(const Epilogue& e) : e_(e), narrow_(e.target) {}

  FXQ_INLINE I32 start(int v) const { return load<I32>(e_.offset + v * kLanes); }

  template <int kRows>
  FXQ_INLINE void operator()(int64_t first, const I32 (&sums)[kRows][2]) const {
    const int64_t stride = e_.stride;
    const Last last(e_, Constant<2>{});
    const F32 multiplier[] = {load<F32>(e_.multiplier), load<F32>(e_.multiplier + kLanes)};
    uint8_t* bytes = e_.bytes;
    const Narrower narrow = narrow_;
    FXQ_UNROLL
    for (int row = 0; row < kRows; row += 2) {
      const int next = row + 1 < kRows ? row + 1 : row;
      const auto product = [&](int r, int v)
                               FXQ_INLINE { return to_float(sums[r][v]) * multiplier[v]; };
      F32 values[] = {product(row, 0), product(row, 1), product(next, 0), product(next, 1)};
      apply_curve<Last::kFirst>(values);
      const auto nth = [&](int i) FXQ_INLINE {
        const int64_t at = (first + (i < 2 ? row : next)) * stride + i % 2 * kLanes;
        return last(values[i], i % 2, at, kLanes);
      };
      store_rows<2>(bytes + (first + row) * stride, (next - row) * stride,
                    narrow(nth(0), nth(1), nth(2), nth(3)));
    }
  }

 private:
  const Epilogue& e_;
  Narrower narrow_;
};

using Finisher = void (*)(const Epilogue&, const SumRows&);

template <int kVectors, typename Last>
Finisher byte_finisher(const Epilogue& e) {
  return e.columns == kVectors * kLanes ? finish_bytes<kVectors, true, Last>
                                        : finish_bytes<kVectors, false, Last>;
}

template <int kVectors>
Finisher column_finisher(const Epilogue& e) {
  if (e.curve == kSilu) return byte_finisher<kVectors, RoundColumns<kSilu>>(e);
  if (e.curve == kHardswish) return byte_finisher<kVectors, RoundColumns<kHardswish>>(e);
  if (e.curve == kGelu) return byte_finisher<kVectors, RoundColumns<kGelu>>(e);
  return byte_finisher<kVectors, RoundColumns<kNoCurve>>(e);
}

template <int kVectors, Residual kResidual>
Finisher finisher_with(const Epilogue& e) {
  if (e.token_qparams) return finish_floats<true, kResidual>;
  if (e.floats) return finish_floats<false, kResidual>;
  return byte_finisher<kVectors, AddResidual<kResidual>>(e);
}

// Byte output must end in vector number kVectors.
template <int kVectors>
Finisher finisher_for(const Epilogue& e) {
  if (e.sums) return copy_sums;
  if (e.zero_point) return column_finisher<kVectors>(e);
  if (e.curve == kGelu) return finish_floats<true, Residual::kNone, true>;
  if (e.residual.data) return finisher_with<kVectors, Residual::kBytes>(e);
  if (e.float_residual) return finisher_with<kVectors, Residual::kFloats>(e);
  return finisher_with<kVectors, Residual::kNone>(e);
}

inline void epilogue(const Epilogue& e, const int32_t* acc, int64_t acc_stride) {
  if (!e.bytes) return finisher_for<1>(e)(e, {acc, acc_stride, 0, e.rows});
  for (int64_t c = 0; c < e.columns; c += kVectorBytes) {
    Epilogue part = e;
    part.columns = lesser(kVectorBytes, e.columns - c);
    part.offset += c, part.multiplier += c, part.bytes += c;
    if (part.zero_point) part.zero_point += c, part.inverse_scale += c;
    if (part.residual.data) part.residual.data += c;
    if (part.float_residual) part.float_residual += c;
    with_constant<4>((part.columns + kLanes - 1) / kLanes, [&](auto vectors) {
      finisher_for<vectors.value>(part)(part, {acc + c, acc_stride, 0, e.rows});
    });
  }
}

}  // namespace fxq::kernels::FXQ_ISA
