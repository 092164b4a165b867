#include "cuda/deform_layer.cuh"

#include "cuda/launch.h"

namespace pano {
namespace cuda {
namespace {

typedef void (*LayerKernel)(DeformLayerParams);

int round_up(int size, int multiple) { return int(ceil_div(size, multiple)) * multiple; }

DeformPacking packing_for(const DeformFilter& filter) {
  const int taps = filter.side * filter.side, slots = filter.mlp ? filter.channels : taps;
  const bool few_taps = 3 * taps <= kColumnGroups * kFewTapColumns;
  DeformPacking p = {};
  p.channels = round_up(filter.channels, 4);
  const int pass_columns = kColumnGroups * (filter.mlp ? kMlpColumns
                                            : few_taps ? kFewTapColumns
                                                       : kManyTapColumns);
  // The last step may be partial, and one more is fetched.
  const Index rows = 1 + Index(taps) * p.channels + 2 * kGemmDepth;
  p.predictor = {0, rows * pass_columns, pass_columns};
  p.weight = {ceil_div(slots, pass_columns / 3) * p.predictor.panel_floats, rows * kPanelOutputs,
              kPanelOutputs};
  p.depthwise = p.weight.start + ceil_div(filter.outputs, kPanelOutputs) * p.weight.panel_floats;
  p.floats = p.depthwise + (filter.mlp ? 9 * p.channels : 0);
  return p;
}

bool reads_in_place(const DeformLayer& layer) {
  const View& input = layer.input;
  const Index step = input.stride[2];
  // A step of 0 would lose the sign that marks a pixel in the padding.
  const bool steps_fit =
      step > 0 && step <= 0x7fffffff && step * layer.height * layer.width < kMaxValues;
  return layer.filter.channels % 4 == 0 && input.stride[1] == 1 && input.stride[0] % 4 == 0 &&
         step % 4 == 0 && steps_fit &&
         reinterpret_cast<size_t>(input.data) % (4 * bytes_of(input.dtype)) == 0;
}

// The input as the kernels read it: itself, or a copy in the workspace.
View channels_last(const DeformLayer& layer, int channels, float* workspace, Queue queue) {
  if (reads_in_place(layer)) return layer.input;
  const Index pixels = Index(layer.height) * layer.width;
  if (pixels * channels >= kMaxValues)
    throw std::length_error("deform_layer: an image must have fewer than 2^33 values");
  const View target = {workspace, layer.input.dtype, {pixels * channels, 1, channels, 0}};
  const ChannelCopy copy = {target, layer.input, layer.batch,          pixels,
                            1,      channels,    layer.filter.channels};
  copy_channels(copy, queue);
  return target;
}

DeformGeometry geometry_of(const DeformLayer& layer) {
  const DeformFilter& filter = layer.filter;
  DeformGeometry g = {};
  g.batch = layer.batch, g.channels = filter.channels, g.out_channels = filter.outputs;
  g.height = layer.height, g.out_height = layer.out_side(layer.height);
  g.width = layer.width, g.out_width = layer.out_side(layer.width);
  g.kernel_h = g.kernel_w = filter.side;
  g.stride_h = g.stride_w = layer.stride;
  g.padding_h = g.padding_w = filter.side / 2;
  g.dilation_h = g.dilation_w = g.groups = 1;
  g.offset_groups = filter.mlp ? filter.channels : 1;
  g.wrap = layer.wrap;
  return g;
}

template <int M, int N>
LayerKernel dpe_for(DType dtype) {
  return dtype == kFloat32   ? dpe_kernel<float, M, N>
         : dtype == kFloat16 ? dpe_kernel<Float16, M, N>
                             : dpe_kernel<BFloat16, M, N>;
}

}  // namespace

Index deform_layer_packed_floats(const DeformFilter& filter) { return packing_for(filter).floats; }

void deform_layer_pack(const DeformFilter& filter, const DeformWeights& weights,
                       Address<float> packed, Queue queue) {
  const DeformPackParams params = {filter, weights, packing_for(filter), packed.data};
  launch("deform_layer_pack", deform_pack_kernel, ceil_div(params.packing.floats, kThreads), params,
         queue);
}

Index deform_layer_workspace_floats(const DeformLayer& layer) {
  if (reads_in_place(layer)) return 0;
  return layer.batch * layer.height * layer.width * (packing_for(layer.filter).channels / 4) *
         bytes_of(layer.input.dtype);
}

void deform_layer(const DeformLayer& layer, Address<float> packed, const Epilogue& epilogue,
                  Address<float> workspace, Queue queue) {
  DeformLayerParams params = {};
  const DeformGeometry& g = params.geometry = geometry_of(layer);
  params.packing = packing_for(layer.filter);
  const View input = channels_last(layer, params.packing.channels, workspace.data, queue);
  params.input = input.data;
  params.entry_step = input.stride[0], params.pixel_quads = int(input.stride[2] / 4);
  params.packed = packed.data;
  params.order = tap_order(params.packing.channels, layer.filter.side);
  params.offset_limit = layer.offset_limit;
  params.epilogue = epilogue;

  const bool mlp = layer.filter.mlp;
  params.grid = mlp ? tile_grid<DmlpTile>(g.out_height, g.out_width)
                    : tile_grid<DpeTile>(g.out_height, g.out_width);
  const Index tiles = g.batch * params.grid.tiles_down * params.grid.tiles_across;
  const bool few_taps = params.packing.predictor.panel_width == kColumnGroups * kFewTapColumns;
  const bool wide = mlp || (few_taps && g.out_channels > kColumnGroups * kNarrowColumns &&
                            tiles * ceil_div(g.out_channels, kPanelOutputs) >= kBlocksToFill);
  params.grid.output_blocks =
      unsigned(ceil_div(g.out_channels, kColumnGroups * (wide ? kWideColumns : kNarrowColumns)));
  launch(mlp ? "dmlp" : "dpe",
         mlp        ? PANO_FOR_DTYPE(dmlp_kernel, input.dtype)
         : wide     ? dpe_for<kFewTapColumns, kWideColumns>(input.dtype)
         : few_taps ? dpe_for<kFewTapColumns, kNarrowColumns>(input.dtype)
                    : dpe_for<kManyTapColumns, kNarrowColumns>(input.dtype),
         tiles * params.grid.output_blocks, params, queue);
}

}  // namespace cuda
}  // namespace pano
