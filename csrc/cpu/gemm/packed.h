// A GEMM with weights that were packed once.
#pragma once

#include "cpu/core/runtime.h"
#include "cpu/gemm/gemm.h"

namespace pano::cpu::PANO_ISA {

constexpr int kPackedPanel = 64;  // The widest, at whose multiples outputs are cut.
// Narrow panels stay in the L1 cache at a greater depth, and need fewer rows to pay for that.
constexpr int kNarrowness = kPanel < kPackedPanel ? 2 : 1, kLongestChunk = 192 * kNarrowness;

// Multiplies up to `most_rows` pixels by packed weights, a chunk of the depth at a time.
class PackedGemm {
 public:
  PackedGemm(const PackedMatrix& matrix, int most_rows, int longest_chunk, Arena& arena)
      : matrix_(matrix),
        narrowing_(matrix.operands == kBf16 ? 1
                   : matrix.left.scale      ? 2
                                            : 0),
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
  void run(Block sums, int rows, Range outputs, Fill fill, int group = 0,
           const TileEpilogue& epilogue = {}) const {
    bool started = false;
    for (int k = 0; k < matrix_.depth; k += chunk_) {
      Range depths = {k, std::min(chunk_, matrix_.depth - k)};
      prefetcher_->clear();
      Block left = fill(left_, depths);
      if (!left.data) {
        if ((started && !epilogue.output.data && !epilogue.bounds) || depths.end() < matrix_.depth)
          continue;
        left = left_, depths.count = 0;
      }
      run_chunk(sums, narrowed(left_, left, rows, depths.count), rows, outputs, depths, group,
                std::exchange(started, true),
                k + chunk_ < matrix_.depth ? TileEpilogue{} : epilogue, prefetcher_);
    }
  }

  // For a caller that cuts the depth itself, at multiples of 8. It spoils `left`.
  void add_chunk(Block sums, Block left, int rows, Range depths, Prefetcher* prefetcher) const {
    run_chunk(sums, narrowed(left, left, rows, depths.count), rows, {0, matrix_.outputs}, depths, 0,
              depths.first, {}, prefetcher);
  }

  const float* bias(int group) const { return by_output(matrix_.bias, group); }

  // A word of the left operand that stands for zeros.
  Vec padding() const {
    return Vec(BitsVec{} + (matrix_.left.scale ? 0 : matrix_.left.zero_point * 0x01010101u));
  }

 private:
  int words(int depth) const { return (depth + (1 << narrowing_) - 1) >> narrowing_; }

  Block narrowed(Block target, Block left, int rows, int depth) const {
    if (!narrowing_) return left;
    matrix_.operands == kBf16 ? round_columns_to_bf16(target, left, rows, depth)
                              : round_columns_to_bytes(target, left, rows, depth, matrix_.left);
    return target;
  }

  const float* by_output(const float* values, int group) const {
    return values ? values + Index(group) * round_up(matrix_.outputs, kPackedPanel) : nullptr;
  }

  // Of a panel's first output.
  const float* weights(Index group, int output, int component, int depth) const {
    const Index panel =
        group * blocks_of(matrix_.outputs, matrix_.panel_width) + output / matrix_.panel_width;
    const Index row =
        (panel * matrix_.components + component) * words(matrix_.depth) + words(depth);
    return matrix_.weights + row * matrix_.panel_width;
  }

  void run_chunk(Block sums, Block left, int rows, Range outputs, Range depths, int group,
                 bool accumulate, const TileEpilogue& epilogue, Prefetcher* prefetcher) const {
    const int width = matrix_.panel_width, components = matrix_.components;
    const int tiles = blocks_of(rows, kTileRows) * blocks_of(width, kPanel);
    const float* const biases = components == 1 ? bias(group) : nullptr;
    const float* const scales = by_output(matrix_.scales, group);
    const auto& panels = kMicroKernels[matrix_.operands].panels;
    PanelTask task = {};
    task.rows = rows, task.depth = words(depths.count), task.accumulate = accumulate;
    task.epilogue = epilogue, task.prefetcher = prefetcher;
    task.lines = prefetcher->share(components * blocks_of(outputs.count, width) * tiles);
    // Each tile fetches its share of the panel that comes next.
    task.ahead_step = std::min<int>(64, blocks_of(width * sizeof(float), tiles));
    const Index next_panel = Index(components) * words(matrix_.depth) * width;
    for (int m = 0; m < components; ++m) {
      task.left = left.from(m * room_, 0);
      const float* panel = weights(group, outputs.first, m, depths.first);
      for (int first = outputs.first; first < outputs.end(); first += width, panel += next_panel) {
        const float* next =
            first + width < outputs.end()  ? panel + next_panel
            : m + 1 < components           ? weights(group, outputs.first, m + 1, depths.first)
            : depths.end() < matrix_.depth ? weights(group, outputs.first, 0, depths.end())
                                           : weights(group, first, m, depths.end());
        task.ahead = reinterpret_cast<uintptr_t>(next);
        const int columns = std::min(width, outputs.end() - first);
        for (int j = 0; j < columns; j += kPanel) {
          task.result = sums.from(m * room_, first - outputs.first + j);
          if (epilogue.output.data)
            task.epilogue.output.data = epilogue.output.data + first - outputs.first + j;
          if (epilogue.residual.data)
            task.epilogue.residual.data = epilogue.residual.data + first - outputs.first + j;
          task.right = {panel + j, width}, task.bias = biases ? biases + first + j : nullptr;
          task.scales = scales ? scales + first + j : nullptr;
          panels[std::min(kTileVectors, blocks_of(columns - j, kLanes)) - 1](task);
        }
      }
    }
  }

  const PackedMatrix matrix_;
  const int narrowing_;  // log2 of the depths that are rounded into one word
  const int chunk_, room_;
  const Block left_;
  Prefetcher* prefetcher_;
};

// Room for a GEMM's accumulators.
inline Block take_sums(Arena& arena, Index rows, int outputs) {
  return {arena.take(rows * spread_row(outputs)), spread_row(outputs), 1};
}

}  // namespace pano::cpu::PANO_ISA
