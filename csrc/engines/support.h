// Small things that engines and ops share.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace fxq {

constexpr int64_t divide_up(int64_t n, int64_t by) { return (n + by - 1) / by; }
constexpr int64_t round_up(int64_t n, int64_t to) { return divide_up(n, to) * to; }

// Zeroed, cache-line aligned memory that only grows. Kept in a thread_local, it lets a call run
// without allocating.
template <typename T>
class Buffer {
 public:
  T* reserve(int64_t size) {
    if (size > size_) {
      data_.reset(new (kAlignment) T[size]());
      size_ = size;
    }
    return data_.get();
  }

  const T* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* data) const { ::operator delete[](data, kAlignment); }
  };

  std::unique_ptr<T[], Free> data_;
  int64_t size_ = 0;
};

}  // namespace fxq
