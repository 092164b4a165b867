#include "cuda/deform_conv.cuh"

#include "cuda/launch.h"

namespace pano {
namespace cuda {
namespace {

Index image_values(const DeformGeometry& g) { return Index(g.height) * g.width * g.channels; }

bool samples_quads(const DeformGeometry& g) {
  return g.channels / g.groups % 4 == 0 && g.channels / g.offset_groups % 4 == 0 &&
         image_values(g) < kMaxValues;
}

}  // namespace

Index deform_conv_workspace_floats(const DeformConv& layer) {
  const bool in_place =
      layer.input.stride[1] == 1 && reinterpret_cast<size_t>(layer.input.data) % sizeof(Quad) == 0;
  const DeformGeometry& g = layer.geometry;
  return samples_quads(g) && !in_place ? g.batch * image_values(g) : 0;
}

void deform_conv(const DeformConv& layer, const Epilogue& epilogue, Address<float> workspace,
                 Queue queue) {
  const DeformGeometry& g = layer.geometry;
  DeformConvParams params = {};
  params.layer = layer;
  params.epilogue = epilogue;
  if (deform_conv_workspace_floats(layer)) {
    View source = layer.input;
    source.stride[2] = source.stride[3];
    params.layer.input = {workspace.data, kFloat32, {image_values(g), 1, g.channels, 0}};
    copy_channels(
        {params.layer.input, source, g.batch, Index(g.height) * g.width, 1, g.channels, g.channels},
        queue);
  }
  params.order = tap_order(g.channels / g.groups, g.kernel_w);
  params.offset_channels = g.channels / g.offset_groups;
  params.inverse_offset_channels = 1.0f / params.offset_channels;
  params.group_outputs = g.out_channels / g.groups;
  params.grid = tile_grid<DeformConvTile>(g.out_height, g.out_width);

  const Index tiles = g.batch * params.grid.tiles_down * params.grid.tiles_across;
  const Index wide_blocks = ceil_div(params.group_outputs, kColumnGroups * kWideColumns);
  const Index narrow_blocks = ceil_div(params.group_outputs, kColumnGroups * kNarrowColumns);
  const bool wide =
      samples_quads(g) && narrow_blocks > 1 && tiles * g.groups * wide_blocks >= kBlocksToFill;
  params.group_blocks = unsigned(wide ? wide_blocks : narrow_blocks);
  params.grid.output_blocks = params.group_blocks * g.groups;
  launch("deform_conv",
         wide               ? deform_conv_kernel<QuadSamples, kWideColumns>
         : samples_quads(g) ? deform_conv_kernel<QuadSamples, kNarrowColumns>
                            : deform_conv_kernel<SingleSamples, kNarrowColumns>,
         tiles * params.grid.output_blocks, params, queue);
}

}  // namespace cuda
}  // namespace pano
