#include "kernels/dispatch.h"

#include <array>
#include <atomic>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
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
namespace avx_vnni {
extern const Kernels kTable;
}
namespace avx512_vnni {
extern const Kernels kTable;
}
namespace neon {
extern const Kernels kTable;
}
namespace neon_dot {
extern const Kernels kTable;
}

namespace {

#if defined(__x86_64__)
bool has_avx512_vnni() {
  return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("bmi2");
}

// Not every compiler's __builtin_cpu_supports knows of it.
bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
}

template <const Kernels& kOwn>
const Kernels* completed_from_avx2() {
  static const Kernels whole = [] {
    Kernels table = kOwn;
    for (int type = 0; type < kFloatTypes; ++type) {
      const FloatKernels& from = avx2::kTable.of[type];
      FloatKernels& to = table.of[type];
      to.histogram = from.histogram;
      to.fake_quantize = from.fake_quantize;
      to.masked_gradient = from.masked_gradient;
      to.learned_gradient = from.learned_gradient;
      to.largest_pair_mean = from.largest_pair_mean;
      to.round_groups = from.round_groups;
    }
    return table;
  }();
  return &whole;
}
#endif

struct Detected {
  std::array<const Kernels*, 4> tables{};
  std::size_t count = 0;

  Detected() {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (has_avx512_vnni()) tables[count++] = completed_from_avx2<avx512_vnni::kTable>();
      if (has_avx_vnni()) tables[count++] = completed_from_avx2<avx_vnni::kTable>();
      tables[count++] = &avx2::kTable;
    }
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
