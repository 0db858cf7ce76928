// Notices writes that move no version counter: through `.data`, or to an inference tensor.
#pragma once

#include <c10/core/TensorImpl.h>
#include <c10/util/FunctionRef.h>

#include <vector>

namespace fxq::ops {

// Of all the bytes of a storage on the CPU.
uint64_t checksum(const c10::StorageImpl& storage);

// A mark is a dirty bit on a storage, which torch clears before it lets anything write there.
bool is_marked(const c10::StorageImpl& storage);

// False for memory that can change without torch, such as a mapped file.
bool can_be_marked(const c10::StorageImpl& storage);

// Only within `while_marking`.
void mark(c10::StorageImpl& storage);

// Runs a job that marks storages. It may take the GIL, so its caller must hold no lock.
void while_marking(c10::function_ref<void()> job);

// The bindings set this, since ops know nothing of Python.
inline void (*with_gil)(c10::function_ref<void()> job) = nullptr;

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
