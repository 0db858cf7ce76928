#include "ops/recycler.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <sys/mman.h>

#include <list>

#include "ops/locks.h"

namespace fxq::ops {
namespace {

// Below the first, malloc does well. Beyond the second, a block has left the cache anyway.
constexpr size_t kSmallest = 128 << 10, kCapacity = kLargestRecycled;

// A large block is new memory, and faulting that in by small pages costs more than filling it.
void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t size) {
#if defined(MADV_HUGEPAGE)
  constexpr size_t kHugePage = 2 << 20;
  if (size >= 2 * kHugePage && std::align(kHugePage, kHugePage, data, size))
    madvise(data, size - size % kHugePage, MADV_HUGEPAGE);
#endif
}

struct Block {
  explicit Block(size_t bytes) : size(bytes), data(c10::alloc_cpu(bytes)) {
    prefer_huge_pages(data, size);
  }
  Block(const Block&) = delete;
  ~Block() { c10::free_cpu(data); }

  size_t size;
  void* data;
};
using Blocks = std::list<Block>;  // whose nodes can change lists without allocating

class Recycler final : public c10::Allocator {
 public:
  // It is never destroyed, because tensors may outlive static objects.
  static Recycler& instance() {
    static auto* const recycler = new Recycler;
    return *recycler;
  }

  c10::DataPtr allocate(size_t size) override {
    if (size < kSmallest || size > kCapacity) {
      c10::DataPtr memory = c10::GetCPUAllocator()->allocate(size);
      prefer_huge_pages(memory.get(), size);
      return memory;
    }
    auto lent = std::make_unique<Blocks>(take(size));
    if (lent->empty()) lent->emplace_back(size);
    void* data = lent->front().data;
    c10::profiledCPUMemoryReporter().New(data, size);
    return {data, lent.release(), give_back, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

 private:
  Blocks take(size_t size) {
    Blocks taken;
    const std::lock_guard lock(mutex_of(Lock::kRecycler));
    const auto found = std::ranges::find(spare_, size, &Block::size);
    if (found != spare_.end()) taken.splice(taken.end(), spare_, found), spare_bytes_ -= size;
    return taken;
  }

  static void give_back(void* context) {
    const std::unique_ptr<Blocks> lent(static_cast<Blocks*>(context));
    c10::profiledCPUMemoryReporter().Delete(lent->front().data);
    Recycler& self = instance();
    const std::lock_guard lock(mutex_of(Lock::kRecycler));
    self.spare_bytes_ += lent->front().size;
    self.spare_.splice(self.spare_.begin(), *lent);
    while (self.spare_bytes_ > kCapacity) {
      self.spare_bytes_ -= self.spare_.back().size;
      lent->splice(lent->end(), self.spare_, std::prev(self.spare_.end()));
    }
  }

  Blocks spare_;  // the latest first
  size_t spare_bytes_ = 0;
};

}  // namespace

Tensor empty_recycled(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  return at::detail::empty_strided_generic(sizes, strides, &Recycler::instance(),
                                           c10::DispatchKeySet(c10::DispatchKey::CPU), dtype);
}

Tensor empty_recycled(at::IntArrayRef sizes, at::ScalarType dtype) {
  return at::detail::empty_generic(sizes, &Recycler::instance(),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), dtype, std::nullopt);
}

c10::DataPtr recycled_memory(size_t bytes) { return Recycler::instance().allocate(bytes); }

}  // namespace fxq::ops
