// scaled_dot_product_attention without dropout, and the growing of a cache of keys or values.
#include <ATen/ExpandUtils.h>
#include <torch/library.h>

#include <cmath>
#include <cstring>

#include "engines/sharing.h"
#include "ops/float_rows.h"
#include "ops/recycler.h"

namespace fxq::ops {
namespace {

constexpr Check check("attention");
constexpr double kMacsPerThread = 1 << 13;
constexpr int64_t kQueriesPerItem = 2 * kernels::kQueryBlock;

// A tensor of [batch, head, token, channel]. It may have one item for a batch, or one head for
// several.
class Heads {
 public:
  Heads(const char* name, const Tensor& x, int64_t batch, int64_t heads)
      : type_(check.floats(name, x)), x_(x) {
    check.that(x.dim() == 4 && (x.size(0) == batch || x.size(0) == 1) && x.size(1) > 0 &&
                   heads % x.size(1) == 0,
               name, " has the wrong shape: ", x.sizes());
    if (x.stride(3) != 1) x_ = x.contiguous();
    group_ = heads / x.size(1), tokens_ = x.size(2), channels_ = x.size(3);
  }

  int64_t size() const { return tokens_ * channels_; }
  bool is_float32() const { return type_ == kernels::kFloat32; }
  bool is_packed() const { return x_.stride(2) == channels_; }

  char* at(int64_t item, int64_t head, int64_t token = 0) const {
    const int64_t offset = (x_.size(0) > 1 ? item * x_.stride(0) : 0) +
                           head / group_ * x_.stride(1) + token * x_.stride(2);
    return static_cast<char*>(const_cast<void*>(x_.const_data_ptr())) + offset * x_.element_size();
  }

  kernels::Matrix in_place(const char* first) const {
    return {reinterpret_cast<const float*>(first), x_.stride(2)};
  }

  kernels::Matrix copied(const char* first, int64_t tokens, float* to) const {
    const int64_t step = x_.stride(2) * int64_t(x_.element_size());
    for (int64_t i = 0; i < tokens; ++i)
      kernels::active().of[type_].widen(first + i * step, channels_, to + i * channels_);
    return {to, channels_};
  }

  void fill(char* first, int64_t tokens, const float* from) const {
    const int64_t step = x_.stride(2) * int64_t(x_.element_size());
    for (int64_t i = 0; i < tokens; ++i)
      kernels::active().of[type_].narrow(from + i * channels_, channels_, first + i * step);
  }

 private:
  kernels::FloatType type_;
  Tensor x_;
  int64_t group_, tokens_, channels_;
};

// As bool or float32, of [batch, head, query, key], with the keys side by side.
Tensor mask_for(const Tensor& given, at::IntArrayRef sizes) {
  given.scalar_type() == at::kBool ? check.tensor("mask", given, at::kBool)
                                   : void(check.floats("mask", given));
  check.that(given.dim() > 0 && at::is_expandable_to(given.sizes(), sizes),
             "the mask has the wrong shape: ", given.sizes());
  Tensor mask = given.scalar_type() == at::kBool ? given : given.to(at::kFloat);
  if (mask.size(-1) != sizes[3] || mask.stride(-1) != 1) {
    at::DimVector own(mask.sizes());
    own.back() = sizes[3];
    mask = mask.expand(own).contiguous();
  }
  return mask.expand(sizes);
}

// One thread's work. It copies a head's keys and values only when it comes to another head's.
struct Worker {
  const Heads &q, &k, &v, &y;
  const Tensor& mask;
  kernels::Attention whole;
  int64_t heads;
  engines::Pieces pieces;
  const char *last_k = nullptr, *last_v = nullptr;

  kernels::Matrix operand(const Heads& of, const char* head, const char*& last, float* room) const {
    const bool is_near = of.is_packed() || whole.queries < kernels::kManyQueries;
    if (of.is_float32() && is_near) return of.in_place(head);
    return std::exchange(last, head) == head ? kernels::Matrix{room, of.size() / whole.keys}
                                             : of.copied(head, whole.keys, room);
  }

  void operator()(int64_t number) {
    const int64_t piece = number % pieces.count, head = number / pieces.count % heads,
                  item = number / pieces.count / heads;
    const int64_t first = piece * kQueriesPerItem, widths = whole.depth + whole.value_depth;
    const int64_t scratch = whole.keys + kernels::kQueryBlock * (2 * kernels::kKeyBlock + widths);
    const bool copies =
        !k.is_float32() || !v.is_float32() || whole.queries >= kernels::kManyQueries;
    kernels::Attention a = whole;
    a.queries = piece + 1 < pieces.count ? kQueriesPerItem : whole.queries - first;
    a.scratch =
        spare_floats(round_up(scratch, 16) + (2 * kQueriesPerItem + copies * whole.keys) * widths);
    float *queries = a.scratch + round_up(scratch, 16),
          *results = queries + 2 * kQueriesPerItem * a.depth;
    float* keys = queries + 2 * kQueriesPerItem * widths;
    a.q = q.is_float32() ? q.in_place(q.at(item, head, first))
                         : q.copied(q.at(item, head, first), a.queries, queries);
    a.k = operand(k, k.at(item, head), last_k, keys);
    a.v = operand(v, v.at(item, head), last_v, keys + copies * k.size());
    a.first_unseen += first;
    if (mask.defined()) {
      const int64_t offset = item * mask.stride(0) + head * mask.stride(1) + first * mask.stride(2);
      a.mask_stride = mask.stride(2);
      if (mask.scalar_type() == at::kBool)
        a.allowed = mask.const_data_ptr<bool>() + offset;
      else
        a.bias = mask.const_data_ptr<float>() + offset;
    }
    char* to = y.at(item, head, first);
    const kernels::Matrix out =
        y.is_float32() ? y.in_place(to) : kernels::Matrix{results, a.value_depth};
    a.y = const_cast<float*>(out.data), a.y_stride = out.stride;
    kernels::active().attend(a);
    if (!y.is_float32()) y.fill(to, a.queries, results);
  }
};

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                 const OptionalTensor& given_mask, bool is_causal, std::optional<double> scale,
                 bool enable_gqa, bool keeps_order) {
  check.floats("query", query);
  check.that(query.dim() == 4 && query.numel() > 0, "query must have four axes, and values");
  const int64_t batch = query.size(0), heads = query.size(1), queries = query.size(2),
                depth = query.size(3);
  const Heads q("query", query, batch, heads), k("key", key, batch, heads),
      v("value", value, batch, heads);
  const int64_t keys = key.size(2), value_depth = value.size(3);
  check.that(key.size(3) == depth && value.size(2) == keys && value.numel() > 0,
             "the shapes do not agree: ", query.sizes(), key.sizes(), value.sizes());
  for (const int64_t own : {key.size(1), value.size(1)})
    check.that(enable_gqa || own == heads || own == 1, "the numbers of heads differ");
  const Tensor mask = given_mask ? mask_for(*given_mask, {batch, heads, queries, keys}) : Tensor();
  const Tensor result =
      keeps_order ? empty_with_rows_like(query, value_depth, query.scalar_type())
                  : empty_recycled({batch, heads, queries, value_depth}, query.scalar_type());
  const Heads y("the result", result, batch, heads);

  kernels::Attention whole{};
  whole.queries = queries, whole.keys = keys, whole.depth = depth, whole.value_depth = value_depth;
  whole.scale = float(scale.value_or(1 / std::sqrt(double(depth)))),
  whole.first_unseen = is_causal ? 1 : keys;
  // The last piece takes the rest, so that none is short.
  const engines::Pieces pieces{queries, std::max<int64_t>(1, queries / kQueriesPerItem)};
  const double macs = double(query.numel()) * double(keys);
  engines::share(batch * heads * pieces.count, engines::threads_for(macs, kMacsPerThread),
                 Worker{q, k, v, y, mask, whole, heads, pieces});
  return result;
}

// The rows that fit after those of `x`, in memory that nothing else can reach.
int64_t free_rows(const Tensor& x) {
  const int64_t width = x.size(3), head = x.stride(1);
  const bool is_ours = x.storage().use_count() == 1 && x.storage().resizable();
  const bool is_regular =
      x.stride(3) == 1 && x.stride(2) == width && x.stride(0) == x.size(1) * head && head > 0 &&
      int64_t(x.storage().nbytes() / x.element_size()) >= x.size(0) * x.stride(0);
  return is_ours && is_regular ? (head - x.storage_offset()) / width - x.size(2) : 0;
}

// cat([earlier, later], 2), with room for more. `references` is Python's count for `earlier`, which
// is two if only the place that the result will take and the executor hold it.
Tensor append(const Tensor& earlier, const Tensor& later, int64_t references) {
  constexpr Check check("append");
  check.tensor("later", later, earlier.scalar_type()), check.floats("earlier", earlier);
  check.that(earlier.dim() == 4 && later.dim() == 4, "it takes tensors of four axes");
  for (const int axis : {0, 1, 3})
    check.that(earlier.size(axis) == later.size(axis) && later.size(axis) > 0,
               "the shapes do not agree");
  const int64_t heads = later.size(1), old = earlier.size(2), added = later.size(2),
                width = later.size(3);
  const at::DimVector sizes{later.size(0), heads, old + added, width};
  Tensor result;
  if (references == 2 && free_rows(earlier) >= added) {
    result = earlier.as_strided(sizes, earlier.strides());
  } else {
    // A cache that is shared or replaced on each step, as in beam search, would never use the room.
    const int64_t room = references == 2 ? 32 + old / 8 : 0;
    const Tensor whole = earlier.new_empty({sizes[0], heads, sizes[2] + room, width});
    whole.narrow(2, sizes[2], room).zero_();  // since a pickle stores it too
    result = whole.narrow(2, 0, sizes[2]);
    result.narrow(2, 0, old).copy_(earlier);
  }
  if (added > 1 || later.stride(3) != 1) return result.narrow(2, old, added).copy_(later), result;
  const int64_t element = int64_t(later.element_size());
  for (int64_t i = 0; i < sizes[0] * heads; ++i) {
    const int64_t from = i / heads * later.stride(0) + i % heads * later.stride(1);
    std::memcpy(static_cast<char*>(result.mutable_data_ptr()) +
                    (i * result.stride(1) + old * width) * element,
                static_cast<const char*>(later.const_data_ptr()) + from * element, width * element);
  }
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxq_private, library) {
  library.def(
      "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? "
      "scale, bool enable_gqa, bool keeps_order) -> Tensor",
      attention);
  library.def("append(Tensor earlier, Tensor later, int references) -> Tensor", append);
}

}  // namespace fxq::ops
