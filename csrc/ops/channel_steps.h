// Tells the fake-quantize kernels which qparams each element of a dense tensor has.
#pragma once

#include <algorithm>
#include <vector>

#include "ops/checks.h"

namespace fxq::ops {

class ChannelSteps {
 public:
  static constexpr int64_t kLongestVarying = 1024;

  // `all_qparams` is [channels][4]. In memory, the channel changes every `run` elements.
  ChannelSteps(const float* all_qparams, int64_t channels, int64_t run);

  int64_t channel_of(int64_t element) const { return element / run_ % channels_; }

  // Adds the value of each element from `first` on to its channel's sum.
  void add_by_channel(int64_t first, int64_t count, const float* values, double* sums) const;

  // Calls visit(first, count, steps) on stretches that each start at a byte of the mask, as `begin`
  // must. Long runs get one set, but for the byte in which two of them meet.
  template <typename Visit>
  void over(int64_t begin, int64_t end, Visit visit) const {
    for (int64_t count; begin < end; begin += count) {
      const int64_t left = channels_ == 1 ? end - begin : run_ - begin % run_;
      if (is_tabled()) {
        count = std::min(end - begin, kLongestVarying);
        visit(begin, count, steps_at(begin % (channels_ * run_), true));
      } else if (left >= std::min<int64_t>(end - begin, kernels::kMaskBits)) {
        count = left >= end - begin ? end - begin : left - left % kernels::kMaskBits;
        visit(begin, count, steps_at(channel_of(begin), false));
      } else {
        count = std::min<int64_t>(end - begin, kernels::kMaskBits);
        const Seam seam = seam_at(begin);
        const auto& v = seam.values;
        visit(begin, count, kernels::Steps{v[0], v[1], v[2], v[3], true});
      }
    }
  }

 private:
  static constexpr int64_t kShortestRun = 32;
  struct Seam {
    float values[4][kernels::kMaskBits];
  };

  // Short runs, as with channels last, are spelled out for one whole cycle and a stretch more.
  bool is_tabled() const { return channels_ > 1 && run_ < kShortestRun; }
  kernels::Steps steps_at(int64_t entry, bool vary) const;
  Seam seam_at(int64_t element) const;

  int64_t channels_, run_, entries_;
  std::vector<float> table_;  // [scale, inverse, low, high][entries_]
};

}  // namespace fxq::ops
