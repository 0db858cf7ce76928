// One step of an LSTM or a GRU, after its products. ops/recurrent.py has the same steps in order.
#pragma once

#include "kernels/simd/simd.h"

namespace fxq::kernels::FXQ_ISA {

// A library's exponential would differ between machines in its last bit.
inline F32 sigmoid(F32 x) {
  const F32 power = clamp(x * -1.442695f, splat(-100.0f), splat(100.0f));
  const I32 whole = round_to_int(power);
  const F32 rest = (power - to_float(whole)) * 0.6931472f;
  F32 series = splat(1.0f / 720);
  constexpr float kTerms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  for (const float term : kTerms) series = series * rest + term;
  return 1.0f / (series * (F32)(((U32)whole + 127) << 23) + 1.0f);
}

inline F32 tanh(F32 x) { return sigmoid(x * 2.0f) * 2.0f - 1.0f; }

inline void lstm_gates(const float* driven, const float* own, int64_t n, float* cell, float* y) {
  for_each_vector(n, [&](int64_t i, int lanes) FXQ_INLINE {
    const auto gate = [&](int number) FXQ_INLINE {
      return load_floats(driven + number * n + i, lanes) + load_floats(own + number * n + i, lanes);
    };
    const F32 c =
        sigmoid(gate(1)) * load_floats(cell + i, lanes) + sigmoid(gate(0)) * tanh(gate(2));
    store_floats(cell + i, c, lanes);
    store_floats(y + i, sigmoid(gate(3)) * tanh(c), lanes);
  });
}

inline void gru_gates(const float* driven, const float* own, int64_t n, float* state) {
  for_each_vector(n, [&](int64_t i, int lanes) FXQ_INLINE {
    const auto part = [&](const float* x, int number)
                          FXQ_INLINE { return load_floats(x + number * n + i, lanes); };
    const F32 reset = sigmoid(part(driven, 0) + part(own, 0));
    const F32 keep = sigmoid(part(driven, 1) + part(own, 1));
    const F32 fresh = tanh(part(driven, 2) + reset * part(own, 2));
    store_floats(state + i, fresh + keep * (part(state, 0) - fresh), lanes);
  });
}

}  // namespace fxq::kernels::FXQ_ISA
