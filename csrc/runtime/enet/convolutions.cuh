// The convolutions inside a bottleneck. Each leaves its activated result in registers, advances
// `weights` past its own, and has a `skip` that gives the block's skip connection.
#pragma once

#include "runtime/enet/tile.cuh"

namespace pano {
namespace runtime {
namespace enet {

// 3×3 with any of ENet's dilations, 5×1 or 1×5. A group of input channels at a time, the tile and
// its halo go through shared memory, while the next group's loads are in flight.
template <int Groups, int M>
class Convolution {
 public:
  static const int kGroups = Groups, kPixels = M;

  static PANO_INLINE Fragment<Groups, M> run(const Layer& layer, const Tile<M>& tile,
                                             const Quad*& weights) {
    __shared__ Quad patch[kPatchQuads], filter[kFilterQuads];
    const int filter_quads = layer.kernel_height * layer.kernel_width * 4 * Groups;
    Prefetcher prefetcher(layer, tile);
    Fragment<Groups, M> result;
    prefetcher.fetch(layer.input, weights, filter_quads);
#pragma unroll 1
    for (int group = 0; group < Groups; ++group) {
      __syncthreads();
      prefetcher.commit(patch, filter);
      __syncthreads();
      weights += filter_quads;
      if (group + 1 < Groups)
        prefetcher.fetch(layer.input + (group + 1) * layer.height * layer.width, weights,
                         filter_quads);
      if (tile.warp_computes()) add_taps(layer, tile, patch, filter, result);
    }
    result.activate(weights);
    weights += 2 * Groups;
    return result;
  }

  static PANO_INLINE Quad skip(const Layer& layer, const Tile<M>& tile, int group, int m) {
    return load(layer.skip + tile.index(layer, group, m),
                tile.owns(m) && group < layer.skip_groups);
  }

 private:
  // Only the blocks with 32 inner channels are asymmetric, or dilated by up to 16.
  static const bool kContext = Groups == 8;
  static const int kPatchColumns = kTileColumns + (kContext ? 32 : 2);
  static const int kPatchQuads = (Tile<M>::kRows + (kContext ? 4 : 2)) * kPatchColumns;
  static const int kFilterQuads = 9 * 4 * Groups;

  class Prefetcher {
   public:
    PANO_INLINE Prefetcher(const Layer& layer, const Tile<M>& tile) {
      const int dilation = kContext ? layer.dilation : 1, reach = layer.kernel_width / 2 * dilation;
      const int end =
          min(min(tile.left + kTileColumns, layer.width - layer.trim) + reach, layer.width);
#pragma unroll
      for (int i = 0; i < kPatchLoads; ++i) {
        const int row = slot(i) / kPatchColumns, x = tile.left - reach + slot(i) % kPatchColumns;
        const int y = row_at(tile.top + row - layer.kernel_height / 2, layer.height, dilation);
        const bool needed = row < Tile<M>::kRows + layer.kernel_height - 1;
        offsets_[i] = needed && y >= 0 && x >= 0 && x < end ? y * layer.width + x : -1;
      }
    }

    PANO_INLINE void fetch(const Quad* group, const Quad* weights, int filter_quads) {
#pragma unroll
      for (int i = 0; i < kPatchLoads; ++i)
        pixels_[i] = load(group + offsets_[i], offsets_[i] >= 0);
#pragma unroll
      for (int i = 0; i < kFilterLoads; ++i)
        filter_[i] = load(weights + slot(i), slot(i) < filter_quads);
    }

    PANO_INLINE void commit(Quad* patch, Quad* filter) const {
#pragma unroll
      for (int i = 0; i < kPatchLoads; ++i) {
        if (slot(i) < kPatchQuads) patch[slot(i)] = pixels_[i];
      }
#pragma unroll
      for (int i = 0; i < kFilterLoads; ++i) {
        if (slot(i) < kFilterQuads) filter[slot(i)] = filter_[i];
      }
    }

   private:
    static const int kPatchLoads = (kPatchQuads + kBlockThreads - 1) / kBlockThreads;
    static const int kFilterLoads = (kFilterQuads + kBlockThreads - 1) / kBlockThreads;
    static PANO_INLINE int slot(int load) { return threadIdx.x + load * kBlockThreads; }

    int offsets_[kPatchLoads];  // -1 for padding
    Quad pixels_[kPatchLoads], filter_[kFilterLoads];
  };

  static PANO_INLINE void add_taps(const Layer& layer, const Tile<M>& tile, const Quad* patch,
                                   const Quad* filter, Fragment<Groups, M>& result) {
    const Quad* row = patch + tile.warp * M * kPatchColumns + tile.lane;
#pragma unroll 1
    for (int ky = 0; ky < layer.kernel_height; ++ky, row += kPatchColumns) {
      // Past the feature map's edge, the patch's next row belongs to another remainder.
      const int step = (ky - layer.kernel_height / 2) * layer.dilation;
      const Quad* tap = row;
#pragma unroll 1
      for (int kx = 0; kx < layer.kernel_width; ++kx, tap += layer.dilation, filter += 4 * Groups) {
        Quad taps[M] = {};
#pragma unroll
        for (int m = 0; m < M; ++m) {
          if (!kContext || unsigned(tile.y[m] + step) < unsigned(layer.height))
            taps[m] = tap[m * kPatchColumns];
        }
        result.add_product(taps, filter);
      }
    }
  }
};

// 2×2 with a stride of 2, so an output pixel has one input pixel, and the tap of its parities.
template <int Groups, int M>
struct TransposedConvolution {
  static const int kGroups = Groups, kPixels = M;

  static PANO_INLINE Fragment<Groups, M> run(const Layer& layer, const Tile<M>& tile,
                                             const Quad*& weights) {
    const int kTapQuads = 4 * Groups, kQuads = Groups * 4 * kTapQuads;
    __shared__ Quad filter[kQuads];
    copy_to_shared(filter, weights, kQuads);
    __syncthreads();
    Fragment<Groups, M> result;
#pragma unroll 1
    for (int group = 0; group < Groups; ++group) {
#pragma unroll
      for (int m = 0; m < M; ++m) {
        const Quad* pixel = layer.input + tile.half_index(layer, group, tile.y[m & ~1]);
        result.add_product(m, load(pixel, tile.owns(m & ~1)),
                           filter + (group * 4 + m % 2 * 2 + tile.x % 2) * kTapQuads);
      }
    }
    result.activate(weights + kQuads);
    weights += kQuads + 2 * Groups;
    return result;
  }

  // Max unpooling.
  static PANO_INLINE Quad skip(const Layer& layer, const Tile<M>& tile, int group, int m) {
    const int index = tile.half_index(layer, group, tile.y[m & ~1]);
    const bool owned = tile.owns(m & ~1);
    const int places = cuda::load_pack<1>(layer.indices + index, owned).lane[0];
    Quad value = load(layer.skip + index, owned);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((places >> 2 * i & 3) != m % 2 * 2 + tile.x % 2) value.lane[i] = 0;
    }
    return value;
  }
};

}  // namespace enet
}  // namespace runtime
}  // namespace pano
