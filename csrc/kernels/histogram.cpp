#include "kernels/histogram.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace fxq::kernels {
namespace {

constexpr int kFinestExponent = -126;  // both the width and its inverse are normal floats

// One side of zero, seen outward, in units of the bin width. Bin k >= 1 covers [k, k + 1).
class Side {
 public:
  Side(const Histogram& histogram, int sign) : sign_(sign) {
    const Bins bins = bins_for(histogram.min, histogram.max, int32_t(histogram.counts.size()));
    width_ = 1.0 / bins.inverse_width;
    zero_ = histogram.counts.data() - bins.first;
    extent_ = std::max(0.0, (sign > 0 ? histogram.max : -histogram.min) / width_);
    last_ = int64_t(extent_);
  }

  int64_t last() const { return last_; }
  double count(int64_t k) const { return k >= 1 && k <= last_ ? double(zero_[sign_ * k]) : 0; }
  // Where the data ends if bin k is the last one kept.
  double edge(int64_t k) const { return std::min(double(k + 1), extent_); }
  double value(int64_t k) const { return sign_ * edge(k) * width_; }

  double count_beyond(int64_t k) const {
    double total = 0;
    for (int64_t i = k + 1; i <= last_; ++i) total += count(i);
    return total;
  }

 private:
  int sign_;
  double width_, extent_;
  const int64_t* zero_;
  int64_t last_;
};

// The squared error of clipping one side after bin `kept`, updated a bin at a time from outside in.
class Tail {
 public:
  explicit Tail(const Side& side) : side_(&side), kept_(side.last()) {}

  int64_t kept() const { return kept_; }
  double edge() const { return side_->edge(kept_); }
  double error() const { return error_; }

  // The same with one more bin clipped. Values are taken to be spread evenly within their bin.
  Tail narrower() const {
    Tail next = *this;
    const double moved = edge() - side_->edge(--next.kept_), added = side_->count(kept_);
    next.error_ += 2 * moved * distance_ + moved * moved * (count_ + added / 3);
    next.distance_ += moved * (count_ + added / 2);
    next.count_ += added;
    return next;
  }

 private:
  const Side* side_;
  int64_t kept_;
  double count_ = 0, distance_ = 0, error_ = 0;  // sums of 1, d and d^2 over the clipped values
};

double span_of(double low_edge, double high_edge, bool symmetric) {
  return symmetric ? 2 * std::max(low_edge, high_edge) : low_edge + high_edge;
}

// The terms of sum(p * log(p / q)) from one side, with p and q left as counts. The reference p puts
// clipped values in the last bin kept. q spreads each level evenly over its occupied bins.
double divergence(const Side& side, int64_t kept, double step) {
  const double clipped = side.count_beyond(kept);
  const auto level = [&](int64_t k) { return std::llround((double(k) + 0.5) / step); };
  const auto reference = [&](int64_t k) { return side.count(k) + (k == kept ? clipped : 0); };
  double sum = 0;
  for (int64_t begin = 1, end = 1; begin <= kept; begin = end) {
    double mass = 0, occupied = 0;
    for (; end <= kept && level(end) == level(begin); ++end) {
      mass += side.count(end);
      occupied += reference(end) > 0;
    }
    for (int64_t k = begin; k < end; ++k) {
      const double p = reference(k);
      if (p > 0) sum += p * std::log(p * occupied / std::max(mass, 1e-4));
    }
  }
  return sum;
}

}  // namespace

Bins bins_for(float min, float max, int32_t count) {
  const double low = std::min(min, 0.0f), high = std::max(max, 0.0f);
  int exponent = kFinestExponent;
  if (high > low) exponent = std::max(exponent, std::ilogb((high - low) / count) - 1);
  const auto bin = [&](double x) { return std::trunc(std::ldexp(x, -exponent)); };
  while (bin(high) - bin(low) >= count) ++exponent;
  return {std::ldexp(1.0f, -exponent), int32_t(bin(low)), count};
}

void add_counts(Bins from, const int64_t* from_counts, Bins to, int64_t* to_counts) {
  const double ratio = double(to.inverse_width) / from.inverse_width;
  for (int32_t i = 0; i < from.count; ++i) {
    if (from_counts[i] == 0) continue;
    const int64_t bin = int64_t((i + from.first) * ratio) - to.first;
    to_counts[std::clamp<int64_t>(bin, 0, to.count - 1)] += from_counts[i];
  }
}

Interval search_mse(const Histogram& histogram, int64_t steps, bool symmetric) {
  const Side below(histogram, -1), above(histogram, 1);
  // Bin 0 is left out: it is mostly exact zeros, which any qparams hold.
  const double noise = (below.count_beyond(0) + above.count_beyond(0)) / (12.0 * steps * steps);
  const auto error = [&](const Tail& low, const Tail& high) {
    const double span = span_of(low.edge(), high.edge(), symmetric);
    return low.error() + high.error() + noise * span * span;
  };
  // Each term is convex, so the least error lies on the path that always gives up the cheaper bin.
  Tail low(below), high(above), best_low = low, best_high = high;
  while (low.kept() > 0 || high.kept() > 0) {
    const bool from_low =
        high.kept() == 0 ||
        (low.kept() > 0 && (symmetric ? low.edge() > high.edge()
                                      : error(low.narrower(), high) < error(low, high.narrower())));
    Tail& tail = from_low ? low : high;
    tail = tail.narrower();
    if (error(low, high) < error(best_low, best_high)) best_low = low, best_high = high;
  }
  return {below.value(best_low.kept()), above.value(best_high.kept())};
}

Interval search_percentile(const Histogram& histogram, double fraction) {
  const double total = std::accumulate(histogram.counts.begin(), histogram.counts.end(), 0.0);
  const auto end_of = [&](const Side& side) {
    int64_t kept = side.last();
    for (double spare = (1 - fraction) * total; kept > 0 && side.count(kept) <= spare; --kept) {
      spare -= side.count(kept);
    }
    return side.value(kept);
  };
  return {end_of(Side(histogram, -1)), end_of(Side(histogram, 1))};
}

Interval search_entropy(const Histogram& histogram, int64_t steps, bool symmetric) {
  const Side below(histogram, -1), above(histogram, 1);
  const double total = below.count_beyond(0) + above.count_beyond(0);
  const int64_t widest = std::max(below.last(), above.last());
  Interval best{below.value(below.last()), above.value(above.last())};
  double least = std::numeric_limits<double>::infinity();
  for (int64_t limit = widest; limit > 0; limit -= 1 + widest / 256) {
    const int64_t low = std::min(limit, below.last()), high = std::min(limit, above.last());
    const double step = span_of(below.edge(low), above.edge(high), symmetric) / double(steps);
    const double inside = total - below.count_beyond(low) - above.count_beyond(high);
    // Levels finer than the bins look lossless, and so does any range that holds a single spike.
    if (step < 1 || 2 * inside <= total) break;
    const double found = (divergence(below, low, step) + divergence(above, high, step)) / total +
                         std::log(inside / total);
    if (found < least) least = found, best = {below.value(low), above.value(high)};
  }
  return best;
}

}  // namespace fxq::kernels
