// The forward pass. A thread owns a tile of pixels, and multiplies each chunk of samples while it
// is in cache. Products bound wide layers; locating and loading corners bound the stem and DMLP.
#pragma once

#include "cpu/deform_sampler.h"

namespace pano::cpu::PANO_ISA {

class ForwardWorker {
 public:
  ForwardWorker(const DeformPlan& plan, const DeformTensors& tensors, const Window& window,
                Arena& arena)
      : plan_(plan),
        sampler_(plan, tensors, window, arena),
        samples_(plan.take_block(arena, plan.chunk_slots * plan.segment)),
        sums_(plan.take_block(arena, plan.outputs)) {}

  void run(const Tile& tile, const Tile& next, const PackedWeights& weights, const float* bias,
           const View& output) {
    const int pixels = tile.pixels(), outputs = plan_.outputs;
    sampler_.begin(tile);
    for (int group = 0; group < plan_.groups; ++group) {
      if (bias) start_from(bias + group * outputs, pixels);
      plan_.for_each_chunk(group, [&](const Chunk& chunk) {
        sampler_.sample(chunk, samples_);
        Lookahead* lookahead = sampler_.prepare_after(chunk, next);
        const bool accumulate = bias || chunk.first_depth;
        if (plan_.planar) {
          multiply(sums_, weights.rows(group, chunk.first_depth).transposed(),
                   {samples_.data, samples_.row}, outputs, pixels, chunk.depth, accumulate,
                   lookahead);
        } else {
          multiply(sums_.transposed(), samples_.transposed(), weights.panels(chunk), pixels,
                   outputs, chunk.depth, accumulate, lookahead);
        }
      });
      tile.write(output, sums_, Index(group) * outputs, outputs);
    }
  }

 private:
  void start_from(const float* bias, int pixels) const {
    const Block sums = sums_;
    const int outputs = plan_.outputs;
    if (plan_.planar) {
      for (int o = 0; o < outputs; ++o) {
        const Vec value = splat(bias[o]);
        for (int p = 0; p < pixels; p += kLanes) store(sums.at(o, p), value);
      }
    } else {
      for (int p = 0; p < pixels; ++p) {
        for (int o = 0; o < outputs; o += kLanes) store(sums.at(o, p), load(bias + o));
      }
    }
  }

  const DeformPlan& plan_;
  Sampler sampler_;
  Block samples_, sums_;
};

inline Index deform_forward(const DeformGeometry& geometry, const DeformTensors& tensors,
                            const View& output, Index window_bytes, Resources resources) {
  const DeformPlan plan(geometry, resources.threads);
  // A picture too large for the window goes in bands, with half of the window spare for offsets.
  const int span = plan.dilation_h * (plan.kernel_h - 1) + 2;
  const Index fitting = std::max<Index>(window_bytes / Window::row_bytes(plan), span);
  const int window_rows = int(std::min<Index>(fitting, plan.height));
  const int band = window_rows == plan.height
                       ? plan.out_height
                       : std::max(window_rows / 2 - span, 0) / plan.stride_h + 1;
  const Index entries = entries_per_round(plan, window_bytes);

  Arena arena(resources.workspace);
  Window window(plan, arena, entries * window_rows);
  PackedWeights weights(plan, arena);
  float* bias = arena.take(plan.out_channels + kLanes);
  std::vector<ForwardWorker> workers;
  for (int i = 0; i < plan.workers; ++i) workers.emplace_back(plan, tensors, window, arena);
  if (!resources.workspace) return arena.used();

  weights.pack(tensors.weight);
  if (tensors.bias.data) {
    std::fill_n(bias + plan.out_channels, kLanes, 0.0f);
    Slice{tensors.bias, 0, 0, tensors.bias.stride[0]}.read({bias, 0, 1}, 1, plan.out_channels);
  }
  for (Index entry = 0; entry < plan.batch; entry += entries) {
    for (int y = 0; y < plan.out_height; y += band) {
      const Round round = {entry, std::min(entries, plan.batch - entry), y,
                           std::min(band, plan.out_height - y)};
      const int spare = window_rows - ((round.height - 1) * plan.stride_h + span);
      const int first_row =
          std::clamp(plan.tap_row(y, 0) - spare / 2, 0, plan.height - window_rows);
      window.cover(round, first_row, window_rows);
      window.pack(tensors.input);
      const Index tiles = plan.tiles(round), run = blocks_of(tiles, 32 * plan.workers);
      for_each_item(blocks_of(tiles, run), plan.workers, [&](Index item, int worker) {
        for (Index tile = item * run; tile < std::min(tiles, (item + 1) * run); ++tile) {
          workers[worker].run(plan.tile(round, tile),
                              plan.tile(round, std::min(tile + 1, tiles - 1)), weights,
                              tensors.bias.data ? bias : nullptr, output);
        }
      });
    }
  }
  return arena.used();
}

}  // namespace pano::cpu::PANO_ISA
