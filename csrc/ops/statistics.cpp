#include "ops/statistics.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>

#include <cstring>
#include <mutex>
#include <numeric>

#include "engines/support.h"
#include "kernels/dispatch.h"

namespace fxq::ops {
namespace {

constexpr int64_t kGrain = 1 << 15;

// Elements at a fixed distance in bytes.
struct Run {
  const char* data;
  int64_t size;
  int64_t stride;
  int64_t element_size;
};

template <typename Element>
void pick(const Run& run, int64_t first, int64_t count, char* to) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * sizeof(Element), run.data + (first + i) * run.stride, sizeof(Element));
  }
}

// Calls visit(data, first, count) on adjacent elements: the run itself, or pieces copied from it.
template <typename Visit>
void in_pieces(const Run& run, Visit visit) {
  if (run.stride == run.element_size) return visit(run.data, 0, run.size);
  constexpr int64_t kPiece = 1024;
  alignas(64) char piece[kPiece * sizeof(double)];
  const auto copy = run.element_size == 2   ? pick<uint16_t>
                    : run.element_size == 4 ? pick<uint32_t>
                                            : pick<uint64_t>;
  for (int64_t first = 0; first < run.size; first += kPiece) {
    const int64_t count = std::min(kPiece, run.size - first);
    copy(run, first, count, piece);
    visit(piece, first, count);
  }
}

// Walks a tensor in memory order, with as few and as long runs as its strides allow.
class Walk {
 public:
  explicit Walk(const Tensor& x)
      : iterator_(at::TensorIteratorConfig().add_const_input(x).build()) {}

  // Calls visit(data, count) on the elements from `begin` to `end`.
  template <typename Visit>
  void over(int64_t begin, int64_t end, Visit visit) const {
    const auto loop = [&](char** data, const int64_t* strides, int64_t size, int64_t runs) {
      for (int64_t i = 0; i < runs; ++i) {
        in_pieces({data[0] + i * strides[1], size, strides[0], iterator_.element_size(0)},
                  [&](const char* piece, int64_t, int64_t count) { visit(piece, count); });
      }
    };
    iterator_.serial_for_each(loop, {begin, end});
  }

 private:
  at::TensorIterator iterator_;
};

// `runs` runs of one tensor, and how the channel number moves along a run and between two.
struct Sheet {
  Run first;
  int64_t runs, run_stride;
  int64_t channel, channel_along, channel_between;
};

void widen(const kernels::FloatKernels& kernel, const Sheet& sheet, ChannelRanges& ranges) {
  float *mins = ranges.mins.data() + sheet.channel, *maxs = ranges.maxs.data() + sheet.channel;
  Run run = sheet.first;
  if (sheet.channel_along == 1 && sheet.channel_between == 0 && run.stride == run.element_size) {
    ranges.skipped += kernel.min_max_columns(run.data, sheet.runs, run.size,
                                             sheet.run_stride / run.element_size, mins, maxs);
    return;
  }
  for (int64_t i = 0; i < sheet.runs; ++i, run.data += sheet.run_stride) {
    const int64_t c = i * sheet.channel_between;
    in_pieces(run, [&](const char* piece, int64_t first, int64_t count) {
      if (sheet.channel_along == 1) {
        ranges.skipped +=
            kernel.min_max_columns(piece, 1, count, 0, mins + c + first, maxs + c + first);
        return;
      }
      kernels::Range range{mins[c], maxs[c], ranges.skipped};
      kernel.min_max(piece, count, range);
      mins[c] = range.min, maxs[c] = range.max, ranges.skipped = range.skipped;
    });
  }
}

}  // namespace

kernels::Range joined(kernels::Range a, kernels::Range b) {
  return {std::min(a.min, b.min), std::max(a.max, b.max), a.skipped + b.skipped};
}

ChannelRanges::ChannelRanges(int64_t channels)
    : mins(channels, kernels::Range{}.min), maxs(channels, kernels::Range{}.max) {}

kernels::Range range_of(const Tensor& x, kernels::FloatType type) {
  const auto kernel = kernels::active().of[type].min_max;
  if (x.numel() <= kGrain && x.is_non_overlapping_and_dense()) {  // sooner than a walk is set up
    kernels::Range range;
    kernel(x.const_data_ptr(), x.numel(), range);
    return range;
  }
  const Walk walk(x);
  const auto part = [&](int64_t begin, int64_t end, kernels::Range range) {
    walk.over(begin, end, [&](const char* data, int64_t count) { kernel(data, count, range); });
    return range;
  };
  return at::parallel_reduce(0, x.numel(), kGrain, kernels::Range{}, part, joined);
}

ChannelRanges channel_ranges_of(const Tensor& x, kernels::FloatType type, int64_t axis) {
  const kernels::FloatKernels& kernel = kernels::active().of[type];
  // Walked beside x and never read: the offset of its current byte is the current channel.
  at::DimVector shape(x.dim(), 1);
  shape[axis] = x.size(axis);
  const Tensor channels = at::empty(shape, at::TensorOptions(at::kByte));
  const auto* channel_zero = static_cast<const char*>(channels.const_data_ptr());
  const auto iterator = at::TensorIteratorConfig()
                            .check_all_same_dtype(false)
                            .add_const_input(x)
                            .add_const_input(channels)
                            .build();
  ChannelRanges total(x.size(axis));
  std::mutex mutex;
  at::parallel_for(0, x.numel(), kGrain, [&](int64_t begin, int64_t end) {
    ChannelRanges part(x.size(axis));
    const auto loop = [&](char** data, const int64_t* strides, int64_t size, int64_t runs) {
      const Run run{data[0], size, strides[0], int64_t(x.element_size())};
      widen(kernel, {run, runs, strides[2], data[1] - channel_zero, strides[1], strides[3]}, part);
    };
    iterator.serial_for_each(loop, {begin, end});
    const std::lock_guard lock(mutex);
    for (size_t c = 0; c < total.mins.size(); ++c) {
      total.mins[c] = std::min(total.mins[c], part.mins[c]);
      total.maxs[c] = std::max(total.maxs[c], part.maxs[c]);
    }
    total.skipped += part.skipped;
  });
  return total;
}

Counts counts_of(const Tensor& x, kernels::FloatType type, kernels::Bins bins) {
  constexpr int64_t kBeforeOverflow = int64_t{1} << 31, kCopies = kernels::kCountersPerBin;
  const auto kernel = kernels::active().of[type].histogram;
  const Walk walk(x);
  Counts total{std::vector<int64_t>(bins.count), 0, {}};
  std::mutex mutex;
  at::parallel_for(0, x.numel(), kGrain, [&](int64_t begin, int64_t end) {
    thread_local Buffer<uint32_t> scratch;
    uint32_t* counters = scratch.reserve((bins.count + 1) * kCopies);
    for (int64_t first = begin; first < end; first += kBeforeOverflow) {
      std::fill_n(counters, (bins.count + 1) * kCopies, 0);
      kernels::Range range;
      walk.over(first, std::min(end, first + kBeforeOverflow),
                [&](const char* data, int64_t n) { kernel(data, n, bins, counters, range); });
      const auto count = [&](int64_t bin) {
        return std::accumulate(counters + bin * kCopies, counters + (bin + 1) * kCopies, 0u);
      };
      const std::lock_guard lock(mutex);
      for (int64_t bin = 0; bin < bins.count; ++bin) total.in_bin[bin] += count(bin);
      total.outside += count(bins.count);
      total.range = joined(total.range, range);
    }
  });
  return total;
}

}  // namespace fxq::ops
