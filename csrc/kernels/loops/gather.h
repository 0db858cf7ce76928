// im2col for one tile, which makes a conv of any rank, stride, dilation and padding a GEMM.
#pragma once

#include "kernels/simd/simd.h"

namespace fxq::kernels::FXQ_ISA {

FXQ_INLINE inline void copy_run(uint8_t* to, const uint8_t* from, int64_t n) {
  if (n < kVectorBytes) return copy_short<kVectorBytes / 2>(to, from, n);
  for (int64_t i = 0; i + kVectorBytes < n; i += kVectorBytes) {
    U8 chunk = load<U8>(from + i);
    asm("" : "+r"(i));  // or the compiler turns the loop back into a memcpy call
    store(to + i, chunk);
  }
  store(to + n - kVectorBytes, load<U8>(from + n - kVectorBytes));
}

inline bool is_inside(int64_t position, const Axis& axis) {
  return std::uint64_t(position) < std::uint64_t(axis.input);
}

FXQ_INLINE inline void pad_pixels(uint8_t* to, const Gather& g, int64_t pixels) {
  if (!g.channel_padding) return void(__builtin_memset(to, g.padding, pixels * g.channels));
  for (int64_t i = 0; i < pixels; ++i) copy_run(to + i * g.channels, g.channel_padding, g.channels);
}

// Fills one kernel row for `count` neighbouring outputs, from one line of the image.
inline void gather_line(const Axis x, int64_t pixel_stride, const Gather g, const uint8_t* line,
                        int64_t first, int64_t count, uint8_t* to) {
  const bool adjacent = x.dilation == 1 && g.channels == pixel_stride;
  const int64_t run = x.kernel * g.channels;
  for (int64_t o = first; o < first + count; ++o, to += g.row_stride) {
    const int64_t start = o * x.stride - x.pad;
    if (!line) {
      pad_pixels(to, g, x.kernel);
    } else if (adjacent && start >= 0 && start + x.kernel <= x.input) {
      copy_run(to, line + start * pixel_stride, run);
    } else {
      for (int64_t t = 0; t < x.kernel; ++t) {
        const int64_t at = start + t * x.dilation;
        if (is_inside(at, x)) {
          copy_run(to + t * g.channels, line + at * pixel_stride, g.channels);
        } else {
          pad_pixels(to + t * g.channels, g, 1);
        }
      }
    }
  }
}

inline void gather(const Windows& windows, const Gather& g) {
  const auto& [z, y, x] = windows.axes;
  for (int64_t done = 0; done < g.pixels;) {
    const int64_t pixel = g.first_pixel + done;
    const int64_t ox = pixel % x.output, oy = pixel / x.output % y.output;
    const int64_t plane = pixel / x.output / y.output, oz = plane % z.output, n = plane / z.output;
    const int64_t count = lesser(g.pixels - done, x.output - ox);
    uint8_t* to = g.rows + done * g.row_stride;
    for (int64_t tz = 0; tz < z.kernel; ++tz) {
      const int64_t iz = oz * z.stride - z.pad + tz * z.dilation;
      for (int64_t ty = 0; ty < y.kernel; ++ty, to += x.kernel * g.channels) {
        const int64_t iy = oy * y.stride - y.pad + ty * y.dilation;
        const uint8_t* line =
            is_inside(iz, z) && is_inside(iy, y)
                ? g.image + ((n * z.input + iz) * y.input + iy) * x.input * windows.channels
                : nullptr;
        gather_line(x, windows.channels, g, line, ox, count, to);
      }
    }
    done += count;
  }
}

}  // namespace fxq::kernels::FXQ_ISA
