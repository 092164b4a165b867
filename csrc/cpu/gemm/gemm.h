// The one GEMM: a register tile of kTileRows by kPanel, fed by broadcasts of the left
// operand and vectors of the right. It runs at the FMA rate while both stay in the L2 cache.
#pragma once

#include "cpu/core/copy.h"
#include "cpu/core/prefetcher.h"
#include "cpu/core/simd_integer.h"

namespace pano::cpu::PANO_ISA {

constexpr int kTileRows = 6, kTileVectors = kRegisters / 8, kPanel = kTileVectors * kLanes;
constexpr int kNarrowestPanel = 16;  // of packed weights, as in ops/fused/packing.py

// A right operand. Each run of kPanel columns starts `panel` floats after the last.
struct Panels {
  const float* data;
  Index row, panel = kPanel;
};

constexpr bool is_int16(Operands kind) { return kind == kInt16 || kind == kInt16ByDotProduct; }

using MicroKernel = void (*)(Block result, Block left, Panels right, int depth, bool accumulate);

// What a GEMM does with its results while they are in registers: output = clamp(sums + residual).
// Each part may be null.
struct TileEpilogue {
  Block output, residual;
  const float* bounds;
};

// All the rows of one panel of packed weights. The left operand's rows are contiguous.
struct PanelTask {
  Block result, left;
  Panels right;
  int rows, depth;
  bool accumulate;
  const float *bias, *scales;  // Either may be null. Integer sums are scaled, and then added.
  TileEpilogue epilogue;
  uintptr_t ahead;  // weights to fetch meanwhile, `ahead_step` bytes for each depth
  int ahead_step;
  Prefetcher* prefetcher;
  int lines;  // that it fetches for each tile
};

struct MicroKernels {
  MicroKernel tiles[kTileRows][kTileVectors];
  void (*panels[kTileVectors])(const PanelTask&);
};
// Bytes have only panels, and what the instruction set lacks has neither. A tile of int16 gives its
// sums as floats, and does not accumulate.
extern const MicroKernels kMicroKernels[kKindsOfOperands];

// For a tile of up to so many rows and vectors.
PANO_INLINE MicroKernel micro_kernel(Operands kind, int rows, int vectors) {
  return kMicroKernels[kind]
      .tiles[std::min(rows, kTileRows) - 1][std::min(vectors, kTileVectors) - 1];
}

// Rounds [rows, columns] to bfloat16 in place, pairing each row with the next.
inline void round_rows_to_bf16(Block block, int rows, int columns) {
  for (int row = 0; row < rows; row += 2) {
    for (int c = 0; c < columns; c += kLanes)
      store(block.at(row / 2, c), zip_to_bf16(load(block.at(row, c)), load(block.at(row + 1, c))));
  }
}

// The same from `source`, which may be `target`, pairing each column with the next or with zero.
inline void round_columns_to_bf16(Block target, Block source, int rows, int columns) {
  if constexpr (kHasBf16) {
    for (int row = 0; row < rows; ++row) {
      for (int c = 0; c < columns; c += 2 * kLanes) {
        const int rest = columns - c - kLanes;
        const Vec low = load_some(source.at(row, c), columns - c),
                  high = rest > 0 ? load_some(source.at(row, c + kLanes), rest) : Vec{};
        store(target.at(row, c / 2), to_bf16(low, high));
      }
    }
  }
}

// The same to uint8, four columns to a word.
inline void round_columns_to_bytes(Block target, Block source, int rows, int columns, QParams q) {
  const Vec gain = splat(1 / q.scale), zero = splat(q.zero_point);
  for (int row = 0; row < rows; ++row) {
    const auto convert = [&](int c, auto read) __attribute__((always_inline)) {
      Vec values[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) values[i] = read(c + i * kLanes) * gain + zero;
      store(target.data + row * target.row + c / 4, to_bytes(values));
    };
    const float* const from = source.at(row, 0);
    int c = 0;
    for (; c + 4 * kLanes <= columns; c += 4 * kLanes)
      convert(c, [&](int k) { return load(from + k); });
    if (c < columns)
      convert(c, [&](int k) { return k < columns ? load_some(from + k, columns - k) : Vec{}; });
  }
}

// result [rows, columns] = or += left [rows, depth] times right [depth, columns].
// The result's rows are contiguous, and its and the right operand's are used up to a whole vector.
template <Operands Kind = kFloats>
void gemm(Block result, Block left, Panels right, int rows, int columns, int depth, bool accumulate,
          Prefetcher* prefetcher = nullptr) {
  const int tiles = (columns + kPanel - 1) / kPanel * ((rows + kTileRows - 1) / kTileRows);
  const int lines = prefetcher ? prefetcher->share(tiles) : 0;
  for (int j = 0; j < columns; j += kPanel, right.data += right.panel) {
    const int vectors = (columns - j + kLanes - 1) / kLanes;
    for (int i = 0; i < rows; i += kTileRows) {
      if (lines) prefetcher->advance(lines);
      micro_kernel(Kind, rows - i, vectors)(result.from(i, j), left.from(i, 0), right, depth,
                                            accumulate);
    }
  }
}

}  // namespace pano::cpu::PANO_ISA
