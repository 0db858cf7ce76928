// One head of attention in float32, which never holds more than a block of its scores.
#pragma once

#include "kernels/loops/fused.h"
#include "kernels/loops/transpose.h"

namespace fxq::kernels::FXQ_ISA {

inline constexpr float kHidden = -__builtin_inff(), kLowest = -__FLT_MAX__;

// ---- One query, whose keys and values are each read once, where they lie

// A lane for each of `count` keys.
FXQ_INLINE inline F32 dots(const float* q, const float* k, int64_t stride, int64_t depth,
                           int count) {
  F32 sums[kLanes] = {};
  for_each_vector(depth, [&](int64_t d, int lanes) FXQ_INLINE {
    const F32 query = load_floats(q + d, lanes);
    FXQ_UNROLL
    for (int key = 0; key < kLanes; ++key) {
      sums[key] = multiply_add(query, load_floats(k + lesser(key, count - 1) * stride + d, lanes),
                               sums[key]);
    }
  });
  FXQ_UNROLL
  for (int left = kLanes / 2; left > 0; left /= 2) {
    FXQ_UNROLL
    for (int i = 0; i < left; ++i) sums[i] = add_neighbours(sums[2 * i], sums[2 * i + 1]);
  }
  return sums[0];
}

template <int kVectors>
FXQ_INLINE inline void blend_values(const float* weights, int64_t keys, Matrix v, int last_lanes,
                                    float gain, float* y) {
  const auto lanes = [&](int i) FXQ_INLINE { return i + 1 < kVectors ? kLanes : last_lanes; };
  F32 sums[kVectors] = {};
  for (int64_t key = 0; key < keys; ++key, v.data += v.stride) {
    FXQ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      sums[i] =
          multiply_add(splat(weights[key]), load_floats(v.data + i * kLanes, lanes(i)), sums[i]);
    }
  }
  FXQ_UNROLL
  for (int i = 0; i < kVectors; ++i) store_floats(y + i * kLanes, sums[i] * gain, lanes(i));
}

inline void attend_one(const Attention& a, int64_t query) {
  int64_t keys = lesser(a.keys, a.first_unseen + query);
  const bool* allowed = a.allowed ? a.allowed + query * a.mask_stride : nullptr;
  while (allowed && keys > 0 && !allowed[keys - 1]) --keys;  // the empty part of a static cache
  float* scores = a.scratch;
  F32 largest = splat(kLowest);
  for_each_vector(keys, [&](int64_t key, int lanes) FXQ_INLINE {
    // The values come next, and are fetched meanwhile.
    for (int i = 0; i < lanes; ++i) {
      for (int64_t d = 0; d < a.value_depth; d += 16)
        __builtin_prefetch(a.v.data + (key + i) * a.v.stride + d, 0, 2);
    }
    F32 v = dots(a.q.data + query * a.q.stride, a.k.data + key * a.k.stride, a.k.stride, a.depth,
                 lanes) *
            a.scale;
    if (a.bias) v += load_floats(a.bias + query * a.mask_stride + key, lanes);
    if (allowed)
      v = load_bytes(reinterpret_cast<const uint8_t*>(allowed) + key, lanes) != 0 ? v
                                                                                  : splat(kHidden);
    v = lane_numbers() < lanes ? v : splat(kHidden);
    store(scores + key, v);
    largest = max(v, largest);
  });
  float top = kLowest;
  for (int i = 0; i < kLanes; ++i) top = largest[i] > top ? largest[i] : top;
  F32 sums{};
  for (int64_t key = 0; key < keys; key += kLanes) {
    const F32 weights = exp_of_negative(load<F32>(scores + key) - top);
    store(scores + key, weights);
    sums += weights;
  }
  const float total = lane_sum(sums), gain = total == 0 ? 0 : 1 / total;
  for_each_vector<8 * kLanes>(a.value_depth, [&](int64_t d, int count) {
    with_constant<8>((count + kLanes - 1) / kLanes, [&](auto vectors) {
      blend_values<vectors.value>(scores, keys, {a.v.data + d, a.v.stride},
                                  (count - 1) % kLanes + 1, gain, a.y + query * a.y_stride + d);
    });
  });
}

// ---- A block of queries, one to a lane, so that softmax never has to work across lanes

template <int kVectors>
class QueryBlock {
 public:
  static constexpr int kWidth = kVectors * kLanes;

  QueryBlock(const Attention& a, int64_t first, int64_t count)
      : a_(a),
        first_(first),
        count_(count),
        scores_(a.scratch),
        bias_(scores_ + kKeyBlock * kWidth),
        queries_(bias_ + kKeyBlock * kWidth),
        results_(queries_ + a.depth * kWidth) {}

  void run() {
    __builtin_memset(queries_, 0, (a_.depth + a_.value_depth) * kWidth * sizeof(float));
    transpose<uint32_t>(
        {a_.q.data + first_ * a_.q.stride, a_.q.stride, queries_, kWidth, count_, a_.depth});
    for (int v = 0; v < kVectors; ++v) largest_[v] = splat(kLowest), totals_[v] = F32{};
    const int64_t end = lesser(a_.keys, a_.first_unseen + first_ + count_ - 1);
    for (int64_t key = 0; key < end; key += kKeyBlock) {
      int64_t keys = lesser(kKeyBlock, end - key);
      const bool is_partial = a_.allowed && narrow_to_allowed(key, keys);
      if (keys == 0) continue;
      const F32 scale = splat(a_.scale);
      multiply(a_.k.data + key * a_.k.stride, keys, a_.k.stride, 1, queries_, a_.depth, scores_,
               [&](F32 sum, const float*, int) FXQ_INLINE { return sum * scale; });
      hide(key, keys, is_partial);
      F32 kept[kVectors];
      weigh(keys, kept);
      multiply(a_.v.data + key * a_.v.stride, a_.value_depth, 1, a_.v.stride, scores_, keys,
               results_, [&](F32 sum, const float* old, int v) FXQ_INLINE {
                 return multiply_add(load<F32>(old), kept[v], sum);
               });
    }
    for (int v = 0; v < kVectors; ++v) {
      const F32 gain = zero_unless(totals_[v] != 0, 1.0f / totals_[v]);
      for (float* y = results_ + v * kLanes; y < results_ + a_.value_depth * kWidth; y += kWidth)
        store(y, load<F32>(y) * gain);
    }
    transpose<uint32_t>(
        {results_, kWidth, a_.y + first_ * a_.y_stride, a_.y_stride, a_.value_depth, count_});
  }

 private:
  template <int kRows, typename Finish>
  FXQ_INLINE static void tile(const float* left, int64_t down, int64_t across, const float* right,
                              int64_t steps, float* to, const Finish& finish) {
    F32 sums[kRows][kVectors] = {};
#pragma GCC unroll 2
    for (; steps > 0; --steps, left += across, right += kWidth) {
      F32 loaded[kVectors];
      FXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) loaded[v] = load<F32>(right + v * kLanes);
      FXQ_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const F32 factor = splat(left[r * down]);
        FXQ_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(factor, loaded[v], sums[r][v]);
      }
    }
    FXQ_UNROLL
    for (int r = 0; r < kRows; ++r) {
      FXQ_UNROLL
      for (int v = 0; v < kVectors; ++v, to += kLanes) store(to, finish(sums[r][v], to, v));
    }
  }

  // to[row] = finish(the sum over the steps of left[row * down + step * across] * right[step])
  template <typename Finish>
  FXQ_INLINE static void multiply(const float* left, int64_t rows, int64_t down, int64_t across,
                                  const float* right, int64_t steps, float* to,
                                  const Finish& finish) {
    constexpr int kRows = kVectors == 1 || kAccumulators >= 24 ? 8 : 4;
    int64_t row = 0;
    for (; row + kRows <= rows; row += kRows)
      tile<kRows>(left + row * down, down, across, right, steps, to + row * kWidth, finish);
    for (; row < rows; ++row)
      tile<1>(left + row * down, down, across, right, steps, to + row * kWidth, finish);
  }

  const bool* allowed(int64_t query, int64_t key) const {
    return a_.allowed + (first_ + query) * a_.mask_stride + key;
  }

  // Drops the last keys if no query sees them, and tells whether any of the rest are hidden.
  bool narrow_to_allowed(int64_t key, int64_t& keys) const {
    uint8_t any[kKeyBlock] = {}, all[kKeyBlock];
    __builtin_memset(all, 1, sizeof all);
    for (int64_t query = 0; query < (a_.mask_stride ? count_ : 1); ++query) {
      const auto* row = reinterpret_cast<const uint8_t*>(allowed(query, key));
      for (int64_t i = 0, n = keys; i < n; ++i) any[i] |= row[i], all[i] &= row[i];
    }
    while (keys > 0 && !any[keys - 1]) --keys;
    return __builtin_memchr(all, 0, keys) != nullptr;
  }

  void hide(int64_t key, int64_t keys, bool is_partial) {
    if (a_.bias) {
      if (count_ < kWidth) __builtin_memset(bias_, 0, keys * kWidth * sizeof(float));
      transpose<uint32_t>(
          {a_.bias + first_ * a_.mask_stride + key, a_.mask_stride, bias_, kWidth, count_, keys});
      for (int64_t i = 0; i < keys * kWidth; i += kLanes)
        store(scores_ + i, load<F32>(scores_ + i) + load<F32>(bias_ + i));
    }
    for (int64_t query = 0; is_partial && query < count_; ++query) {
      const bool* row = allowed(query, key);
      for (int64_t i = 0; i < keys; ++i) {
        if (!row[i]) scores_[i * kWidth + query] = kHidden;
      }
    }
    for (int64_t i = greater(0, a_.first_unseen + first_ - key); i < keys; ++i) {
      const int32_t blind = int32_t(key + i + 1 - a_.first_unseen - first_);  // so many queries
      for (int v = 0; v < kVectors; ++v) {
        float* at = scores_ + i * kWidth + v * kLanes;
        store(at, lane_numbers() + v * kLanes < blind ? splat(kHidden) : load<F32>(at));
      }
    }
  }

  // Turns scores into weights. `kept` is what the earlier ones shrink by.
  FXQ_INLINE void weigh(int64_t keys, F32 (&kept)[kVectors]) {
    F32 top[kVectors], sums[kVectors] = {};
    float *const begin = scores_, *const end = begin + keys * kWidth;
    for (int v = 0; v < kVectors; ++v) top[v] = largest_[v];
    for (const float* row = begin; row < end; row += kWidth) {
      FXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) top[v] = max(load<F32>(row + v * kLanes), top[v]);
    }
    for (float* row = begin; row < end; row += kWidth) {
      FXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const F32 weights = exp_of_negative(load<F32>(row + v * kLanes) - top[v]);
        store(row + v * kLanes, weights);
        sums[v] += weights;
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      kept[v] = exp_of_negative(largest_[v] - top[v]);
      largest_[v] = top[v], totals_[v] = multiply_add(totals_[v], kept[v], sums[v]);
    }
  }

  const Attention& a_;
  int64_t first_, count_;
  float *scores_, *bias_, *queries_, *results_;  // each has a row of kWidth for a key or a channel
  F32 largest_[kVectors], totals_[kVectors];
};

inline void attend(const Attention& a) {
  if (a.queries < kManyQueries) {
    for (int64_t query = 0; query < a.queries; ++query) attend_one(a, query);
    return;
  }
  for (int64_t first = 0, count; first < a.queries; first += count) {
    // A block of one vector runs slowly, so the last four are taken as two and two.
    const int64_t left = (a.queries - first + kLanes - 1) / kLanes,
                  vectors = left == 4 ? 2 : lesser(left, 3);
    count = lesser(vectors * kLanes, a.queries - first);
    with_constant<3>(vectors, [&](auto width) { QueryBlock<width.value>(a, first, count).run(); });
  }
}

}  // namespace fxq::kernels::FXQ_ISA
