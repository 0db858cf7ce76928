#include "ops/float_rows.h"

#include <ATen/ExpandUtils.h>

#include <numeric>

#include "ops/recycler.h"

namespace fxq::ops {

FloatRows::FloatRows(const Check& check, const char* name, const Tensor& x, at::IntArrayRef sizes)
    : type_(check.floats(name, x)), x_(x) {
  check.that(!sizes.empty() && at::is_expandable_to(x.sizes(), sizes), name, " has shape ",
             x.sizes(), ", which does not fit ", sizes);
  const int64_t length = sizes.back(), element = int64_t(x.element_size());
  if (x.dim() == 0 || x.size(-1) != length || (length > 1 && x.stride(-1) != 1))
    x_ = x.expand(sizes).contiguous();
  data_ = static_cast<const char*>(x_.const_data_ptr());
  for (int64_t back = 2; back <= std::ssize(sizes); ++back) {
    const int64_t size = sizes[sizes.size() - back];
    const int64_t stride = back <= x_.dim() && x_.size(-back) > 1 ? x_.stride(-back) * element : 0;
    if (size == 1) continue;
    if (!axes_.empty() && axes_.back().first * axes_.back().second == stride) {
      axes_.back().first *= size;
    } else {
      axes_.emplace_back(size, stride);
    }
  }
  is_packed_ = axes_.empty() || (axes_.size() == 1 && axes_[0].second == length * element);
}

const char* FloatRows::at(int64_t row) const {
  if (axes_.empty()) return data_;
  const char* place = data_;
  for (size_t i = 0; i + 1 < axes_.size(); row /= axes_[i++].first)
    place += row % axes_[i].first * axes_[i].second;
  return place + row * axes_.back().second;
}

Tensor empty_with_rows_like(const Tensor& x, int64_t row_length, at::ScalarType dtype) {
  at::DimVector sizes(x.sizes()), strides(x.dim()), order(x.dim());
  sizes.back() = row_length;
  if (x.is_contiguous()) return empty_recycled(sizes, dtype);
  for (int64_t axis = 0; x.size(-1) > 1 && axis < x.dim(); ++axis) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        x.size(axis) < 2 || x.stride(axis) == 0 || x.stride(axis) >= x.stride(-1),
        "fxq: the last axis is not the innermost");
  }
  std::iota(order.rbegin(), order.rend(), 0);
  // An axis that is broadcast says nothing of the order.
  if (std::ranges::count(x.strides(), 0) == 0) {
    std::stable_sort(order.begin() + 1, order.end(),
                     [&](int64_t a, int64_t b) { return x.stride(a) < x.stride(b); });
  }
  int64_t stride = 1;
  for (const int64_t axis : order)
    strides[axis] = stride, stride *= std::max<int64_t>(sizes[axis], 1);
  return empty_recycled(sizes, strides, dtype);
}

void expect_in_order(const Tensor& x) {
  if (x.is_contiguous()) return;
  int64_t outer = std::numeric_limits<int64_t>::max();
  for (int64_t axis = 0; axis < x.dim(); ++axis) {
    if (x.size(axis) < 2 || x.stride(axis) == 0) continue;
    TORCH_CHECK_NOT_IMPLEMENTED(x.stride(axis) <= outer, "fxq: the axes are in another order");
    outer = x.stride(axis);
  }
}

float* spare_floats(int64_t count) {
  thread_local Buffer<float> buffer;
  return buffer.reserve(count);
}

}  // namespace fxq::ops
