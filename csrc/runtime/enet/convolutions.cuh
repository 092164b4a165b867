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
    __shared__ Quad patch[kPatchRows][kPatchColumns], filter[kFilterQuads];
    const int filter_quads = layer.kernel_height * layer.kernel_width * 4 * Groups;
    Prefetcher prefetcher(layer, tile, filter_quads);
    Fragment<Groups, M> result;
    prefetcher.fetch(layer, 0, weights);
#pragma unroll 1
    for (int group = 0; group < Groups; ++group) {
      __syncthreads();
      prefetcher.commit(tile, patch, filter);
      __syncthreads();
      weights += filter_quads;
      if (group + 1 < Groups) prefetcher.fetch(layer, group + 1, weights);
      if (tile.warp_computes()) add_taps(layer, tile, patch, filter, result);
    }
    result.activate(weights);
    weights += 2 * Groups;
    return result;
  }

  static PANO_INLINE Quad skip(const Layer& layer, const Tile<M>& tile, int group, int m) {
    return load(layer.skip + tile.index(layer, group, m),
                tile.owns(layer, m) && group < layer.skip_groups);
  }

 private:
  // Only the blocks with 32 inner channels are dilated, by up to 16.
  static const int kPatchColumns = kTileColumns + (Groups == 8 ? 32 : 2);
  static const int kPatchRows = Tile<M>::kRows + 4, kFilterQuads = 9 * 4 * Groups;

  class Prefetcher {
   public:
    PANO_INLINE Prefetcher(const Layer& layer, const Tile<M>& tile, int filter_quads)
        : filter_quads_(filter_quads) {
      const int reach = layer.kernel_width / 2 * layer.dilation;
      const int end =
          min(min(tile.left + kTileColumns, layer.width - layer.trim) + reach, layer.width);
      x_ = tile.x - reach;
#pragma unroll
      for (int j = 0; j < 2; ++j) inside_[j] = unsigned(x_ + j * kTileColumns) < unsigned(end);
#pragma unroll
      for (int i = 0; i <= M; ++i) {
        const int row = tile.warp + i * kWarps;
        y_[i] = row < Tile<M>::kRows + layer.kernel_height - 1
                    ? row_at(tile.top + row - layer.kernel_height / 2, layer.height, layer.dilation)
                    : -1;
      }
    }

    PANO_INLINE void fetch(const Layer& layer, int group, const Quad* weights) {
#pragma unroll
      for (int i = 0; i <= M; ++i) {
        const Quad* row = layer.input + ((group * layer.height + y_[i]) * layer.width + x_);
#pragma unroll
        for (int j = 0; j < 2; ++j)
          pixels_[i][j] = load(row + j * kTileColumns, y_[i] >= 0 && inside_[j]);
      }
#pragma unroll
      for (int i = 0; i < kFilterLoads; ++i) {
        const int index = threadIdx.x + i * kBlockThreads;
        filter_[i] = load(weights + index, index < filter_quads_);
      }
    }

    PANO_INLINE void commit(const Tile<M>& tile, Quad (*patch)[kPatchColumns], Quad* filter) const {
#pragma unroll
      for (int i = 0; i <= M; ++i) {
        Quad* row = patch[tile.warp + i * kWarps];
        row[tile.lane] = pixels_[i][0];
        if (tile.lane + kTileColumns < kPatchColumns) row[tile.lane + kTileColumns] = pixels_[i][1];
      }
#pragma unroll
      for (int i = 0; i < kFilterLoads; ++i) {
        const int index = threadIdx.x + i * kBlockThreads;
        if (index < kFilterQuads) filter[index] = filter_[i];
      }
    }

   private:
    static const int kFilterLoads = (kFilterQuads + kBlockThreads - 1) / kBlockThreads;
    int filter_quads_, x_, y_[M + 1];
    bool inside_[2];
    Quad pixels_[M + 1][2], filter_[kFilterLoads];
  };

  static PANO_INLINE void add_taps(const Layer& layer, const Tile<M>& tile,
                                   const Quad (*patch)[kPatchColumns], const Quad* filter,
                                   Fragment<Groups, M>& result) {
#pragma unroll 1
    for (int ky = 0; ky < layer.kernel_height; ++ky) {
      // Past the feature map's edge, the patch's next row belongs to another remainder.
      const int step = (ky - layer.kernel_height / 2) * layer.dilation;
#pragma unroll 1
      for (int kx = 0; kx < layer.kernel_width; ++kx, filter += 4 * Groups) {
        Quad taps[M] = {};
#pragma unroll
        for (int m = 0; m < M; ++m) {
          if (Groups != 8 || unsigned(tile.y[m] + step) < unsigned(layer.height))
            taps[m] = patch[tile.warp * M + m + ky][tile.lane + kx * layer.dilation];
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
        result.add_product(m, load(pixel, tile.owns(layer, m & ~1)),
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
    const bool owned = tile.owns(layer, m & ~1);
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
