// The forward pass. A thread owns a tile of pixels, and multiplies each chunk of samples while it
// is in cache. GEMMs bound wide layers; locating and loading corners bound the stem and DMLP.

#include <optional>

#include "cpu/sampling/deform_predictor.h"
#include "cpu/sampling/deform_sampler.h"

namespace pano::cpu::PANO_ISA {

class ForwardWorker {
 public:
  ForwardWorker(const DeformPlan& plan, const DeformTensors& tensors, const Predictor* predictor,
                const PackedMatrix& packed, const Window& window, Arena& arena)
      : plan_(plan),
        sampler_(plan, tensors, window, arena),
        samples_(plan.take_block(arena, plan.chunk_slots * plan.segment)),
        along_pixels_(plan.planar && !predictor),
        sums_(along_pixels_ ? plan.take_block(arena, plan.outputs)
                            : take_sums(arena, plan.tile_room, plan.outputs).transposed()) {
    if (!predictor) return;
    predictor_.emplace(plan, *predictor, tensors.input, arena);
    limit_ = predictor->limit;
    if (packed.weights) packed_.emplace(packed, 0, kLongestChunk, arena);
  }

  void run(const Tile& tile, const Tile& next, const PackedWeights& weights, const float* bias,
           const Epilogue& epilogue) {
    const int pixels = tile.pixels(), outputs = plan_.outputs;
    sampler_.begin(tile);
    if (predictor_) sampler_.use_predicted(predictor_->run(tile), limit_);
    for (int group = 0; group < plan_.groups; ++group) {
      if (bias && !packed_) start_from(bias + group * outputs, pixels);
      plan_.for_each_chunk(group, [&](const Chunk& chunk) {
        sampler_.sample(chunk, samples_);
        Prefetcher* prefetcher = sampler_.prepare_after(chunk, next);
        if (predictor_ && !chunk.first_depth) {
          for (int y = tile.y; y < tile.y + tile.height; ++y)
            prefetch(*prefetcher, epilogue, {tile.entry, y, tile.x, tile.width}, {0, outputs});
        }
        if (predictor_ && chunk.first_depth + chunk.depth == plan_.group_depth)
          predictor_->prefetch(*prefetcher, next);
        const bool accumulate = bias || chunk.first_depth;
        if (packed_) {
          packed_->add_chunk(sums_.transposed(), samples_.transposed(), pixels,
                             {chunk.first_depth, chunk.depth}, prefetcher);
        } else if (along_pixels_) {
          gemm(sums_, weights.rows(group, chunk.first_depth).transposed(),
               {samples_.data, samples_.row}, outputs, pixels, chunk.depth, accumulate, prefetcher);
        } else {
          gemm(sums_.transposed(), samples_.transposed(), weights.panels(chunk), pixels, outputs,
               chunk.depth, accumulate, prefetcher);
        }
      });
      only_writes(epilogue) ? tile.write(epilogue.output, sums_, Index(group) * outputs, outputs)
                            : end(tile, epilogue);
    }
  }

 private:
  void end(const Tile& tile, const Epilogue& epilogue) const {
    for (int row = 0; row < tile.height; ++row) {
      finish(epilogue, {tile.entry, tile.y + row, tile.x, tile.width}, {0, plan_.outputs},
             sums_.transposed().from(row * tile.width, 0));
    }
  }

  void start_from(const float* bias, int pixels) const {
    const Block sums = sums_;
    const int outputs = plan_.outputs;
    if (along_pixels_) {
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
  const Block samples_;
  const bool along_pixels_;  // whether the sums' vectors run so, and not along the outputs
  const Block sums_;
  std::optional<TilePredictor> predictor_;
  std::optional<PackedGemm> packed_;
  float limit_ = 0;
};

inline Index deform(const DeformGeometry& geometry, const DeformTensors& tensors,
                    const Predictor* predictor, const PackedMatrix& packed,
                    const Epilogue& epilogue, Index window_bytes, Resources resources) {
  const DeformPlan plan(geometry, resources.threads, predictor);
  // An image too large for the window goes in bands, with half of the window spare for offsets.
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
  for (int i = 0; i < plan.workers; ++i)
    workers.emplace_back(plan, tensors, predictor, packed, window, arena);
  if (!resources.workspace) return arena.used();

  if (!packed.weights) weights.pack(tensors.weight);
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
      for_each_in_runs(plan.tiles(round), plan.workers, [&](Index tile, Index next, int worker) {
        workers[worker].run(plan.tile(round, tile), plan.tile(round, next), weights,
                            tensors.bias.data ? bias : nullptr, epilogue);
      });
    }
  }
  return arena.used();
}

Index deform_forward(const DeformGeometry& geometry, const DeformTensors& tensors,
                     const View& output, Index window_bytes, Resources resources) {
  return deform(geometry, tensors, nullptr, {}, {{output, {}, {}, {}}, {}, {}}, window_bytes,
                resources);
}

Index deform_layer(const DeformGeometry& geometry, const DeformTensors& tensors,
                   const Predictor& predictor, const PackedMatrix& packed, const Epilogue& epilogue,
                   Index window_bytes, Resources resources) {
  return deform(geometry, tensors, &predictor, packed, epilogue, window_bytes, resources);
}

}  // namespace pano::cpu::PANO_ISA
