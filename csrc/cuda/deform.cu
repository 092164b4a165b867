#include "cuda/deform.cuh"

#include <algorithm>

#include "cuda/launch.h"

namespace pano {
namespace cuda {
namespace {

typedef void (*DeformKernel)(DeformWork);

template <class T, int N>
DeformKernel kernel_for(bool scatter) {
  return scatter ? deform_scatter_kernel<T, N> : deform_sample_kernel<T, N>;
}

template <int N>
DeformKernel kernel_for(DType dtype, bool scatter) {
  if (dtype == kFloat32) return kernel_for<float, N>(scatter);
  return dtype == kFloat16 ? kernel_for<Float16, N>(scatter) : kernel_for<BFloat16, N>(scatter);
}

void run(const DeformTile& tile, const DeformTileGradients* gradients, Queue queue) {
  const DeformGeometry& g = tile.geometry;
  DeformWork work = {};
  work.tile = tile;
  if (gradients) work.gradients = *gradients;
  work.segments = g.channels / tile.segment;
  work.segments_per_group = work.segments / g.groups;
  work.segments_per_offset = work.segments / g.offset_groups;

  // Single atomic adds coalesce only if neighbouring threads take neighbouring channels.
  const bool single_adds = gradients && gradients->input && !gradients->vector_atomics;
  const int lanes = tile.padded_segment % 4 || single_adds ? 1 : 4;
  const int vectors = tile.padded_segment / lanes;
  work.team = std::min(vectors & -vectors, lanes == 1 ? 32 : 8);

  const int slots = g.offset_groups * g.kernel_h * g.kernel_w;
  const int slot_channels = tile.padded_segment * work.segments_per_offset;
  work.slot_blocks = int(blocks_of(slots, std::max(1, std::min(kMostSlots, 192 / slot_channels))));
  work.block_slots = int(blocks_of(slots, work.slot_blocks));
  work.tiles_across = int(blocks_of(g.out_width, kTileWidth));
  work.tiles_down = int(blocks_of(g.out_height, kTileHeight));

  const bool scatter = gradients != nullptr;
  launch(scatter ? "deform_scatter" : "deform_sample",
         lanes == 1 ? kernel_for<1>(tile.input.dtype, scatter)
                    : kernel_for<4>(tile.input.dtype, scatter),
         g.batch * work.tiles_down * work.tiles_across * work.slot_blocks, work, queue);
}

}  // namespace

void deform_sample(const DeformTile& tile, Queue queue) { run(tile, nullptr, queue); }

void deform_scatter(const DeformTile& tile, const DeformTileGradients& gradients, Queue queue) {
  run(tile, &gradients, queue);
}

}  // namespace cuda
}  // namespace pano
