// Predicts a tile's offsets and mask in the cache, for DPE and DMLP as whole layers.
#pragma once

#include "cpu/gemm/depthwise.h"
#include "cpu/gemm/packed.h"
#include "cpu/gemm/patches.h"
#include "cpu/sampling/deform_plan.h"

namespace pano::cpu::PANO_ISA {

class TilePredictor {
 public:
  TilePredictor(const DeformPlan& plan, const Predictor& predictor, const View& input, Arena& arena)
      : plan_(plan),
        predictor_(predictor),
        input_(input),
        gemm_(predictor.weights, plan.tile_height * plan.tile_width, 192, arena),
        predicted_(
            take_sums(arena, plan.tile_height * plan.tile_width, predictor.weights.outputs)) {}

  // [offset channels and then mask channels, the tile's pixels], neither clamped nor gated.
  Block run(const Tile& tile) const {
    DeformGeometry filter = plan_;
    filter.kernel_h = filter.kernel_w = 3, filter.padding_h = filter.padding_w = 1;
    gemm_.run(predicted_, tile.pixels(), {0, predictor_.weights.outputs},
              [&](Block left, Range depths) {
                for (int row = 0, y = tile.y; row < tile.height; ++row, ++y) {
                  const Block target = left.from(row * tile.width, 0);
                  if (!predictor_.depthwise.weights) {
                    gather_patches(plan_, input_, tile.entry, y, tile.x, tile.width, depths, target,
                                   Vec{});
                    continue;
                  }
                  depthwise_row(filter, predictor_.depthwise,
                                input_rows(filter, input_, tile.entry, y, depths.first),
                                {tile.x, tile.width}, depths, target);
                }
                return left;
              });
    return predicted_.transposed();
  }

  // What `run` will read.
  void prefetch(Prefetcher& prefetcher, const Tile& tile) const {
    const int halo = predictor_.depthwise.weights ? 1 : 0;
    const int y = plan_.tap_row(tile.y, 0) - halo, x = plan_.tap_column(tile.x, 0) - halo;
    prefetcher.add(input_, input_.at(tile.entry, 0, y, x), plan_.channels,
                   (tile.height - 1) * plan_.stride_h + plan_.kernel_h + 2 * halo,
                   (tile.width - 1) * plan_.stride_w + plan_.kernel_w + 2 * halo);
  }

 private:
  const DeformPlan& plan_;
  const Predictor& predictor_;
  const View& input_;
  const PackedGemm gemm_;
  const Block predicted_;
};

}  // namespace pano::cpu::PANO_ISA
