#include "ops/weight_cache.h"

#include <ATen/ops/arange.h>

#include <unordered_map>

#include "engines/gemm.h"
#include "engines/stored.h"
#include "kernels/dispatch.h"
#include "ops/locks.h"
#include "ops/writes.h"

namespace fxq::ops {
namespace {

// One way of reading a storage.
struct Key {
  const void* data;
  at::DimVector sizes, strides, taps;
  int64_t groups;
  engines::Method method;
  const kernels::Kernels* kernels;

  bool operator==(const Key&) const = default;
};

struct Entry {
  Key key;
  uint64_t version;
  std::shared_ptr<const Packed> packed;
};

struct Slot {
  // Also keeps the storage's address from being given to another while it is a key of the map.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  std::vector<Entry> entries;
  uint64_t marking = 0;
};

class Cache {
 public:
  // A number that changes when the storage may have been written to.
  uint64_t state_of(const c10::Storage& storage) {
    c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
    {
      const std::lock_guard lock(mutex_of(Lock::kWeights));
      const auto found = slots_.find(&impl);
      if (found != slots_.end() && found->second.marking && is_marked(impl)) {
        return found->second.marking;
      }
      if (is_marked(impl) || try_to_mark(impl)) {
        const Slot fresh{storage.getWeakStorageImpl(), {}, ++markings_ << 32};
        return slots_.insert_or_assign(&impl, fresh).first->second.marking;
      }
    }
    return checksum(impl);
  }

  std::shared_ptr<const Packed> find(const c10::Storage& storage, const Key& key,
                                     uint64_t version) {
    const std::lock_guard lock(mutex_of(Lock::kWeights));
    const auto slot = slots_.find(storage.unsafeGetStorageImpl());
    if (slot == slots_.end()) return nullptr;
    for (const Entry& entry : slot->second.entries) {
      if (entry.version == version && entry.key == key) return entry.packed;
    }
    return nullptr;
  }

  void insert(const c10::Storage& storage, Entry entry) {
    const std::lock_guard lock(mutex_of(Lock::kWeights));
    sweep();
    const Slot empty{storage.getWeakStorageImpl(), {}};
    auto& entries = slots_.try_emplace(storage.unsafeGetStorageImpl(), empty).first->second.entries;
    std::erase_if(entries, [&](const Entry& old) {
      const bool is_stale = old.key.data == entry.key.data && old.version != entry.version;
      return is_stale || old.key == entry.key;
    });
    entries.push_back(std::move(entry));
  }

  void forget(const c10::StorageImpl* storage) {
    const std::lock_guard lock(mutex_of(Lock::kWeights));
    slots_.erase(storage);
  }

  std::vector<Entry> entries_of(const c10::StorageImpl* storage) {
    const std::lock_guard lock(mutex_of(Lock::kWeights));
    const auto slot = slots_.find(storage);
    return slot == slots_.end() ? std::vector<Entry>() : slot->second.entries;
  }

  int64_t size() {
    const std::lock_guard lock(mutex_of(Lock::kWeights));
    sweep();
    return std::ssize(slots_);
  }

 private:
  void sweep() {
    std::erase_if(slots_, [](const auto& slot) { return slot.second.storage.expired(); });
  }

  std::unordered_map<const c10::StorageImpl*, Slot> slots_;
  uint64_t markings_ = 0;
};

// Never destroyed: modules may forget their weights while the interpreter shuts down.
Cache& cache() {
  static Cache* const instance = new Cache;
  return *instance;
}

std::vector<int32_t> checked_sums(const Check& check, const engines::Weights& weights) {
  std::vector<int32_t> sums(weights.outputs);
  for (int64_t output = 0; output < weights.outputs; ++output) {
    const int8_t* row = weights.data + output * weights.depth();
    int32_t sum = 0, magnitude = 0;
    for (int64_t k = 0, depth = weights.depth(); k < depth; ++k)
      sum += row[k], magnitude += std::abs(row[k]);
    // The larger of the positive and negative totals bounds the sum. The bias gets the other 2^30.
    check.that(255 * (int64_t{magnitude} + std::abs(sum)) / 2 < (1 << 30), "the weights of output ",
               output, " could overflow int32. Quantize them with a larger scale");
    sums[output] = sum;
  }
  return sums;
}

Tensor select_taps(Tensor weight, at::IntArrayRef taps) {
  for (size_t axis = 0; axis < taps.size() / 3; ++axis) {
    const int64_t first = taps[3 * axis], step = taps[3 * axis + 1], count = taps[3 * axis + 2];
    const int64_t dim = int64_t(axis) + 2;
    weight = count == 0 ? weight.narrow(dim, 0, 1).mul(0)
                        : weight.index_select(dim, at::arange(count).mul(step).add(first));
  }
  return weight;
}

// An entry is only used while its weight lives at the same address, so it may point there.
bool can_be_read_in_place(const Tensor& weight) {
  return weight.dim() == 2 && weight.is_contiguous() && weight.size(1) % 2 == 0 &&
         engines::obeys_pair_limit(weight.const_data_ptr<int8_t>(), weight.numel());
}

std::shared_ptr<const Packed> pack(const Check& check, const Tensor& whole,
                                   const engines::Shape& shape, const Key& key) {
  const Tensor weight = select_taps(whole, key.taps);
  const Tensor rows = weight.movedim(1, -1).contiguous();
  const engines::Weights weights{shape, rows.const_data_ptr<int8_t>()};
  check.that(weights.depth() <= kMaxExtent / 128, "an output may have at most 2^23 weights");
  std::vector<int32_t> sums = checked_sums(check, weights);
  auto conv = engines::suits_stored(shape) && can_be_read_in_place(whole)
                  ? engines::read_in_place(weights, sums, key.method)
                  : key.method(weights);
  return std::make_shared<Packed>(Packed{std::move(conv), std::move(sums)});
}

}  // namespace

std::shared_ptr<const Packed> packed_for(const Check& check, const Tensor& weight,
                                         const kernels::Windows& windows,
                                         std::string_view engine_name, at::IntArrayRef taps) {
  const engines::Engine* engine = engines::find(engine_name);
  check.that(engine != nullptr, "there is no engine '", engine_name,
             "' on this machine. fxq.engines() lists the usable ones");
  const auto& [z, y, x] = windows.axes;
  const engines::Shape shape{weight.size(0),
                             weight.size(1),
                             windows.channels / weight.size(1),
                             {z.kernel, y.kernel, x.kernel}};
  const Key key{weight.const_data_ptr(),
                at::DimVector(weight.sizes()),
                at::DimVector(weight.strides()),
                at::DimVector(taps),
                shape.groups,
                engine->choose(shape, windows),
                &kernels::active()};
  // The counter moves after a write, and so also tells of one that was under way while packing.
  const uint64_t version =
      cache().state_of(weight.storage()) + (weight.is_inference() ? 0 : weight._version());
  if (auto packed = cache().find(weight.storage(), key, version)) return packed;
  // Packing runs outside the lock. Threads that race here each pack, and get equal results.
  auto packed = pack(check, weight, shape, key);
  cache().insert(weight.storage(), {key, version, packed});
  return packed;
}

std::vector<std::string> packed_methods(uintptr_t storage) {
  std::vector<std::string> names;
  for (const Entry& entry :
       cache().entries_of(reinterpret_cast<const c10::StorageImpl*>(storage))) {
    names.emplace_back(entry.packed->conv->method());
  }
  return names;
}

int64_t packed_count() { return cache().size(); }

void forget_packed(uintptr_t storage) {
  cache().forget(reinterpret_cast<const c10::StorageImpl*>(storage));
}

}  // namespace fxq::ops
