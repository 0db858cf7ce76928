// The input, residual and output of a conv, as memory that its pixels pass through in order.
//
// A panel takes a few bytes from each of many rows, which the CPU's own prefetching follows badly.
#pragma once

#include <algorithm>

#include "engines/engine.h"

namespace fxq::engines {

class Streams {
 public:
  explicit Streams(const Call& call) : pixels_(call.pixels()) {
    const kernels::Epilogue& e = call.output;
    int64_t image = call.windows.batch * call.windows.channels;
    for (const kernels::Axis& axis : call.windows.axes) {
      image *= axis.kernel < axis.stride ? 0 : axis.input;  // such a conv skips most of it
    }
    all_[0] = stream(call.image, image / pixels_);
    all_[1] =
        e.float_residual ? stream(e.float_residual, e.stride) : stream(e.residual.data, e.stride);
    all_[2] = e.floats ? stream(e.floats, e.stride) : stream(e.bytes, e.stride);
  }

  // One of `parts` shares of what up to `count` pixels from `first` will need.
  void part(int64_t first, int64_t count, int64_t part, int64_t parts,
            kernels::Upcoming (&to)[kernels::kRowStreams]) const {
    for (int i = 0; i < kernels::kRowStreams; ++i) {
      const auto [data, per_pixel] = all_[i];
      if (per_pixel == 0) continue;
      const int64_t bytes = std::min(count, pixels_ - first) * per_pixel / parts;
      to[i] = {data + first * per_pixel + part * bytes, bytes};
    }
  }

 private:
  static constexpr int64_t kLikelyCached = 512 << 10;

  struct Stream {
    const char* data;
    int64_t bytes_per_pixel;
  };

  template <typename T>
  Stream stream(const T* data, int64_t per_pixel) const {
    const int64_t bytes = per_pixel * int64_t(sizeof(T));
    const bool is_wanted = data && bytes * pixels_ > kLikelyCached;
    return {reinterpret_cast<const char*>(data), is_wanted ? bytes : 0};
  }

  int64_t pixels_;
  Stream all_[kernels::kRowStreams];
};

}  // namespace fxq::engines
