#include "engines/engine.h"

#include <algorithm>

#include "engines/depthwise.h"
#include "engines/gemm.h"
#include "engines/tiled.h"
#include "kernels/dispatch.h"

namespace fxq::engines {
namespace {

// A GEMM does depthwise convs badly, whoever wrote it.
template <PackGemm kPack>
std::unique_ptr<Conv> pack_on(const Weights& weights) {
  return weights.is_depthwise() ? pack_depthwise(weights) : pack_tiled(weights, kPack);
}

template <PackGemm kPack>
std::unique_ptr<Gemm> exactly(const int8_t* weights, int64_t columns, int64_t depth) {
  return pack_exactly(kPack, weights, columns, depth);
}

#if FXQ_HAS_QNNPACK
std::unique_ptr<Gemm> qnnpack_or_native(const int8_t* weights, int64_t columns, int64_t depth) {
  // With fewer than eight inputs, QNNPACK reads bytes before the start of a row.
  return (depth < 8 ? exactly<pack_native_gemm> : pack_qnnpack_gemm)(weights, columns, depth);
}
#endif

std::vector<Engine> detect() {
  std::vector<Engine> found;
#if FXQ_HAS_FBGEMM
  if (fbgemm_is_usable()) found.push_back({"fbgemm", pack_on<exactly<pack_fbgemm_gemm>>});
#endif
#if FXQ_HAS_QNNPACK
  if (qnnpack_is_usable()) found.push_back({"qnnpack", pack_on<qnnpack_or_native>});
#endif
  found.push_back({"native", pack_on<exactly<pack_native_gemm>>});
#if defined(__x86_64__)
  // QNNPACK stops at SSE2 on x86, so it is never the default there.
  if (std::string_view(found.front().name) == "qnnpack") std::swap(found.front(), found.back());
#endif
  return found;
}

}  // namespace

void Sink::write(const int32_t* acc, int64_t acc_stride, int64_t first_pixel, int64_t pixels,
                 int64_t first_output, int64_t outputs) const {
  const int64_t at = first_pixel * epilogue.stride + first_output;
  if (raw) {
    for (int64_t row = 0; row < pixels; ++row) {
      std::copy_n(acc + row * acc_stride, outputs, raw + at + row * epilogue.stride);
    }
    return;
  }
  const auto advance = [](auto*& pointer, int64_t by) {
    if (pointer) pointer += by;
  };
  kernels::Epilogue tile = epilogue;
  tile.acc = acc;
  tile.acc_stride = acc_stride;
  tile.rows = pixels;
  tile.columns = outputs;
  advance(tile.offset, first_output);
  advance(tile.multiplier, first_output);
  advance(tile.float_bias, first_output);
  advance(tile.row_grids, first_pixel);
  advance(tile.residual.data, at);
  advance(tile.float_residual, at);
  advance(tile.bytes, at);
  advance(tile.floats, at);
  kernels::active().epilogue(tile);
}

std::span<const Engine> usable() {
  static const std::vector<Engine> engines = detect();
  return engines;
}

const Engine* find(std::string_view name) {
  for (const Engine& engine : usable()) {
    if (name.empty() || name == engine.name) return &engine;
  }
  return nullptr;
}

}  // namespace fxq::engines
