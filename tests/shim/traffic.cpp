// Counts the 32-byte sectors of device memory that kernels read and write.
//
// The other sources are built with -fsanitize=kernel-address, which calls the hooks below for each
// access, and linked with --wrap=malloc and --wrap=free, which puts device memory in one arena.
#include <cstdint>

#include "cuda_runtime.h"

namespace {

constexpr size_t kArenaBytes = size_t(1) << 29, kSectorBytes = 32, kAlignment = 256;

struct Sector {
  uint32_t reader, writer;  // the last block of each kind, counting from 1 over all launches
};

struct Totals {
  long long written;          // once for each block that writes it
  long long feature_maps;     // read, once for each block: halos count, and no cache helps
  long long constants;        // what no kernel wrote, once for each launch: weights, tables, frames
  long long constants_again;  // by that launch's other blocks
} totals;

alignas(kAlignment) char arena[kArenaBytes];
Sector sectors[kArenaBytes / kSectorBytes];
size_t used;
uint32_t block, first_block_of_launch, block_index = ~0u;

inline void touch(uintptr_t address, size_t bytes, bool writes) {
  const size_t offset = address - reinterpret_cast<uintptr_t>(arena);
  if (offset >= kArenaBytes) return;
  if (blockIdx.x != block_index) {
    ++block;
    if (blockIdx.x < block_index) first_block_of_launch = block;
    block_index = blockIdx.x;
  }
  for (size_t i = offset / kSectorBytes; i <= (offset + bytes - 1) / kSectorBytes; ++i) {
    uint32_t& last = writes ? sectors[i].writer : sectors[i].reader;
    if (last == block) continue;
    (writes                         ? totals.written
     : sectors[i].writer            ? totals.feature_maps
     : last < first_block_of_launch ? totals.constants
                                    : totals.constants_again) += kSectorBytes;
    last = block;
  }
}

}  // namespace

#define HOOKS(bytes)                                                                     \
  void __asan_load##bytes##_noabort(uintptr_t address) { touch(address, bytes, false); } \
  void __asan_store##bytes##_noabort(uintptr_t address) { touch(address, bytes, true); }

extern "C" {

HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16);
void __asan_loadN_noabort(uintptr_t address, size_t bytes) { touch(address, bytes, false); }
void __asan_storeN_noabort(uintptr_t address, size_t bytes) { touch(address, bytes, true); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}

void* __wrap_malloc(size_t bytes) {
  char* memory = arena + used;
  used += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  if (used > kArenaBytes) std::abort();
  return memory;
}
void __wrap_free(void*) {}

// Since the last call. The arena starts again, so every runtime must be closed.
__attribute__((visibility("default"))) void shim_take_traffic(Totals* result) {
  *result = totals;
  std::fill_n(sectors, used / kSectorBytes, Sector{});
  totals = {}, used = 0, block_index = ~0u;
}
}
