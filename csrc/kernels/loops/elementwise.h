// Ops that treat every element alike.
#pragma once

#include "kernels/simd/simd.h"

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
void quantize_normalized(const Normalizing& arguments) {
  const Normalizing n = arguments;
  for (int64_t row = 0; row < n.rows; ++row) {
    const T* x = static_cast<const T*>(n.x) + row * n.columns;
    round_all(n.columns, n.target, n.y + row * n.y_stride, [&](int64_t c, int lanes) FXQ_INLINE {
      const F32 scaled = load_floats(x + c, lanes) * load_floats(n.gain + c, lanes);
      return zero_if_nan((scaled + load_floats(n.shift + c, lanes)) * n.inverse_scale);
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

inline void lookup(const uint8_t* x, int64_t n, const uint8_t* table, uint8_t* y) {
  const ByteTable vectors(table);
  int64_t i = 0;
  for (; i + kVectorBytes <= n; i += kVectorBytes) store(y + i, vectors(load<U8>(x + i)));
  if (i < n) store_part(y + i, vectors(load_part(x + i, n - i)), n - i);
}

}  // namespace fxq::kernels::FXQ_ISA
