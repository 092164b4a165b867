#include <sys/mman.h>

#include <cstdint>
#include <stdexcept>

#include "cpu/api.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace pano::cpu {

namespace baseline {
extern const Kernels table;
}
namespace avx2 {
extern const Kernels table;
}
namespace avx512 {
extern const Kernels table;
}

namespace {

struct Variant {
  std::string name;
  const Kernels* kernels;
};

const std::vector<Variant>& variants() {
  static const std::vector<Variant> usable = [] {
    std::vector<Variant> found = {{"baseline", &baseline::table}};
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
    found.push_back({"avx2", &avx2::table});
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq")) {
      found.push_back({"avx512", &avx512::table});
    }
#endif
    return found;
  }();
  return usable;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Variant& variant : variants()) names.push_back(variant.name);
  return names;
}

bool has_bfloat16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

bool has_dot_product([[maybe_unused]] const std::string& instruction_set) {
#if defined(__x86_64__)
  if (instruction_set == "avx512") return __builtin_cpu_supports("avx512vnni");
  unsigned features, unused;
  return PANO_ASSEMBLES_AVX_VNNI && instruction_set == "avx2" &&
         __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 4 & 1;
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)
  return true;
#else
  return false;
#endif
}

const Kernels& kernels(const std::string& instruction_set) {
  for (const Variant& variant : variants()) {
    if (variant.name == instruction_set) return *variant.kernels;
  }
  throw std::invalid_argument("this CPU has no instruction set named " + instruction_set);
}

void prefer_large_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t page = 2 << 20, address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (address + page - 1) / page * page,
                  last = (address + bytes) / page * page;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace pano::cpu
