#include "engines/patches.h"

#include <algorithm>

#include "engines/support.h"
#include "kernels/dispatch.h"

namespace fxq::engines {
namespace {

constexpr double kCostOfARun = 32;  // to begin a copy, in bytes copied

int64_t reach(const kernels::Axis& axis) { return (axis.kernel - 1) * axis.dilation; }
int64_t extent(const kernels::Axis& axis) {
  return (axis.output - 1) * axis.stride + reach(axis) + 1;
}

// An output pixel's place in its batch.
struct Place {
  Place(const kernels::Windows& windows, int64_t pixel) {
    for (int axis = 2; axis >= 0; --axis) {
      at[axis] = pixel % windows.axes[axis].output;
      pixel /= windows.axes[axis].output;
    }
    image = pixel;
  }

  void to_next_line(const kernels::Windows& windows) {
    at[2] = 0;
    if (++at[1] < windows.axes[1].output) return;
    at[1] = 0;
    if (++at[0] < windows.axes[0].output) return;
    at[0] = 0, ++image;
  }

  int64_t window_start(const kernels::Windows& windows, const int64_t* extents) const {
    int64_t start = image;
    for (int axis = 0; axis < 3; ++axis) {
      start = start * extents[axis] + at[axis] * windows.axes[axis].stride;
    }
    return start;
  }

  int64_t image, at[3];
};

}  // namespace

Patches::Patches(const Call& call, int64_t piece, Need need) : call_(call) {
  const auto& axes = call.windows.axes;
  const int64_t channels = call.windows.channels;
  double spread = 1, halo = 0, taps = 1;
  bool is_inside = true;
  for (const kernels::Axis& axis : axes) {
    is_inside &= axis.pad == 0 && extent(axis) <= axis.input;
    spread *= double(extent(axis)) / double(axis.output);
    halo = halo * double(extent(axis)) + double(reach(axis));
    taps *= double(axis.kernel);
  }
  const double padded = (spread + halo / double(piece)) * double(channels);
  const double gathered = taps * (double(channels) + kCostOfARun / double(axes[2].kernel));
  const bool must_gather = need == Need::kAdjacentTaps && axes[2].dilation > 1;
  way_ = is_inside && need == Need::kNothing  ? Way::kInPlace
         : padded <= gathered && !must_gather ? Way::kPadded
                                              : Way::kGathered;

  int64_t stride = channels;
  for (int axis = 2; axis >= 0; --axis) {
    const kernels::Axis& a = axes[axis];
    extents_[axis] = way_ == Way::kInPlace ? a.input : way_ == Way::kPadded ? extent(a) : a.kernel;
    tap_strides_[axis] = way_ == Way::kGathered || a.kernel == 1 ? stride : stride * a.dilation;
    stride *= extents_[axis];
  }
  step_ = way_ == Way::kGathered ? stride : channels * axes[2].stride;
  const double shared = way_ == Way::kInPlace ? std::min(spread, taps) : spread;
  bytes_per_pixel_ = way_ == Way::kGathered ? stride : int64_t(shared * double(channels));
}

int64_t Patches::offset(int64_t tap) const {
  const auto& [z, y, x] = call_.windows.axes;
  return tap / x.kernel / y.kernel * tap_strides_[0] + tap / x.kernel % y.kernel * tap_strides_[1] +
         tap % x.kernel * tap_strides_[2];
}

// From pixel `begin` to `end` of the padded image.
void Patches::copy_padded(int64_t begin, int64_t end, uint8_t* to) const {
  const auto [z, y, x] = call_.windows.axes;
  const int64_t channels = call_.windows.channels, width = extents_[2];
  const int64_t line = begin / width, plane = line / extents_[1];
  int64_t row = line % extents_[1], layer = plane % extents_[0], image = plane / extents_[0];
  const uint8_t* const start = to;
  const auto pad_to = [&](int64_t pixel) {
    const int64_t bytes = start + (pixel - begin) * channels - to;
    if (!call_.zero_points) return void(to = std::fill_n(to, bytes, call_.zero_point));
    for (const uint8_t* last = to + bytes; to < last;)
      to = std::copy_n(call_.zero_points, channels, to);
  };
  for (int64_t left = line * width; left < end; left += width) {
    const int64_t iz = layer - z.pad, iy = row - y.pad;
    const int64_t from = std::max(begin, left + std::max<int64_t>(0, x.pad));
    const int64_t until = std::min(end, left + std::min(width, x.pad + x.input));
    if (0 <= iz && iz < z.input && 0 <= iy && iy < y.input && from < until) {
      const int64_t pixel = ((image * z.input + iz) * y.input + iy) * x.input + from - left - x.pad;
      pad_to(from);
      to = std::copy_n(call_.image + pixel * channels, (until - from) * channels, to);
    }
    if (++row < extents_[1]) continue;
    row = 0;
    if (++layer == extents_[0]) layer = 0, ++image;
  }
  pad_to(end);
}

const uint8_t* const* Patches::locate(int64_t first, int64_t count) const {
  thread_local Buffer<uint8_t> copies;
  thread_local Buffer<const uint8_t*> pointers;
  const kernels::Windows& windows = call_.windows;
  const int64_t channels = windows.channels, step = step_;
  const uint8_t** starts = pointers.reserve(count);
  if (way_ == Way::kGathered) {
    uint8_t* rows = copies.reserve(count * step + kSlack);
    kernels::active().gather(windows, {call_.image, channels, call_.zero_point, first, count, rows,
                                       step, call_.zero_points});
    for (int64_t i = 0; i < count; ++i) starts[i] = rows + i * step;
    return starts;
  }
  Place place(windows, first);
  const uint8_t* image = call_.image;
  int64_t begin = 0;
  if (way_ == Way::kPadded) {
    const auto& [z, y, x] = windows.axes;
    begin = place.window_start(windows, extents_);
    const int64_t end = Place(windows, first + count - 1).window_start(windows, extents_) +
                        (reach(z) * extents_[1] + reach(y)) * extents_[2] + reach(x) + 1;
    uint8_t* copy = copies.reserve((end - begin) * channels + kSlack);
    copy_padded(begin, end, copy);
    image = copy;
  }
  for (int64_t done = 0; done < count; place.to_next_line(windows)) {
    const uint8_t* line = image + (place.window_start(windows, extents_) - begin) * channels;
    const int64_t run = std::min(count - done, windows.axes[2].output - place.at[2]);
    for (int64_t i = 0; i < run; ++i) starts[done + i] = line + i * step;
    done += run;
  }
  return starts;
}

}  // namespace fxq::engines
