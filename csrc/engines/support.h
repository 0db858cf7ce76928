// Small things that engines and ops share.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>

namespace fxq {

constexpr int64_t divide_up(int64_t n, int64_t by) { return (n + by - 1) / by; }
constexpr int64_t round_up(int64_t n, int64_t to) { return divide_up(n, to) * to; }

// Zeroed, and aligned to a cache line. `std::free` releases it.
void* allocate_zeroed(size_t bytes);

// Such memory that only grows. Kept in a thread_local, it lets a call run without allocating.
template <typename T>
class Buffer {
 public:
  T* reserve(int64_t size) {
    if (size > size_) {
      data_.reset(static_cast<T*>(allocate_zeroed(size * sizeof(T))));
      size_ = size;
    }
    return data_.get();
  }

  const T* data() const { return data_.get(); }

 private:
  struct Free {
    void operator()(T* data) const { std::free(data); }
  };

  std::unique_ptr<T[], Free> data_;
  int64_t size_ = 0;
};

}  // namespace fxq
