// Measures how __ldg's loads coalesce, in a build that defines SHIM_RECORDS_LOADS.
//
// The lanes of a warp run one after another here. So a warp's load is put together afterwards, from
// each lane's n-th visit to one instruction since the last block barrier. Lanes that skip a visit
// are then grouped with their neighbours' earlier ones, which a GPU does not do.
#include <bitset>
#include <cstdint>
#include <map>
#include <vector>

#include "cuda_runtime.h"

namespace {

constexpr unsigned kWarp = 32, kSectorBytes = 32;
using Sectors = std::map<uintptr_t, std::bitset<kSectorBytes>>;  // the bytes read in each

struct Instruction {
  unsigned visits[kWarp] = {};
  std::vector<Sectors> loads;
};

struct Totals {
  long long loads, sectors, bytes;
} totals;

std::map<const void*, Instruction> instructions;
std::pair<unsigned, unsigned> running_warp;

void finish_warp() {
  for (const auto& [address, instruction] : instructions) {
    for (const Sectors& load : instruction.loads) {
      totals.loads += 1, totals.sectors += load.size();
      for (const auto& [sector, bytes] : load) totals.bytes += bytes.count();
    }
  }
  instructions.clear();
}

}  // namespace

void shim::record_load(const void* address, unsigned bytes) {
  const std::pair warp(blockIdx.x, threadIdx.x / kWarp);
  if (warp != running_warp) finish_warp();
  running_warp = warp;
  Instruction& instruction = instructions[__builtin_return_address(0)];
  const unsigned visit = instruction.visits[threadIdx.x % kWarp]++;
  if (visit == instruction.loads.size()) instruction.loads.emplace_back();
  // An aligned load lies within one sector.
  const uintptr_t first = reinterpret_cast<uintptr_t>(address);
  instruction.loads[visit][first / kSectorBytes] |= ((1ull << bytes) - 1) << first % kSectorBytes;
}

// Since the last call.
extern "C" __attribute__((visibility("default"))) void shim_take_load_totals(Totals* result) {
  finish_warp();
  *result = totals;
  totals = {};
}
