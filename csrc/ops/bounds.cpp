#include "ops/bounds.h"

#include <torch/library.h>

#include <cmath>
#include <numeric>

#include "engines/sharing.h"
#include "ops/float_rows.h"
#include "ops/recycler.h"
#include "ops/statistics.h"

namespace fxq::ops {
namespace {

constexpr int64_t kGrain = 1 << 12;

struct Bounds {
  Bounds(const Check& check, const Tensor& given) {
    check.array("bounds", given, at::kFloat, 3);
    const float* ends = given.const_data_ptr<float>();
    const auto eighth = [](float end) { return std::isfinite(end) ? std::abs(end) / 8 : 0; };
    low = ends[0], high = ends[1], faintest = ends[2], slack = eighth(low) + eighth(high);
  }

  // Raises if the range of all the values settles it, and tells whether the items need a look.
  bool is_suspect(kernels::Range range) const {
    const float peak = std::max(range.max, -range.min);
    refuse_if(range.skipped > 0 || (0 < peak && peak < faintest));
    return range.min < low - slack || range.max > high + slack;
  }

  bool is_outside(const Stretches& x, int64_t item) const {
    const int64_t pieces = std::ssize(x.ranges) / x.items, first = item * pieces;
    double excess = 0, energy = 0;
    int64_t count = 0;
    bool is_distant = false;
    for (int64_t piece = first; piece < first + pieces; ++piece) {
      if (low <= x.ranges[piece].min && x.ranges[piece].max <= high) continue;
      for (const float value : x.values(piece)) {
        if (low <= value && value <= high) continue;
        const double beyond = value - (value < low ? low : high);
        excess += beyond * beyond, ++count;
        is_distant |= value < 2 * low - slack || value > 2 * high + slack;
      }
    }
    if (!is_distant && count < std::max<int64_t>(8, x.item_size / 50)) return false;
    for (int64_t piece = first; piece < first + pieces && energy < 100 * excess; ++piece) {
      for (const double value : x.values(piece)) energy += value * value;
    }
    return energy < 100 * excess;
  }

  static void refuse_if(bool is_far_out) {
    TORCH_CHECK_INDEX(!is_far_out, "fxq: a value lies far outside calibration");
  }

  float low, high, faintest, slack;
};

// The values of a contiguous tensor as float32, times `factors` along each row if it is not null.
class Smoothed {
 public:
  Smoothed(const Tensor& x, kernels::FloatType type, const float* factors)
      : x_(x),
        type_(type),
        factors_(factors),
        items_(x.dim() > 1 ? x.size(0) : 1),
        width_(factors ? x.size(-1) : 1),
        threads_(engines::threads_for(double(x.numel()), kGrain / 2)),
        rows_(engines::pieces_of(x.numel() / items_ / width_, divide_up(kGrain, width_), threads_)),
        ranges_(items_ * rows_.count) {}

  // Calls visit(the index of the first value, the values) for each piece, and notes their ranges.
  template <typename Visit>
  void read(const Visit& visit) {
    engines::share(std::ssize(ranges_), threads_, [&](int64_t piece) {
      const std::span<const float> all = values(piece);
      kernels::active().of[kernels::kFloat32].min_max(all.data(), std::ssize(all), ranges_[piece]);
      visit(start_of(piece), all);
    });
  }

  void check(const Check& check, const Tensor& bounds) const {
    check_bounds(check, bounds, {items_, x_.numel() / items_, ranges_, [&](int64_t piece) {
                                   return values(piece);
                                 }});
  }

 private:
  int64_t start_of(int64_t piece) const {
    return (piece / rows_.count * rows_.rows + rows_.first(piece % rows_.count)) * width_;
  }

  std::span<const float> values(int64_t piece) const {
    const size_t count = rows_.size(piece % rows_.count) * width_, element = x_.element_size();
    const char* from = static_cast<const char*>(x_.const_data_ptr()) + start_of(piece) * element;
    if (!factors_ && type_ == kernels::kFloat32)
      return {reinterpret_cast<const float*>(from), count};
    const kernels::FloatKernels& kernel = kernels::active().of[type_];
    float* to = spare_floats(count);
    if (!factors_) kernel.widen(from, count, to);
    for (size_t i = 0; factors_ && i < count; i += width_)
      kernel.scale(from + i * element, width_, factors_, to + i);
    return {to, count};
  }

  Tensor x_;
  kernels::FloatType type_;
  const float* factors_;
  int64_t items_, width_, threads_;
  engines::Pieces rows_;  // of an item
  c10::SmallVector<kernels::Range, 8> ranges_;
};

// It returns the qparams, so that whatever rounds `x` depends on the check.
Tensor bounded_qparams(const Tensor& x, const Tensor& qparams, const Tensor& bounds) {
  constexpr Check check("bounded_qparams");
  const kernels::FloatType type = check.floats("x", x);
  if (Bounds(check, bounds).is_suspect(range_of(x, type))) {
    // The order within an item is of no matter.
    const bool are_apart =
        x.dim() > 1 && x.is_non_overlapping_and_dense() && x.stride(0) * x.size(0) == x.numel();
    Smoothed values(are_apart ? x.detach().as_strided({x.size(0), x.stride(0)}, {x.stride(0), 1})
                              : x.contiguous(),
                    type, nullptr);
    values.read([](auto...) {});
    values.check(check, bounds);
  }
  check.tensor("grid", qparams, at::kFloat);
  return qparams.clone();
}

// Smooths the rows of `x`, checks them and rounds them, in one pass.
Tensor smooth_and_quantize(const Tensor& x, const OptionalTensor& smoothing, const Tensor& qparams,
                           const OptionalTensor& bounds) {
  constexpr Check check("smooth_and_quantize");
  const kernels::FloatType type = check.floats("x", x);
  check.that(x.dim() > 0, "x must have an axis");
  const QParams to = check.qparams("grid", qparams);
  const Tensor y = empty_recycled(x.sizes(), at::kByte);
  if (y.numel() == 0) return y;
  uint8_t* qdata = y.mutable_data_ptr<uint8_t>();
  Smoothed values(x.contiguous(), type, check.optional_floats("smoothing", smoothing, x.size(-1)));
  values.read([&](int64_t first, std::span<const float> piece) {
    kernels::active().of[kernels::kFloat32].quantize(piece.data(), std::ssize(piece),
                                                     to.inverse_scale(), to.target, qdata + first);
  });
  if (bounds) values.check(check, *bounds);
  return y;
}

}  // namespace

void check_bounds(const Check& check, const Tensor& given, const Stretches& x) {
  const Bounds bounds(check, given);
  if (!bounds.is_suspect(
          std::accumulate(x.ranges.begin(), x.ranges.end(), kernels::Range{}, joined)))
    return;
  std::atomic<bool> found = false;
  engines::share(x.items, engines::threads_for(double(x.items * x.item_size), kGrain),
                 [&](int64_t item) {
                   if (bounds.is_outside(x, item)) found = true;
                 });
  Bounds::refuse_if(found);
}

TORCH_LIBRARY_FRAGMENT(fxq, library) {
  library.def("bounded_qparams(Tensor x, Tensor grid, Tensor bounds) -> Tensor");
}

TORCH_LIBRARY_FRAGMENT(fxq_private, library) {
  library.def(
      "smooth_and_quantize(Tensor x, Tensor? smoothing, Tensor grid, Tensor? bounds) -> Tensor",
      smooth_and_quantize);
}

TORCH_LIBRARY_IMPL(fxq, CPU, library) { library.impl("bounded_qparams", bounded_qparams); }

// Qparams carry no gradient.
TORCH_LIBRARY_IMPL(fxq, Autograd, library) {
  library.impl("bounded_qparams", torch::CppFunction::makeFallthrough());
}

}  // namespace fxq::ops
