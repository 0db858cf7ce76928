// Notices writes that move no version counter: through `.data`, or to an inference tensor.
#pragma once

#include <c10/core/TensorImpl.h>

#include <vector>

namespace fxq::ops {

// Of all the bytes of a storage on the CPU.
uint64_t checksum(const c10::StorageImpl& storage);

// torch runs a storage's materializer, and drops it, before it lets anything write there. So one
// that does nothing is a dirty bit. Copy-on-write would be one too, but it swaps the storage's
// owner under other threads.
bool is_marked(const c10::StorageImpl& storage);

// False for memory that can change without torch, such as a mapped file, and for a lazy clone.
// Torch 2.11 and 2.12 have no materializers, so there it always is.
bool try_to_mark(c10::StorageImpl& storage);

// Tells whether any of some tensors has changed. Small ones are compared by their values.
class TensorWatch {
 public:
  // Takes each tensor's `_cdata`.
  explicit TensorWatch(const std::vector<uintptr_t>& tensors);

  bool is_unchanged() const { return fingerprint() == fingerprint_; }
  std::vector<uintptr_t> storages() const;

 private:
  uint64_t fingerprint() const;

  std::vector<c10::intrusive_ptr<c10::TensorImpl>> tensors_;
  uint64_t fingerprint_;
};

}  // namespace fxq::ops
