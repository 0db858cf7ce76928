// What an int8 weight's scales are taken from: the largest value and pair in each of its rows.
#pragma once

#include <algorithm>
#include <cfloat>
#include <vector>

#include "kernels/dispatch.h"
#include "ops/checks.h"

namespace fxq::ops {

// Pairs are neighbours in [spatial..., in_channel] order. A row is read where it lies, as
// [inputs][taps], so most pairs are `taps` apart. With an odd number of inputs, the others join the
// last input of one tap to the first of the next.
class Pairing {
 public:
  Pairing(int64_t inputs, int64_t taps) : taps_(taps), last_input_((inputs - 1) * taps) {
    starts_pair_.reserve(inputs * taps);
    for (int64_t input = 0; input < inputs; ++input) {
      for (int64_t tap = 0; tap < taps; ++tap) {
        starts_pair_.push_back((tap * inputs + input) % 2 ? 0 : -1);
      }
    }
  }

  float largest_mean(const kernels::FloatKernels& kernel, const char* row, int64_t bytes) const {
    const int32_t* starts = starts_pair_.data();
    const float within = kernel.largest_pair_mean(row, row + taps_ * bytes, starts, last_input_);
    if (taps_ == 1) return within;
    return std::max(within, kernel.largest_pair_mean(row + last_input_ * bytes, row + bytes,
                                                     starts + last_input_, taps_ - 1));
  }

 private:
  int64_t taps_, last_input_;
  std::vector<int32_t> starts_pair_;
};

struct Peaks {
  float value = 0;
  float pair_mean = 0;

  // `wanted`, raised until the pair limit changes no weight.
  float scale_from(float wanted) const {
    constexpr float kPairMeanLimit = 127.99f / 2;
    return std::clamp(std::max(wanted, pair_mean / kPairMeanLimit), FLT_MIN, FLT_MAX);
  }
};

// A weight with its outputs first. It is copied only if its rows are not dense.
class WeightRows {
 public:
  WeightRows(const Tensor& weight, kernels::FloatType type, bool pairs)
      : kernel(kernels::active().of[type]),
        tensor(weight.is_contiguous() || is_in_pair_order(weight) ? weight : weight.contiguous()),
        count(weight.size(0)),
        size(weight.numel() / count),
        bytes_(weight.element_size()),
        data_(static_cast<const char*>(tensor.const_data_ptr())) {
    const int64_t inputs = tensor.is_contiguous() && size > weight.size(1) ? weight.size(1) : size;
    if (pairs) pairing_.emplace(inputs, size / inputs);
  }

  const char* operator[](int64_t row) const { return data_ + row * size * bytes_; }
  int64_t grain() const { return 1 + (1 << 15) / size; }

  Peaks peaks(int64_t row) const {
    kernels::Range range;
    kernel.min_max((*this)[row], size, range);
    return {std::max({0.0f, -range.min, range.max}),
            pairing_ ? pairing_->largest_mean(kernel, (*this)[row], bytes_) : 0};
  }

  const kernels::FloatKernels& kernel;
  const Tensor tensor;
  const int64_t count, size;

 private:
  static bool is_in_pair_order(const Tensor& x) { return x.movedim(1, -1).is_contiguous(); }

  int64_t bytes_;
  const char* data_;
  std::optional<Pairing> pairing_;
};

}  // namespace fxq::ops
