// Shares the lines of a depthwise conv's output among threads.
#pragma once

#include "engines/patches.h"
#include "engines/sharing.h"

namespace fxq::engines {

// Calls visit(patches, first window, first pixel, pixels) for runs of pixels within one line.
template <typename Visit>
void for_each_line(const Call& call, int64_t taps, const Visit& visit) {
  constexpr double kMacsPerThread = 1 << 16;
  constexpr int64_t kPieceBytes = 128 << 10;  // of input, for the second-level cache
  const int64_t pixels = call.pixels(), channels = call.windows.channels;
  const int64_t threads = threads_for(double(pixels * channels) * double(taps), kMacsPerThread);
  const int64_t line = call.windows.axes[2].output;
  const int64_t most = std::max(kPieceBytes / channels, std::min<int64_t>(4 * line, 512));
  const Patches patches(call, std::min(pixels, most), Patches::Need::kNothing);
  const int64_t fitting = std::max<int64_t>(1, most * channels / patches.bytes_per_pixel());
  const int64_t unit = line <= fitting && pixels >= threads * line ? line : 1;
  const Pieces pieces = pieces_of(pixels / unit, fitting / unit, threads);
  share(pieces.count, threads, [&](int64_t piece) {
    const int64_t first = pieces.first(piece) * unit, count = pieces.size(piece) * unit;
    const uint8_t* const* starts = patches.locate(first, count);
    for (int64_t done = 0, run; done < count; done += run) {
      run = std::min(count - done, line - (first + done) % line);
      visit(patches, starts[done], first + done, run);
    }
  });
}

}  // namespace fxq::engines
