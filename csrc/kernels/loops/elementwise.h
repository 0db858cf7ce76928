// Ops that treat every element alike.
#pragma once

#include "kernels/loops/gates.h"
#include "kernels/loops/observe.h"

namespace fxq::kernels::FXQ_ISA {

template <typename T>
void scale(const void* data, int64_t n, const float* factors, float* y) {
  const T* x = static_cast<const T*>(data);
  for_each_vector(n, [&](int64_t i, int lanes) FXQ_INLINE {
    store_floats(y + i, load_floats(x + i, lanes) * load_floats(factors + i, lanes), lanes);
  });
}

template <typename T>
void quantize(const void* data, int64_t n, float inverse_scale, Target target, uint8_t* y) {
  const T* x = static_cast<const T*>(data);
  round_all(n, target, y, [&](int64_t i, int lanes) FXQ_INLINE {
    return zero_if_nan(load_floats(x + i, lanes) * inverse_scale);
  });
}

template <typename T>
void quantize_normalized(const Normalizing& arguments, Range& range) {
  const Normalizing n = arguments;
  LaneRanges ranges;
  I32 finite = splat(-1);
  for (int64_t row = 0; row < n.rows; ++row) {
    const T* x = static_cast<const T*>(n.x) + row * n.columns;
    round_all(n.columns, n.target, n.y + row * n.y_stride, [&](int64_t c, int lanes) FXQ_INLINE {
      const F32 scaled = load_floats(x + c, lanes) * load_floats(n.gain + c, lanes);
      const F32 v = scaled + load_floats(n.shift + c, lanes);
      ranges.widen(v, v);
      finite &= is_finite(v);
      return zero_if_nan(v * n.inverse_scale);
    });
  }
  if (sum_of(finite) != -kLanes) return void(++range.skipped);
  ranges.widen(F32{}, F32{});  // as the lanes past a row's end have, with some widths of vector
  ranges.add_to(range);
}

template <typename T>
void quantize_columns(const QuantizingColumns& arguments) {
  const QuantizingColumns q = arguments;
  for (int64_t row = 0; row < q.rows; ++row) {
    const T* x = static_cast<const T*>(q.x) + row * q.columns;
    round_all(q.columns, q.target, q.y + row * q.columns, [&](int64_t c, int lanes) FXQ_INLINE {
      const F32 steps = load_floats(x + c, lanes) * load_floats(q.inverse_scale + c, lanes);
      return rounded_from(load_floats(q.zero_point + c, lanes), zero_if_nan(steps));
    });
  }
}

inline void dequantize(Operand x, int64_t n, float* y) {
  for_each_vector(n, [&](int64_t i, int lanes)
                         FXQ_INLINE { store_floats(y + i, load_operand(x, i, lanes), lanes); });
}

inline void add(Operand a, Operand b, int64_t n, Target target, uint8_t* y) {
  round_all(n, target, y, [&](int64_t i, int lanes) FXQ_INLINE {
    return load_operand(a, i, lanes) + load_operand(b, i, lanes);
  });
}

inline void multiply(Operand a, Operand b, int64_t n, Target target, uint8_t* y) {
  round_all(n, target, y, [&](int64_t i, int lanes) FXQ_INLINE {
    const I32 product = (load_bytes(a.data + i, lanes) - a.zero_point) *
                        (load_bytes(b.data + i, lanes) - b.zero_point);
    return to_float(product) * a.multiplier;
  });
}

inline void gate(const Gating& gating) {
  const Gating g = gating;
  for_each_vector(g.columns, [&](int64_t c, int lanes) FXQ_INLINE {
    F32 v = zero_if_nan(load_floats(g.gate + c, lanes));
    if (g.function == GateFunction::kSigmoid) v = sigmoid(v);
    if (g.function == GateFunction::kHardsigmoid) v = clamp(v + 3.0f, F32{}, splat(6.0f)) / 6.0f;
    const F32 multiplier = v * load_floats(g.ratio + c, lanes);
    store_floats(g.scratch + c, clamp(multiplier, splat(-0x1p20f), splat(0x1p20f)), lanes);
  });
  for (int64_t row = 0; row < g.rows; ++row) {
    const uint8_t* x = g.x + row * g.columns;
    round_all(g.columns, g.target, g.y + row * g.columns, [&](int64_t c, int lanes) FXQ_INLINE {
      const F32 steps = to_float(load_bytes(x + c, lanes)) - load_floats(g.zero_point + c, lanes);
      return steps * load_floats(g.scratch + c, lanes);
    });
  }
}

inline void lookup(const uint8_t* x, int64_t n, const uint8_t* table, uint8_t* y) {
  const ByteTable vectors(table);
  int64_t i = 0;
  for (; i + kVectorBytes <= n; i += kVectorBytes) store(y + i, vectors(load<U8>(x + i)));
  if (i < n) store_part(y + i, vectors(load_part(x + i, n - i)), n - i);
}

}  // namespace fxq::kernels::FXQ_ISA
