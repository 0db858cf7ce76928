// Compiled once per instruction set, with FXQ_ISA naming it. Everything it includes lands in the
// namespace of that name, so no two compilations share a symbol.
#include "kernels/loops/attention.h"
#include "kernels/loops/dense.h"
#include "kernels/loops/depthwise.h"
#include "kernels/loops/elementwise.h"
#include "kernels/loops/epilogue.h"
#include "kernels/loops/gates.h"
#include "kernels/loops/gather.h"
#include "kernels/loops/gptq.h"
#include "kernels/loops/observe.h"
#include "kernels/loops/pool.h"
#include "kernels/loops/slide.h"
#include "kernels/loops/stored.h"
#include "kernels/loops/transpose.h"
#include "kernels/loops/weight_only.h"
#include "kernels/loops/winograd.h"

// VNNI does nothing for these loops, which wait on memory. dispatch.cpp fills in those of AVX2.
#if defined(FXQ_ISA_avx512_vnni) || defined(FXQ_ISA_avx_vnni)
#define FXQ_UNLESS_VNNI(loop) nullptr
#else
#include "kernels/loops/fake_quantize.h"
#include "kernels/loops/groups.h"
#include "kernels/loops/histogram.h"
#define FXQ_UNLESS_VNNI(loop) loop
#endif

#define FXQ_QUOTE(name) #name
#define FXQ_NAME(name) FXQ_QUOTE(name)

namespace fxq::kernels::FXQ_ISA {

template <typename T>
constexpr FloatKernels kFloatKernels = {
    .min_max = min_max<T>,
    .min_max_columns = min_max_columns<T>,
    .histogram = FXQ_UNLESS_VNNI(histogram<T>),
    .scale = scale<T>,
    .quantize = quantize<T>,
    .quantize_normalized = quantize_normalized<T>,
    .quantize_columns = quantize_columns<T>,
    .quantize_wide = quantize_wide<T>,
    .fake_quantize = FXQ_UNLESS_VNNI(fake_quantize<T>),
    .masked_gradient = FXQ_UNLESS_VNNI(masked_gradient<T>),
    .learned_gradient = FXQ_UNLESS_VNNI(learned_gradient<T>),
    .largest_pair_mean = FXQ_UNLESS_VNNI(largest_pair_mean<T>),
    .round_groups = FXQ_UNLESS_VNNI(round_groups<T>),
    .widen = widen<T>,
    .narrow = narrow<T>,
};

extern const Kernels kTable = {
    .name = FXQ_NAME(FXQ_ISA),
    .tiling = kTiling,
    .of = {kFloatKernels<float>, kFloatKernels<double>, kFloatKernels<BFloat16>,
           kFloatKernels<Float16>},
    .dequantize = dequantize,
    .add = add,
    .multiply = multiply,
    .gate = gate,
    .lookup = lookup,
    .blend = blend,
    .max_pool = max_pool,
    .average_pool = average_pool,
    .gather = gather,
    .mark_loud = mark_loud,
    .dense = dense,
    .bundle = bundle,
    .depthwise = depthwise,
    .slide = kSlide,
    .winograd_input = winograd_input,
    .winograd = winograd,
    .stored_gemm = stored_gemm,
    .weight_only_8 = weight_only_8,
    .weight_only_4 = weight_only_4,
    .terms = terms,
    .epilogue = epilogue,
    .lstm_gates = lstm_gates,
    .gru_gates = gru_gates,
    .normalize = normalize,
    .activate = activate,
    .rotate = rotate,
    .attend = attend,
    .round_in_turn = round_in_turn,
    .transpose_bytes = transpose<uint8_t>,
    .transpose_floats = transpose<uint32_t>,
};

}  // namespace fxq::kernels::FXQ_ISA
