#include "cuda/deform.cuh"

#include <algorithm>

#include "cuda/launch.h"

namespace pano {
namespace cuda {
namespace {

typedef void (*DeformKernel)(DeformWork);

template <class T, int N>
DeformKernel kernel_for(bool scatter, bool narrow) {
  if (scatter)
    return narrow ? deform_scatter_kernel<T, N, true> : deform_scatter_kernel<T, N, false>;
  return narrow ? deform_sample_kernel<T, N, true> : deform_sample_kernel<T, N, false>;
}

template <int N>
DeformKernel kernel_for(DType dtype, bool scatter, bool narrow) {
  if (dtype == kFloat32) return kernel_for<float, N>(scatter, narrow);
  if (dtype == kFloat16) return kernel_for<Float16, N>(scatter, narrow);
  return kernel_for<BFloat16, N>(scatter, narrow);
}

void run(const DeformTile& tile, const DeformTileGradients* gradients, Queue queue) {
  const DeformGeometry& g = tile.geometry;
  DeformWork work = {};
  work.tile = tile;
  if (gradients) work.gradients = *gradients;
  const int segments = g.channels / tile.segment;
  work.segments_per_group = segments / g.groups;
  work.segments_per_offset = segments / g.offset_groups;
  const Index plane = Index(g.height) * g.width;
  work.pixel_step = tile.planar ? 1 : segments * tile.padded_segment;
  work.segment_step = tile.planar ? plane : tile.padded_segment;
  work.entry_step = plane * segments * tile.padded_segment;
  work.row_step = tile.planar ? 1 : Index(g.groups) * tile.group_columns;
  work.column_step = tile.planar ? g.batch * g.out_height * g.out_width : 1;

  // Single atomic adds coalesce only if neighbouring threads take neighbouring channels.
  const bool single_adds = gradients && gradients->input && !gradients->vector_atomics;
  const int lanes = tile.padded_segment % 4 || single_adds ? 1 : 4;
  const int vectors = tile.padded_segment / lanes;
  work.team_bits = std::min(__builtin_ctz(vectors), lanes == 1 ? 5 : 3);

  const int slots = g.offset_groups * g.kernel_h * g.kernel_w;
  const int slot_channels = tile.padded_segment * work.segments_per_offset;
  work.slot_blocks = int(blocks_of(slots, std::max(1, std::min(kMostSlots, 640 / slot_channels))));
  work.block_slots = int(blocks_of(slots, work.slot_blocks));
  work.slots_reciprocal = unsigned(blocks_of(1 << 16, work.block_slots));
  work.tiles_across = int(blocks_of(g.out_width, kTileWidth));
  work.tiles_down = int(blocks_of(g.out_height, kTileHeight));

  const bool scatter = gradients != nullptr, narrow = slot_channels == lanes;
  launch(scatter ? "deform_scatter" : "deform_sample",
         lanes == 1 ? kernel_for<1>(tile.input.dtype, scatter, narrow)
                    : kernel_for<4>(tile.input.dtype, scatter, narrow),
         g.batch * work.tiles_down * work.tiles_across * work.slot_blocks, work, queue);
}

}  // namespace

void deform_sample(const DeformTile& tile, Queue queue) { run(tile, nullptr, queue); }

void deform_scatter(const DeformTile& tile, const DeformTileGradients& gradients, Queue queue) {
  run(tile, &gradients, queue);
}

}  // namespace cuda
}  // namespace pano
