// Launches the layers of a transformer block.
#include "cuda/attention.cuh"
#include "cuda/feed_forward.cuh"
#include "cuda/launch.h"
#include "cuda/layer_norm.cuh"

namespace pano {
namespace cuda {
namespace {

AttentionParams params_for(const Attention& layer) {
  AttentionParams params = {};
  params.layer = layer;
  params.key_steps = unsigned(ceil_div(layer.depth, kGemmDepth));
  params.key_tiles = unsigned(ceil_div(layer.keys, kTileKeys));
  params.slices = unsigned(ceil_div(layer.values, kSliceValues));
  params.query_tiles = unsigned(ceil_div(layer.queries, kBlockQueries));
  return params;
}

Index all_slices(const AttentionParams& params) {
  return params.layer.batch * params.layer.heads * params.slices;
}

Index packed_steps(const AttentionParams& params) {
  return all_slices(params) * params.key_tiles * (params.key_steps + kValueSteps);
}

}  // namespace

// One step past the last is fetched.
Index attention_workspace_floats(const Attention& layer) {
  return (packed_steps(params_for(layer)) + 1) * kStepFloats;
}

void attention(const Attention& layer, const Epilogue& epilogue, Address<float> workspace,
               Queue queue) {
  AttentionParams params = params_for(layer);
  params.epilogue = epilogue;
  params.packed = workspace.data;
  launch("attention_pack", attention_pack_kernel, packed_steps(params), params, queue);
  launch("attention", attention_kernel, all_slices(params) * params.query_tiles, params, queue);
}

void feed_forward(const FeedForward& layer, const Epilogue& epilogue, Queue queue) {
  TileGrid grid = tile_grid<FeedForwardTile>(layer.height, layer.width);
  const bool wide = layer.outputs > kColumnGroups * kNarrowColumns;
  grid.output_blocks = unsigned(ceil_div(layer.outputs, kColumnGroups * kWideColumns));
  launch("feed_forward",
         wide ? feed_forward_kernel<kWideColumns> : feed_forward_kernel<kNarrowColumns>,
         layer.batch * grid.tiles_down * grid.tiles_across * grid.output_blocks,
         FeedForwardParams{layer, epilogue, grid}, queue);
}

void layer_norm(const LayerNorm& layer, const Epilogue& epilogue, Queue queue) {
  const TileGrid grid = tile_grid<FlatTile>(1, layer.pixels);
  launch("layer_norm", layer_norm_kernel, layer.batch * grid.tiles_across,
         LayerNormParams{layer, epilogue, grid}, queue);
}

}  // namespace cuda
}  // namespace pano
