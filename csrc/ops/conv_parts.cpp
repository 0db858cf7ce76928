#include "ops/conv_parts.h"

#include <algorithm>
#include <numeric>

#include "engines/support.h"

namespace fxq::ops {
namespace {

using kernels::Axis;

// Each part has its own copy of its weights, and reads it all.
constexpr int64_t kMostTaps = 7, kMostParts = 27, kFewestPixels = 32;

// Input i and tap t of a transposed conv add to output i * stride - pad + t * dilation. The outputs
// `phase`, `phase + stride`, ... all use the same few taps, and in reverse those are a plain conv.
Part phase_of(const Axis& whole, int64_t phase) {
  const int64_t common = std::gcd(whole.stride, whole.dilation), step = whole.stride / common;
  const auto reach = [&](int64_t tap) { return phase + whole.pad - tap * whole.dilation; };
  int64_t last = whole.kernel - 1;
  while (last >= 0 && reach(last) % whole.stride != 0) --last;
  const int64_t count = last < 0 ? 0 : last / step + 1;
  const Axis axis{.input = whole.input,
                  .output = divide_up(whole.output - phase, whole.stride),
                  .kernel = std::max<int64_t>(count, 1),
                  .dilation = whole.dilation / common,
                  .pad = -reach(last) / whole.stride};
  return {axis, phase, whole.stride, {last, -step, count}};
}

// The first output for which this tap reads `position` of the image, or past it.
int64_t first_reaching(const Axis& a, int64_t tap, int64_t position) {
  const int64_t distance = std::max<int64_t>(0, position + a.pad - tap * a.dilation);
  return std::min(a.output, divide_up(distance, a.stride));
}

double share_on_image(const Axis& a) {
  if (a.pad == 0 || a.kernel > kMostTaps) return 1;
  int64_t reads = 0;
  for (int64_t t = 0; t < a.kernel; ++t)
    reads += first_reaching(a, t, a.input) - first_reaching(a, t, 0);
  return double(reads) / double(a.kernel * a.output);
}

// Runs of outputs that have the same taps on the image.
std::vector<Part> runs_of(const Axis& a) {
  if (share_on_image(a) == 1) return {{a, 0, 1, {0, 1, a.kernel}}};
  std::vector<Part> runs;
  for (int64_t begin = 0, end; begin < a.output; begin = end) {
    int64_t first = 0, count = 0;
    end = a.output;
    for (int64_t t = a.kernel - 1; t >= 0; --t) {
      const int64_t from = first_reaching(a, t, 0), to = first_reaching(a, t, a.input);
      if (from <= begin && begin < to) first = t, ++count;
      if (begin < to) end = std::min(end, begin < from ? from : to);
    }
    const int64_t pad = a.pad - begin * a.stride - first * a.dilation;
    const Axis own{a.input, end - begin, std::max<int64_t>(count, 1), a.stride, a.dilation, pad};
    runs.push_back({own, begin, 1, {first, 1, count}});
  }
  return runs;
}

}  // namespace

Parts phases_of(const kernels::Windows& whole, int64_t rank) {
  Parts parts(rank);
  for (int64_t d = 0; d < rank; ++d) {
    const Axis& axis = whole.axes[3 - rank + d];
    for (int64_t phase = 0; phase < std::min(axis.stride, axis.output); ++phase) {
      parts[d].push_back(phase_of(axis, phase));
    }
  }
  return parts;
}

Parts without_padding(const kernels::Windows& whole, int64_t rank) {
  double share = 1, pixels = double(whole.batch);
  for (const Axis& axis : whole.axes) share *= share_on_image(axis), pixels *= double(axis.output);
  if (share >= 0.4) return {};
  Parts parts;
  int64_t count = 1;
  for (int64_t d = 3 - rank; d < 3; ++d)
    count *= std::ssize(parts.emplace_back(runs_of(whole.axes[d])));
  const bool pays = count == 1 || (count <= kMostParts && pixels >= double(count * kFewestPixels));
  return pays ? parts : Parts{};
}

}  // namespace fxq::ops
