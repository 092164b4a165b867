// LayerNorm over channels, between any two formats. A block owns 64 pixels, which it reads once
// from memory and twice more from the cache, so memory bandwidth bounds it.
#pragma once

#include "cuda/api.h"
#include "cuda/epilogue.cuh"
#include "cuda/operands.cuh"

namespace pano {
namespace cuda {

struct LayerNormParams {
  LayerNorm layer;
  Epilogue epilogue;
  TileGrid grid;
};

__global__ void __launch_bounds__(kThreads) layer_norm_kernel(LayerNormParams params) {
  typedef Columns<kNarrowColumns> Pixels;
  __shared__ float partials[kThreads];
  __shared__ GemmResults<kNarrowColumns> results;
  const LayerNorm& l = params.layer;
  FlatTile tile = params.grid.tile<FlatTile, kNarrowColumns>();
  const int pixel = tile.x + Pixels::column();
  const Pixels input(floats_at(l.input, tile.entry, 0, 0, pixel), l.input.stride[1], l.channels,
                     pixel < l.pixels);
  StandardizedColumns<kNarrowColumns> pixels(input, l.channels, l.epsilon, partials);
#pragma unroll 1
  for (; tile.channel < l.channels; tile.channel += kColumnGroups * kNarrowColumns) {
#pragma unroll
    for (int step = 0; step < kNarrowColumns; ++step) {
      pixels.fetch();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = step * kGemmDepth + Pixels::first_depth() + i, c = tile.channel + row;
        results.values[row][Pixels::column()] =
            pixels.value(i) * optional(l.weight, c, l.channels, 1) +
            optional(l.bias, c, l.channels, 0);
      }
    }
    __syncthreads();
    tile.finish<float>(params.epilogue, results, l.channels, 1, l.pixels);
    __syncthreads();
  }
}

}  // namespace cuda
}  // namespace pano
