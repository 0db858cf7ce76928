// The contract between the loops and everything above them.
//
// A kernel sees pointers, strides and one parameter struct. It does not allocate, thread or check
// its arguments. Each instruction set fills one `Kernels` table, and all tables give the same bits,
// except in the kernels of fused.h.
// Strides are in elements.
//
// These headers hold data only. An inline function here would be compiled once per instruction set,
// and the linker would be free to keep the AVX2 copy for everyone.
#pragma once

#include "kernels/fused.h"
#include "kernels/training.h"

namespace fxq::kernels {

// One spatial axis of a sliding window. Tap t of output o reads o * stride - pad + t * dilation.
struct Axis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad = 0;
};

// Windows over a channels-last image. Fewer than three axes leave the leading ones at size 1.
struct Windows {
  int64_t batch = 1;
  int64_t channels = 1;
  Axis axes[3];
};

// Copies the windows of some output pixels into matrix rows, in [spatial..., channel] order.
struct Gather {
  const uint8_t* image;  // already offset to the first channel wanted
  int64_t channels;      // how many are wanted
  uint8_t padding;
  int64_t first_pixel;
  int64_t pixels;
  uint8_t* rows;
  int64_t row_stride;
  const uint8_t* channel_padding = nullptr;  // in place of `padding`, for each channel wanted
};

// No vector has more 32-bit lanes. The layout of 4-bit weights, which is saved, rests on it.
inline constexpr int kPanelColumns = 16;
// The bytes of one lane, which are multiplied and added up at once.
inline constexpr int kDepthStep = 4;

// The kernels that read weights as a model stores them take at most this many rows and outputs at
// a time. With only a few rows they wait on memory, and take any number of outputs.
inline constexpr int kStoredRows = 64, kStoredColumns = 64, kFewRows = 2;

// acc = a * weights, with weights as [column][depth] that obey the pair limit.
struct StoredGemm {
  const uint8_t* a;
  int64_t a_stride;
  int64_t rows;
  int64_t depth;
  const int8_t* weights;
  const int32_t* weight_sums;
  int64_t columns;
  int32_t* acc;
  int64_t acc_stride;
};

// A weight-only layer's activations lie within -kWideLimit..kWideLimit.
inline constexpr int32_t kWideLimit = 32767;

// y = clamp(x * weights * row_scale + bias, min, max), and NaN for NaN.
struct WideProduct {
  const int16_t* x;  // [row][depth]
  const float* row_scales;
  int64_t rows;
  int64_t depth;
  int64_t columns;
  const float* bias;  // or null
  float min;
  float max;
  float* y;
  int64_t y_stride;
};

// 4-bit weights stand for (value - zero_point) * scale, with both given for each group of inputs.
// A 32-bit word holds eight inputs of one output: from its lowest bits, 0 2 4 6 1 3 5 7.
inline constexpr int kInt4PerWord = 8;
inline constexpr int kLargestGroup = 4096;  // whose sum of products still fits int32

struct Int4Weights {
  const uint8_t* qdata;        // [panel][depth / kNibblesPerWord][kPanelColumns] words
  const uint16_t* scales;      // [panel][group][kPanelColumns], bfloat16
  const uint8_t* zero_points;  // likewise, less the upper four bits; null if all are 8
  int64_t group_size;          // a multiple of kNibblesPerWord that divides the depth
  const int32_t* group_sums;   // of the activations: [row][group]
};

// The qparams of one dynamically quantized token.
struct TokenQParams {
  float scale;
  int32_t zero_point;
};

// A scale and a zero point for each channel, or null.
struct ChannelQParams {
  const float* scale = nullptr;
  const float* zero_point = nullptr;
};

// The activations that are no clamp.
enum Curve { kNoCurve, kSilu, kHardswish, kGelu };

// Makes the per-column arrays of an Epilogue, and writes whole vectors of them.
struct Terms {
  int64_t columns;
  const float* weight_scale;
  const int32_t* weight_sums;
  const float* bias;  // or null
  TokenQParams input;
  float output_scale;  // zero for float output, which leaves the bias out of the offset
  int32_t* offset;
  float* multiplier;
  float* float_bias;
  ChannelQParams inputs = {};   // in place of `input`
  ChannelQParams outputs = {};  // in place of `output_scale`. They also fill the next two arrays
  float* inverse_scale = nullptr;
  float* zero_point = nullptr;
  bool has_curve = false;  // the multiplier then stops at real values, short of `outputs`
};
inline constexpr float kLargestBias = 0x1p30f;  // as an integer

// Turns a tile of accumulators into output:
//   v = float32(acc + offset) * multiplier [+ float_bias] [+ residual]
// which is rounded onto `target` for bytes, or clamped to [float_min, float_max] for floats.
// Per-token qparams multiply `offset` by the zero point, and `multiplier` by the scale.
// With `zero_point`, bytes are round(f(v)) + zero_point, clamped to `target`, whose own zero point
// is 0. f is curve(v) * inverse_scale, or else a clamp to [float_min, float_max] * inverse_scale.
// `acc` and the per-column arrays must be readable for kPanelColumns past their last column.
struct Epilogue {
  int64_t rows;
  int64_t columns;
  int64_t stride;  // of the residual and the output

  const int32_t* offset;
  const float* multiplier;
  const float* float_bias;            // read for float output only
  const TokenQParams* token_qparams;  // or null; only with float output

  Operand residual;             // `data` is null unless the residual is 8-bit
  const float* float_residual;  // or null; scaled by residual.multiplier

  int32_t* sums;  // takes `acc` as it is. Exactly one of `sums`, `bytes` and `floats` is set
  uint8_t* bytes;
  Target target;
  float* floats;
  float float_min;
  float float_max;
  Curve curve;  // in place of that clamp, with no residual. Floats take kGelu, with `token_qparams`

  const float* inverse_scale;  // for each column, or null; only with bytes and no residual
  const float* zero_point;
};

// The three products below fill one panel: at most Tiling::vectors vectors of output channels. Its
// width is `out.columns` rounded up to whole vectors.

// Memory to fetch into the cache meanwhile.
struct Upcoming {
  const void* data;
  int64_t bytes;
};
inline constexpr int kRowStreams = 3;  // the input, residual and output of the rows that come next

// Each output row is the product of the weights with some equally long segments of bytes.
// Under Tiling::has_pair_limit, every pair of weights 2k, 2k+1 must sum to within 128.
struct Dense {
  const uint8_t* const* rows;
  const int64_t* segments;  // where each starts, from rows[row] + first_input
  int64_t first_input;
  int64_t segment_count;
  int64_t segment_depth;  // a multiple of kDepthStep
  // One int32 for each column, 128 * sum(weights), for instruction sets that can only multiply
  // signed bytes. Then [segment][segment_depth / kDepthStep][width][kDepthStep].
  const int8_t* panel;
  Upcoming upcoming;
  Epilogue out;
  const uint8_t* marks;  // null, or what `mark_loud` made of these very rows
  Upcoming later[kRowStreams] = {};
};

// Puts the taps of a depthwise conv side by side, so that one instruction multiplies them all.
// Word i gets from[0][i], from[1][i], ... as Tiling::bundle bytes or int16, the first lowest.
struct Bundling {
  const uint8_t* from[kDepthStep];
  int64_t n;
  int32_t* words;
};

// Column c of a row adds up words[row * step + taps[t] + c] times weights[t][c], which is a word of
// the same form. It reads whole vectors of words.
struct Depthwise {
  const int32_t* words;
  int64_t step;
  const int64_t* taps;
  int64_t tap_count;
  const int32_t* weights;  // [tap][width]
  Epilogue out;
};

// A line of a depthwise conv with a square kernel of 3, 5 or 7 and a stride of 1 or 2, which writes
// bytes and has no residual. It takes kSlideColumns channels at a time, and the last of those
// blocks ends with the channels. A word of weights is two int16: a tap of two lines, or on the last
// line two neighbouring taps.
inline constexpr int kSlideColumns = 16;
inline constexpr int kSlideOrder[kSlideColumns] = {0, 1, 2, 3, 8,  9,  10, 11,
                                                   4, 5, 6, 7, 12, 13, 14, 15};

struct Slide {
  const uint8_t* image;  // the first window
  int64_t down;          // from tap to tap
  int64_t across;
  int side;
  int stride;              // in taps
  const int32_t* weights;  // [block][word][kSlideOrder]
  Epilogue out;
};

// Winograd's F(4x4, 3x3) makes each tile of outputs from 36 products for each channel, not 144.
inline constexpr int kTileSide = 4;
inline constexpr int kPatchSide = 6;
inline constexpr int kPatchPoints = kPatchSide * kPatchSide;
// The weights' transform is scaled to whole numbers. loops/winograd.h undoes that, exactly for sums
// below kWinogradLimit in magnitude.
inline constexpr int kWeightTransform[kPatchSide][3] = {{6, 0, 0}, {-4, -4, -4}, {-4, 4, -4},
                                                        {1, 2, 4}, {1, -2, 4},   {0, 0, 6}};
inline constexpr int32_t kWinogradLimit = 1 << 25;

struct WinogradInput {
  const uint8_t* const* patches;  // the first pixel of each
  int64_t count;
  int64_t line_stride;
  int64_t channels;  // whole vectors of int16 are read and written
  int16_t* points;   // [point][patch][depth], with the next two strides
  int64_t point_stride;
  int64_t depth;
};

// The part of a tile that lies inside the output.
struct TilePlace {
  int64_t first_row;
  int32_t height;
  int32_t width;
};

struct Winograd {
  const int16_t* points;
  int64_t point_stride;
  int64_t depth;
  int64_t count;
  // [depth / 2][tap][width][2]. They are transformed a line of points at a time, unless this is
  // null.
  const int8_t* taps;
  const int8_t* next_taps;  // which are fetched meanwhile
  int16_t* panel;           // [point][depth / 2][width][2]
  bool keeps_panel;         // or else it has room for only one line
  int32_t* scratch;         // for kPatchPoints * (count + 1) * width
  const TilePlace* places;
  int64_t line_rows;  // output rows from one line of a tile to the next
  Epilogue out;
};

// The pixels under one pooling window.
struct Taps {
  const uint8_t* const* pixels;
  int64_t count;
  int64_t channels;
};

// to[c][r] = from[r][c]
struct Transpose {
  const void* from;
  int64_t from_stride;
  void* to;
  int64_t to_stride;
  int64_t rows;
  int64_t columns;
};

// Quantizes x * gain + shift, with those two given for each column. NaN becomes the zero point.
// `range` is widened by those values and by zero. If some are not finite, its `skipped` rises.
struct Normalizing {
  const void* x;
  int64_t rows;
  int64_t columns;
  const float* gain;
  const float* shift;
  float inverse_scale;
  Target target;
  uint8_t* y;
  int64_t y_stride;
};

// Quantizes each column with its own scale and zero point. That of `target` is 0.
struct QuantizingColumns {
  const void* x;
  int64_t rows;
  int64_t columns;
  const float* inverse_scale;
  const float* zero_point;
  Target target;
  uint8_t* y;
};

enum class GateFunction { kNone, kSigmoid, kHardsigmoid };

// Rounds float32(x - zero_point) * (function(gate) * ratio), with those three for each column.
struct Gating {
  const uint8_t* x;
  int64_t rows;
  int64_t columns;
  const float* zero_point;
  const float* gate;
  const float* ratio;
  GateFunction function;
  float* scratch;  // one for each column
  Target target;
  uint8_t* y;
};

// Rounds float32(sum(x - zero_point)) * (ratio / divisor).
struct Averaging {
  int32_t zero_point;
  float ratio;
  ChannelQParams channels;  // if it has any, its scales are the ratios
  float divisor;
  Target target;
};

inline constexpr int64_t kGptqTile = 128;  // the most inputs in a tile

// Each array is [inputs][stride], of which `outputs` are used, except `feedback`.
struct GptqTile {
  int64_t inputs, outputs, stride;
  const float* targets;  // the weights, corrected for the errors of earlier tiles
  const float *weight, *step, *low, *high;
  const float* feedback;  // [inputs][inputs]: what row i takes of the error of each earlier row
  float *steps, *errors;
};

struct FloatKernels {
  void (*min_max)(const void* x, int64_t n, Range& range);
  // Widens mins[c] and maxs[c] by column c, and returns how many values it skipped.
  int64_t (*min_max_columns)(const void* x, int64_t rows, int64_t columns, int64_t stride,
                             float* mins, float* maxs);
  // `counters` is [bins.count + 1][kCountersPerBin]. `range` is widened on the way, but is right
  // only if no value fell outside the bins.
  void (*histogram)(const void* x, int64_t n, Bins bins, uint32_t* counters, Range& range);
  void (*scale)(const void* x, int64_t n, const float* factors, float* y);
  // NaN becomes the zero point.
  void (*quantize)(const void* x, int64_t n, float inverse_scale, Target target, uint8_t* y);
  void (*quantize_normalized)(const Normalizing& normalizing, Range& range);
  void (*quantize_columns)(const QuantizingColumns& quantizing);
  void (*quantize_wide)(const void* x, int64_t n, float inverse_scale, int16_t* y);
  // `mask`, unless it is null, gets a one for each gradient that passes.
  void (*fake_quantize)(const Rounding& rounding, Output y, uint8_t* mask);
  void (*masked_gradient)(const void* dy, const uint8_t* mask, int64_t n, Output dx);
  // Returns the sum of dy * dy/dlog(scale). If the steps vary, its terms also go to `terms`.
  float (*learned_gradient)(const Rounding& rounding, const void* dy, Output dx, float* terms);
  // The largest finite |a[i] / 2 + b[i] / 2| where paired[i] is -1 and not 0.
  float (*largest_pair_mean)(const void* a, const void* b, const int32_t* paired, int64_t n);
  void (*round_groups)(const GroupRounding& rounding);
  void (*widen)(const void* x, int64_t n, float* y);
  void (*narrow)(const float* x, int64_t n, void* y);
};

// What weights must be packed for.
struct Tiling {
  int lanes;
  int vectors;  // in a whole panel
  int bundle;   // taps in a depthwise word: four bytes or two int16
  bool has_pair_limit;
  float wide_cost;  // the time to multiply a vector of int16, against one of bytes
};

struct Kernels {
  const char* name;
  Tiling tiling;
  FloatKernels of[kFloatTypes];
  void (*dequantize)(Operand x, int64_t n, float* y);
  void (*add)(Operand a, Operand b, int64_t n, Target target, uint8_t* y);
  // Rounds float32((a - a.zero_point) * (b - b.zero_point)) * a.multiplier.
  void (*multiply)(Operand a, Operand b, int64_t n, Target target, uint8_t* y);
  void (*gate)(const Gating& gating);
  void (*lookup)(const uint8_t* x, int64_t n, const uint8_t* table, uint8_t* y);
  // Rounds the sum of pixel * weight, taken in order. The weights are positive, and sum to 1.
  void (*blend)(Taps taps, const float* weights, uint8_t* y);
  void (*max_pool)(Taps taps, uint8_t* y);
  void (*average_pool)(Taps taps, const Averaging& averaging, uint8_t* y);
  void (*gather)(const Windows& windows, const Gather& gather);
  // Looks for large activations, which lets `dense` go faster over the rest. It needs no weights,
  // and a byte of `marks` for each row and step. False if that would gain nothing.
  bool (*mark_loud)(const Dense& product, uint8_t* marks);
  void (*dense)(const Dense& product);
  void (*bundle)(const Bundling& bundling);
  void (*depthwise)(const Depthwise& product);
  void (*slide)(const Slide& line);  // null where `depthwise` does as well
  void (*winograd_input)(const WinogradInput& input);
  void (*winograd)(const Winograd& product);
  void (*stored_gemm)(const StoredGemm& gemm);
  // `weights` is [column][depth]. Each exact sum is rounded to float32, and then scaled.
  void (*weight_only_8)(const WideProduct& product, const int8_t* weights, const float* scales);
  // The same for each group, whose results are added in order.
  void (*weight_only_4)(const WideProduct& product, const Int4Weights& weights);
  // Returns how many columns are sound before the first that is not: one whose weight scale is not
  // positive, whose multiplier is not finite, or whose bias is too large.
  int64_t (*terms)(const Terms& terms);
  void (*epilogue)(const Epilogue& epilogue, const int32_t* acc, int64_t acc_stride);
  // `driven` and `own` are the input's and the state's share of each gate in turn, n values each.
  void (*lstm_gates)(const float* driven, const float* own, int64_t n, float* cell, float* y);
  void (*gru_gates)(const float* driven, const float* own, int64_t n, float* state);
  void (*normalize)(const Normalization& row);
  void (*activate)(const Activating& values);
  void (*rotate)(const Rotation& row);
  void (*attend)(const Attention& head);
  void (*round_in_turn)(const GptqTile& tile);
  void (*transpose_bytes)(const Transpose& transpose);
  void (*transpose_floats)(const Transpose& transpose);
};

}  // namespace fxq::kernels
