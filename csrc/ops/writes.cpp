#include "ops/writes.h"

#include <c10/core/impl/COW.h>

#include <array>
#include <cstring>

namespace fxq::ops {
namespace {

constexpr size_t kSmall = 64 << 10;  // bytes

uint64_t mixed(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15;
  return hash ^ (hash >> 32);
}

}  // namespace

uint64_t checksum(const c10::StorageImpl& storage) {
  const auto* bytes = static_cast<const unsigned char*>(storage.data());
  const size_t size = storage.nbytes();
  // Fletcher's two sums, in lanes. The second tells the order of the words.
  std::array<uint64_t, 4> sums{}, weighted{}, words;
  size_t at = 0;
  for (; at + sizeof words <= size; at += sizeof words) {
    std::memcpy(words.data(), bytes + at, sizeof words);
    for (size_t i = 0; i < words.size(); ++i) {
      weighted[i] += sums[i] += words[i] ^ (words[i] >> 29);  // or two sign bits would cancel
    }
  }
  uint64_t hash = size;
  for (size_t i = 0; i < words.size(); ++i) hash = mixed(mixed(hash, sums[i]), weighted[i]);
  for (; at < size; ++at) hash = mixed(hash, bytes[at]);
  return hash;
}

bool is_marked(const c10::StorageImpl& storage) {
  return c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
}

bool try_to_mark(c10::StorageImpl& storage) {
  return bool(c10::impl::cow::lazy_clone_storage(storage));
}

TensorWatch::TensorWatch(const std::vector<uintptr_t>& tensors) {
  for (const uintptr_t address : tensors) {
    auto* tensor = reinterpret_cast<c10::TensorImpl*>(address);
    tensors_.push_back(c10::intrusive_ptr<c10::TensorImpl>::reclaim_copy(tensor));
  }
  fingerprint_ = fingerprint();
}

uint64_t TensorWatch::fingerprint() const {
  uint64_t hash = 0;
  for (const auto& tensor : tensors_) {
    const c10::StorageImpl* storage = tensor->unsafe_storage().unsafeGetStorageImpl();
    hash = mixed(hash, reinterpret_cast<uintptr_t>(storage));
    if (storage && tensor->is_cpu() && storage->nbytes() <= kSmall) {
      hash = mixed(hash, checksum(*storage));
    } else if (tensor->version_counter().enabled()) {
      hash = mixed(hash, tensor->version_counter().current_version());
    }
  }
  return hash;
}

}  // namespace fxq::ops
