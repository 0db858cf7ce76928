#include "ops/writes.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/COW.h>

#include <algorithm>
#include <cstring>
#include <functional>

namespace fxq::ops {
namespace {

constexpr size_t kSmall = 64 << 10;  // bytes
constexpr size_t kAhead = 4;

uint64_t mixed(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15;
  return hash ^ (hash >> 32);
}

const c10::StorageImpl* storage_of(const c10::TensorImpl& tensor) {
  return tensor.unsafe_storage().unsafeGetStorageImpl();
}

bool is_compared(const c10::TensorImpl& tensor) {
  const c10::StorageImpl* storage = storage_of(tensor);
  return storage && storage->device_type() == c10::kCPU && storage->nbytes() <= kSmall;
}

void prefetch_values(const c10::TensorImpl& tensor) {
  if (!is_compared(tensor)) return;
  const auto* bytes = static_cast<const char*>(storage_of(tensor)->data());
  for (size_t at = 0; at < storage_of(tensor)->nbytes(); at += 64) __builtin_prefetch(bytes + at);
}

uint64_t checksum_of(const unsigned char* bytes, size_t size) {
  // Fletcher's two sums, in lanes. The second tells the order of the words.
  using Lanes = uint64_t __attribute__((vector_size(16)));
  Lanes sums{}, weighted{}, words;
  size_t at = 0;
  for (; at + sizeof words <= size; at += sizeof words) {
    std::memcpy(&words, bytes + at, sizeof words);
    // Without the shift and the product, flips of sign could cancel.
    weighted += sums += (words ^ (words >> 29)) + (words & 0xFFFFFFFF) * (words >> 32);
  }
  uint64_t hash = size;
  for (const uint64_t part : {sums[0], sums[1], weighted[0], weighted[1]}) hash = mixed(hash, part);
  for (; at < size; ++at) hash = mixed(hash, bytes[at]);
  return hash;
}

}  // namespace

uint64_t checksum(const c10::StorageImpl& storage) {
  const auto* bytes = static_cast<const unsigned char*>(storage.data());
  const size_t size = storage.nbytes();
  if (size <= kSmall) return checksum_of(bytes, size);
  // A sum over pieces of one size, so that it does not depend on the number of threads.
  const auto sum_of = [&](int64_t begin, int64_t end, uint64_t sum) {
    for (size_t at = begin * kSmall; at < end * kSmall; at += kSmall)
      sum += mixed(checksum_of(bytes + at, std::min(kSmall, size - at)), at);
    return sum;
  };
  return at::parallel_reduce(0, (size + kSmall - 1) / kSmall, 1, uint64_t{0}, sum_of, std::plus());
}

#if __has_include(<c10/core/StorageMaterializer.h>)

bool is_marked(const c10::StorageImpl& storage) {
  return storage.has_materializer() && c10::impl::cow::has_simple_data_ptr(storage);
}

bool try_to_mark(c10::StorageImpl& storage) {
  if (storage.has_materializer() || !c10::impl::cow::has_simple_data_ptr(storage)) return false;
  storage.set_materializer([](c10::StorageImpl*) {});
  return true;
}

#else  // before torch 2.13

bool is_marked(const c10::StorageImpl&) { return false; }
bool try_to_mark(c10::StorageImpl&) { return false; }

#endif

TensorWatch::TensorWatch(const std::vector<uintptr_t>& tensors) {
  for (const uintptr_t address : tensors) {
    auto* tensor = reinterpret_cast<c10::TensorImpl*>(address);
    tensors_.push_back(c10::intrusive_ptr<c10::TensorImpl>::reclaim_copy(tensor));
  }
  fingerprint_ = fingerprint();
}

std::vector<uintptr_t> TensorWatch::storages() const {
  std::vector<uintptr_t> addresses;
  for (const auto& tensor : tensors_)
    addresses.push_back(reinterpret_cast<uintptr_t>(storage_of(*tensor)));
  return addresses;
}

uint64_t TensorWatch::fingerprint() const {
  // They lie scattered, and the model has swept them from the cache. So fetch many at a time.
  for (const auto& tensor : tensors_) __builtin_prefetch(tensor.get());
  for (const auto& tensor : tensors_) __builtin_prefetch(storage_of(*tensor));
  uint64_t hash = 0;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (i + kAhead < tensors_.size()) prefetch_values(*tensors_[i + kAhead]);
    const auto& tensor = tensors_[i];
    const c10::StorageImpl* storage = storage_of(*tensor);
    hash = mixed(hash, reinterpret_cast<uintptr_t>(storage));
    if (is_compared(*tensor)) {
      hash = mixed(hash, checksum(*storage));
    } else if (tensor->version_counter().enabled()) {
      hash = mixed(hash, tensor->version_counter().current_version());
    }
  }
  return hash;
}

}  // namespace fxq::ops
