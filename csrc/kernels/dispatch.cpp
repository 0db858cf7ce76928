#include "kernels/dispatch.h"

#include <array>
#include <atomic>

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace fxq::kernels {

// Each is table.cpp, compiled with that instruction set's flags.
namespace portable {
extern const Kernels kTable;
}
namespace avx2 {
extern const Kernels kTable;
}
namespace neon {
extern const Kernels kTable;
}
namespace neon_dot {
extern const Kernels kTable;
}

namespace {

struct Detected {
  std::array<const Kernels*, 3> tables{};
  std::size_t count = 0;

  Detected() {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) tables[count++] = &avx2::kTable;
#elif defined(__aarch64__)
#if defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) tables[count++] = &neon_dot::kTable;
#elif defined(__APPLE__)
    tables[count++] = &neon_dot::kTable;
#endif
    tables[count++] = &neon::kTable;
#endif
    tables[count++] = &portable::kTable;
  }
};

std::atomic<const Kernels*>& selection() {
  static std::atomic<const Kernels*> table{supported().front()};
  return table;
}

}  // namespace

std::span<const Kernels* const> supported() {
  static const Detected detected;
  return {detected.tables.data(), detected.count};
}

const Kernels& active() { return *selection().load(std::memory_order_relaxed); }

bool force(std::string_view name) {
  for (const Kernels* table : supported()) {
    if (name == table->name) {
      selection().store(table, std::memory_order_relaxed);
      return true;
    }
  }
  return false;
}

}  // namespace fxq::kernels
