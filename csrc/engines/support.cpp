#include "engines/support.h"

#include <cstring>
#include <new>

namespace fxq {

void* allocate_zeroed(size_t bytes) {
  void* data = std::aligned_alloc(64, round_up(int64_t(bytes), 64));
  if (!data) throw std::bad_alloc();
  return std::memset(data, 0, bytes);
}

}  // namespace fxq
