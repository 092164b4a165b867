// The GEMM's register tiles, one for each size and kind of operands.
#include "cpu/gemm/gemm.h"

namespace pano::cpu::PANO_ISA {

namespace {

template <Operands Kind, int Rows, int Vectors>
void tile(Block result, Block left, Panels right, int depth, bool accumulate, Packed packed) {
  // A narrow tile has too few accumulators to hide an FMA's latency, so odd steps get their own.
  constexpr int kSets = Vectors == 1 ? 2 : 1;
  Vec sums[kSets][Rows][Vectors] = {};
  if (accumulate || packed.bias) {
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const float* start = accumulate ? result.data + i * result.row : packed.bias;
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) sums[0][i][j] = load(start + j * kLanes);
    }
  }
  const auto step = [&](Vec(&set)[Rows][Vectors]) __attribute__((always_inline)) {
    Vec vectors[Vectors];
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) vectors[j] = load(right.data + j * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const float* element = left.data + i * left.row;
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        if constexpr (Kind & kBf16) {
          set[i][j] = dot_bf16(set[i][j], Vec(BitsVec{} + load<uint32_t>(element)), vectors[j]);
        } else {
          set[i][j] += *element * vectors[j];
        }
      }
    }
    left.data += Kind & kPacked ? 1 : left.column, right.data += right.row;
  };
  for (; depth >= 2; depth -= 2) {
    if constexpr (Kind & kPacked) {
      for (int k = 0; k < (Vectors > 1 ? 2 : 1); ++k)
        __builtin_prefetch(reinterpret_cast<const void*>(packed.ahead + k * packed.ahead_step), 0,
                           2);
      packed.ahead += 2 * packed.ahead_step;
    }
    step(sums[0]), step(sums[kSets - 1]);
  }
  if (depth) step(sums[0]);
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      store(result.data + i * result.row + j * kLanes,
            kSets == 2 ? sums[0][i][j] + sums[kSets - 1][i][j] : sums[0][i][j]);
    }
  }
}

template <Operands Kind, int... Size>
constexpr MicroKernels tiles(std::integer_sequence<int, Size...>) {
  return {{tile<Kind, Size / kTileVectors + 1, Size % kTileVectors + 1>...}};
}
constexpr auto kSizes = std::make_integer_sequence<int, kTileRows * kTileVectors>();

}  // namespace

extern const MicroKernels kMicroKernels[kHasBf16 ? 4 : 2] = {
    tiles<kPlain>(kSizes),
    tiles<kPacked>(kSizes),
#ifdef __AVX512F__
    tiles<kBf16>(kSizes),
    tiles<kPackedBf16>(kSizes),
#endif
};

}  // namespace pano::cpu::PANO_ISA
