#include "ops/channel_steps.h"

#include <numeric>

namespace fxq::ops {

ChannelSteps::ChannelSteps(const float* all_qparams, int64_t channels, int64_t run)
    : channels_(channels),
      run_(run),
      entries_(is_tabled() ? channels * run + kLongestVarying : channels),
      table_(4 * entries_) {
  const int64_t repeats = is_tabled() ? run : 1;
  for (int64_t at = 0, c = 0; at < entries_; at += repeats, c = c + 1 < channels ? c + 1 : 0) {
    const float* qparams = all_qparams + 4 * c;
    const float values[] = {qparams[0], qparams[0] == 0 ? 0 : 1 / qparams[0],
                            qparams[2] - qparams[1], qparams[3] - qparams[1]};
    for (int part = 0; part < 4; ++part) {
      std::fill_n(&table_[part * entries_ + at], std::min(repeats, entries_ - at), values[part]);
    }
  }
}

void ChannelSteps::add_by_channel(int64_t first, int64_t count, const float* values,
                                  double* sums) const {
  for (int64_t done = 0, size; done < count; done += size) {
    const int64_t c = channel_of(first + done);
    size = std::min(count - done, run_ == 1 ? channels_ - c : run_ - (first + done) % run_);
    if (run_ == 1) {
      for (int64_t i = 0; i < size; ++i) sums[c + i] += values[done + i];
    } else {
      sums[c] = std::accumulate(values + done, values + done + size, sums[c]);
    }
  }
}

kernels::Steps ChannelSteps::steps_at(int64_t entry, bool vary) const {
  const float* at = &table_[entry];
  return {at, at + entries_, at + 2 * entries_, at + 3 * entries_, vary};
}

ChannelSteps::Seam ChannelSteps::seam_at(int64_t element) const {
  const int64_t left = run_ - element % run_;
  const int64_t before = channel_of(element), after = channel_of(element + left);
  Seam seam;
  for (int part = 0; part < 4; ++part) {
    for (int i = 0; i < kernels::kMaskBits; ++i) {
      seam.values[part][i] = table_[part * entries_ + (i < left ? before : after)];
    }
  }
  return seam;
}

}  // namespace fxq::ops
