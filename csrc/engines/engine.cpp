#include "engines/engine.h"

#include <algorithm>

#include "engines/gemm.h"
#include "engines/methods.h"
#include "engines/tiled.h"
#include "kernels/dispatch.h"

namespace fxq::engines {
namespace {

Method choose_native(const Shape& shape, const kernels::Windows& windows) {
  if (shape.is_depthwise()) return suits_slide(shape, windows) ? pack_slide : pack_depthwise;
  return suits_winograd(shape, windows) ? pack_winograd : pack_direct;
}

#if FXQ_HAS_FBGEMM
std::unique_ptr<Conv> pack_on_fbgemm(const Weights& weights) {
  return pack_tiled(weights, [](const int8_t* matrix, int64_t columns, int64_t depth) {
    return pack_exactly(pack_fbgemm_gemm, matrix, columns, depth);
  });
}

// With vectors of one width, both reach the multipliers' limit, and the native kernels save the
// copy of each window. So FBGEMM wins where its vectors are wider, on layers that fill them.
Method choose_fbgemm(const Shape& shape, const kernels::Windows& windows) {
  const bool fills = shape.depth() >= 32 && shape.outputs / shape.groups >= fbgemm_lanes();
  const bool is_wider = fbgemm_lanes() > kernels::active().tiling.lanes;
  return is_wider && fills && !shape.is_depthwise() ? pack_on_fbgemm
                                                    : choose_native(shape, windows);
}
#endif

#if FXQ_HAS_QNNPACK
std::unique_ptr<Conv> pack_on_qnnpack(const Weights& weights) {
  return pack_tiled(weights, pack_qnnpack_gemm);
}

Method choose_qnnpack(const Shape& shape, const kernels::Windows& windows) {
  // A GEMM does depthwise convs badly. With fewer than eight inputs, QNNPACK reads bytes before
  // the start of a row.
  return shape.is_depthwise() || shape.depth() < 8 ? choose_native(shape, windows)
                                                   : pack_on_qnnpack;
}
#endif

std::vector<Engine> detect() {
  std::vector<Engine> found;
#if FXQ_HAS_FBGEMM
  if (fbgemm_is_usable()) found.push_back({"fbgemm", choose_fbgemm});
#endif
#if FXQ_HAS_QNNPACK
  if (qnnpack_is_usable()) found.push_back({"qnnpack", choose_qnnpack});
#endif
  found.push_back({"native", choose_native});
#if defined(__x86_64__)
  // QNNPACK stops at SSE2 on x86, so it is never the default there.
  if (std::string_view(found.front().name) == "qnnpack") std::swap(found.front(), found.back());
#endif
  return found;
}

}  // namespace

std::span<const Engine> usable() {
  static const std::vector<Engine> engines = detect();
  return engines;
}

bool uses_own_kernels(const Engine& engine) {
  const Shape shape{1024, 1024, 1};
  const kernels::Windows row{1, shape.group_inputs, {}};
  return engine.choose(shape, row) == choose_native(shape, row);
}

const Engine* find(std::string_view name) {
  for (const Engine& engine : usable()) {
    if (name.empty() || name == engine.name) return &engine;
  }
  return nullptr;
}

}  // namespace fxq::engines
