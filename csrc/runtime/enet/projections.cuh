// What follows a block's output, while each of its groups is still in registers: its store, and the
// next block's projection to fewer channels.
#pragma once

#include "runtime/enet/tile.cuh"

namespace pano {
namespace runtime {
namespace enet {

// A 1×1 convolution.
template <int Groups, int M>
struct Projection {
  static const int kGroups = Groups, kTaps = 1;
  Fragment<Groups, M> sums;

  PANO_INLINE void add(const Layer& layer, const Tile<M>& tile, int group, const Quad (&values)[M],
                       const Quad* weights) {
    if (layer.output) store_group(layer, tile, layer.output, group, values);
    sums.add_product(values, weights);
  }

  PANO_INLINE void finish(const Layer& layer, const Tile<M>& tile, const Quad* parameters) {
    sums.activate(parameters);
    store(layer, tile, layer.projected, sums);
  }
};

// The last block has none.
template <int M>
struct Projection<0, M> {
  static const int kGroups = 0, kTaps = 1;

  PANO_INLINE void add(const Layer& layer, const Tile<M>& tile, int group, const Quad (&values)[M],
                       const Quad*) {
    store_group(layer, tile, layer.output, group, values);
  }

  PANO_INLINE void finish(const Layer&, const Tile<M>&, const Quad*) {}
};

// Before a block that halves the size: max pooling and a convolution, both 2×2 with a stride of 2,
// so the full-size output is never stored. Two neighbouring threads trade pixels, and the even one
// takes their upper window.
template <int Groups>
struct PooledProjection {
  static const int kGroups = Groups, kTaps = 4;
  Fragment<Groups, 1> sums;

  PANO_INLINE void add(const Layer& layer, const Tile<4>& tile, int group, const Quad (&values)[4],
                       const Quad* weights) {
    const bool odd = tile.lane % 2;
    Quad window[4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float upper = values[i / 4].lane[i % 4], lower = values[2 + i / 4].lane[i % 4];
      const float other = __shfl_xor_sync(~0u, odd ? upper : lower, 1);
      window[i / 4 * 2].lane[i % 4] = odd ? other : upper;
      window[i / 4 * 2 + 1].lane[i % 4] = odd ? lower : other;
    }
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) sums.add_product(0, window[tap], weights + tap * 4 * Groups);

    Quad pooled = window[0];
    int places = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int place = 0;  // The first of equal values, as in torch.
#pragma unroll
      for (int tap = 1; tap < 4; ++tap) {
        if (window[tap].lane[i] > pooled.lane[i]) pooled.lane[i] = window[tap].lane[i], place = tap;
      }
      places |= place << 2 * i;
    }
    const int index = window_index(layer, tile, group);
    if (index >= 0) layer.output[index] = pooled, layer.indices[index] = places;
  }

  PANO_INLINE void finish(const Layer& layer, const Tile<4>& tile, const Quad* parameters) {
    sums.activate(parameters);
#pragma unroll
    for (int g = 0; g < Groups; ++g) {
      const int index = window_index(layer, tile, g);
      if (index >= 0) layer.projected[index] = sums.at[g][0];
    }
  }

  // -1 outside the feature map.
  static PANO_INLINE int window_index(const Layer& layer, const Tile<4>& tile, int group) {
    const bool odd = tile.lane % 2, owned = odd ? tile.owns(2) : tile.owns(0);
    return owned ? tile.half_index(layer, group, odd ? tile.y[2] : tile.y[0]) : -1;
  }
};

}  // namespace enet
}  // namespace runtime
}  // namespace pano
