// A GEMM with weights that were packed once.
#pragma once

#include "cpu/core/runtime.h"
#include "cpu/gemm/gemm.h"

namespace pano::cpu::PANO_ISA {

constexpr int kPackedPanel = 64;  // as in ops/fused/packing.py

// Multiplies up to `most_rows` pixels by packed weights, a chunk of the depth at a time.
class PackedGemm {
 public:
  PackedGemm(const PackedMatrix& matrix, int most_rows, int longest_chunk, Arena& arena)
      : matrix_(matrix),
        chunk_(
            round_up(blocks_of(matrix.depth, blocks_of(matrix.depth, longest_chunk)), 2 * kLanes)),
        room_(most_rows),
        left_{arena.take(Index(matrix.components) * most_rows * spread_row(chunk_ + 1)),
              spread_row(chunk_ + 1), 1},
        prefetcher_(arena.take<Prefetcher>(1)) {}

  int chunk() const { return chunk_; }
  Prefetcher& prefetcher() const { return *prefetcher_; }

  // fill(left, depths) gives a chunk of the pixels, in `left` or wherever they lie, or a null block
  // for one that is all padding. It may add to the prefetcher. Components lie `most_rows` rows
  // apart. Winograd's components get no bias.
  template <class Fill>
  void run(Block sums, int rows, Range outputs, Fill fill, int group = 0) const {
    bool started = false;
    for (int k = 0; k < matrix_.depth; k += chunk_) {
      Range depths = {k, std::min(chunk_, matrix_.depth - k)};
      prefetcher_->clear();
      Block left = fill(left_, depths);
      if (!left.data) {
        if (started || depths.end() < matrix_.depth) continue;
        left = left_, depths.count = 0;
      }
      if (matrix_.bf16) round_columns_to_bf16(left_, left, rows, depths.count), left = left_;
      run_chunk(sums, left, rows, outputs, depths, group, std::exchange(started, true));
    }
  }

  const float* bias(int group) const {
    return matrix_.bias ? matrix_.bias + Index(group) * round_up(matrix_.outputs, kPackedPanel)
                        : nullptr;
  }

 private:
  int words(int depth) const { return matrix_.bf16 ? (depth + 1) / 2 : depth; }

  // Of a panel's first output.
  const float* weights(Index group, int output, int component, int depth) const {
    const Index panel = group * blocks_of(matrix_.outputs, kPackedPanel) + output / kPackedPanel;
    const Index row =
        (panel * matrix_.components + component) * words(matrix_.depth) + words(depth);
    return matrix_.weights + row * matrix_.panel_width;
  }

  void run_chunk(Block sums, Block left, int rows, Range outputs, Range depths, int group,
                 bool accumulate) const {
    const int depth = words(depths.count), width = matrix_.panel_width;
    const int tiles = blocks_of(rows, kTileRows) * blocks_of(width, kPanel);
    const int lines =
        prefetcher_->share(matrix_.components * blocks_of(outputs.count, kPackedPanel) * tiles);
    const Operands kind = matrix_.bf16 ? kPackedBf16 : kPacked;
    const float* const biases = matrix_.components == 1 ? bias(group) : nullptr;
    for (int m = 0; m < matrix_.components; ++m) {
      for (int first = outputs.first; first < outputs.end(); first += kPackedPanel) {
        // Each tile fetches its share of the panel that comes next.
        const float* next =
            first + kPackedPanel < outputs.end()
                ? weights(group, first + kPackedPanel, m, depths.first)
            : m + 1 < matrix_.components   ? weights(group, outputs.first, m + 1, depths.first)
            : depths.end() < matrix_.depth ? weights(group, outputs.first, 0, depths.end())
                                           : weights(group, first, m, depths.end());
        Packed packed = {nullptr, reinterpret_cast<uintptr_t>(next),
                         std::min<int>(64, blocks_of(width * sizeof(float), tiles))};
        const int columns = std::min(kPackedPanel, outputs.end() - first);
        for (int j = 0; j < columns; j += kPanel) {
          packed.bias = biases ? biases + first + j : nullptr;
          const Panels right = {weights(group, first, m, depths.first) + j, width};
          for (int i = 0; i < rows; i += kTileRows, packed.ahead += depth * packed.ahead_step) {
            if (lines) prefetcher_->advance(lines);
            micro_kernel(kind, rows - i, blocks_of(columns - j, kLanes))(
                sums.from(m * room_ + i, first - outputs.first + j), left.from(m * room_ + i, 0),
                right, depth, accumulate, packed);
          }
        }
      }
    }
  }

  const PackedMatrix matrix_;
  const int chunk_, room_;
  const Block left_;
  Prefetcher* prefetcher_;
};

// Room for a GEMM's accumulators.
inline Block take_sums(Arena& arena, Index rows, int outputs) {
  return {arena.take(rows * spread_row(outputs)), spread_row(outputs), 1};
}

}  // namespace pano::cpu::PANO_ISA
