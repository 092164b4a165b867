#include "cuda/deform.cuh"

#include <algorithm>

#include "cuda/deform_planes.cuh"
#include "cuda/launch.h"

namespace pano {
namespace cuda {
namespace {

typedef void (*DeformKernel)(DeformParams);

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

DeformParams params_for(const DeformTile& tile) {
  const DeformGeometry& g = tile.geometry;
  DeformParams params = {};
  params.tile = tile;
  const int segments = g.channels / tile.segment;
  params.segments_per_group = segments / g.groups;
  params.segments_per_offset = segments / g.offset_groups;
  const Index plane = Index(g.height) * g.width;
  params.pixel_step = tile.planar ? 1 : segments * tile.padded_segment;
  params.segment_step = tile.planar ? plane : tile.padded_segment;
  params.entry_step = plane * segments * tile.padded_segment;
  params.row_step = tile.planar ? 1 : Index(g.groups) * tile.group_columns;
  params.column_step = tile.planar ? g.batch * g.out_height * g.out_width : 1;
  return params;
}

template <class Shape>
void run_by_planes(const char* name, DeformKernel kernel, const DeformTile& tile, Queue queue) {
  const DeformGeometry& g = tile.geometry;
  DeformParams params = params_for(tile);
  params.slot_blocks = int(ceil_div(g.channels, Shape::kPlanes));
  params.tiles_across = int(ceil_div(g.out_width, Shape::kWidth));
  params.tiles_down = int(ceil_div(g.out_height, Shape::kHeight));
  launch(name, kernel, g.batch * params.tiles_down * params.tiles_across * params.slot_blocks,
         params, queue);
}

void run(const DeformTile& tile, const DeformTileGradients* gradients, Queue queue) {
  const DeformGeometry& g = tile.geometry;
  DeformParams params = params_for(tile);
  if (gradients) params.gradients = *gradients;

  // ScalarLanes atomic adds coalesce only if neighbouring threads take neighbouring channels.
  const bool single_adds = gradients && gradients->input && !gradients->vector_atomics;
  const int lanes = tile.padded_segment % 4 || single_adds ? 1 : 4;
  const int vectors = tile.padded_segment / lanes;
  params.team_bits = std::min(__builtin_ctz(vectors), lanes == 1 ? 5 : 3);

  const int slots = g.offset_groups * g.kernel_h * g.kernel_w;
  const int slot_channels = tile.padded_segment * params.segments_per_offset;
  params.slot_blocks = int(ceil_div(slots, std::max(1, std::min(kMaxSlots, 640 / slot_channels))));
  params.block_slots = int(ceil_div(slots, params.slot_blocks));
  params.slots_reciprocal = unsigned(ceil_div(1 << 16, params.block_slots));
  params.tiles_across = int(ceil_div(g.out_width, kTileWidth));
  params.tiles_down = int(ceil_div(g.out_height, kTileHeight));

  const bool scatter = gradients != nullptr, narrow = slot_channels == lanes;
  launch(scatter ? "deform_scatter" : "deform_sample",
         lanes == 1 ? kernel_for<1>(tile.input.dtype, scatter, narrow)
                    : kernel_for<4>(tile.input.dtype, scatter, narrow),
         g.batch * params.tiles_down * params.tiles_across * params.slot_blocks, params, queue);
}

}  // namespace

void deform_sample(const DeformTile& tile, Queue queue) {
  const DeformGeometry& g = tile.geometry;
  const DType dtype = tile.input.dtype;
  const bool mlp = g.offset_groups == g.channels && g.kernel_h * g.kernel_w == 1 &&
                   g.stride_h == 1 && g.stride_w == 1;
  if (mlp && tile.planar) {
    run_by_planes<PlanarWindow>("dmlp_sample_planar",
                                PANO_FOR_DTYPE(dmlp_sample_planar_kernel, dtype), tile, queue);
  } else if (mlp && g.channels % 4 == 0) {
    run_by_planes<InterleavedWindow>("dmlp_sample_interleaved",
                                     PANO_FOR_DTYPE(dmlp_sample_interleaved_kernel, dtype), tile,
                                     queue);
  } else {
    run(tile, nullptr, queue);
  }
}

void deform_scatter(const DeformTile& tile, const DeformTileGradients& gradients, Queue queue) {
  run(tile, &gradients, queue);
}

}  // namespace cuda
}  // namespace pano
