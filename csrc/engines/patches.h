// Lays out the windows of a conv so that every tap is at a fixed distance from its window's start.
#pragma once

#include "engines/engine.h"

namespace fxq::engines {

class Patches {
 public:
  // Copies are followed by this many readable bytes.
  static constexpr int64_t kSlack = 64;

  enum class Need { kNothing, kSlack, kAdjacentTaps };

  // It takes the cheapest way for pieces of about `piece` pixels.
  Patches(const Call& call, int64_t piece, Need need);

  // The distance between neighbouring taps along an axis, and between windows along the last.
  int64_t tap_stride(int axis) const { return tap_strides_[axis]; }
  int64_t step() const { return step_; }
  // Of a tap counted through all three axes.
  int64_t offset(int64_t tap) const;
  // How much the memory that is read grows with each pixel.
  int64_t bytes_per_pixel() const { return bytes_per_pixel_; }

  // The starts of these output pixels' windows. They last until this thread's next call.
  const uint8_t* const* locate(int64_t first, int64_t count) const;

 private:
  enum class Way {
    kInPlace,
    kPadded,    // a copy of the image's lines, with their padding
    kGathered,  // a copy of each window, for those that have little in common
  };

  void copy_padded(int64_t begin, int64_t end, uint8_t* to) const;

  const Call& call_;
  Way way_;
  int64_t extents_[3], tap_strides_[3], step_, bytes_per_pixel_;
};

}  // namespace fxq::engines
