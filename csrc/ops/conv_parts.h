// Cuts a conv into plain ones, each of which gives some outputs from some of the taps.
#pragma once

#include <array>
#include <vector>

#include "kernels/kernels.h"

namespace fxq::ops {

// Along one axis.
struct Part {
  kernels::Axis axis;
  int64_t first_output;
  int64_t output_step;
  std::array<int64_t, 3> taps;  // in the form that `packed_for` takes
};

// For each axis. Every choice of one part from each is a conv.
using Parts = std::vector<std::vector<Part>>;

// Of a transposed conv, whose last `rank` axes count.
Parts phases_of(const kernels::Windows& whole, int64_t rank);

// Parts that leave out the taps which fall on padding. None, unless that saves most of the work.
Parts without_padding(const kernels::Windows& whole, int64_t rank);

}  // namespace fxq::ops
