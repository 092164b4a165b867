// What ENet's kernels share: a block's tile of pixels, and GEMMs in registers.
//
// Feature maps are float32 [C / 4, H, W, 4], so a warp moves a group of four channels of its 32
// columns as 512 contiguous bytes. A thread owns all channels of M pixels in a column, so one
// layer's results are the next one's operands without leaving its registers. Weights are broadcast
// from shared memory, at one load for 4 M FMAs.
#pragma once

#include "cuda/device.cuh"
#include "runtime/labels.cuh"

namespace pano {
namespace runtime {
namespace enet {

using cuda::Quad;

const int kTileColumns = 32, kWarps = 4, kBlockThreads = kWarps * kTileColumns;

// One launch. packing.h has the order of the weights.
struct Layer {
  int height, width;  // of the feature map that the threads own
  int trim;           // an even number of columns on each side, which no label depends on
  int tiles_across;
  int kernel_height, kernel_width, dilation;
  int groups, skip_groups;  // of the output, and of the skip connection, which zeros extend
  int classes;
  const Quad* weights;
  const float* image;
  const Quad *input, *skip;
  Quad* output;            // null if only the next block's projections read it
  Quad* projected;         // the next block's `input`
  unsigned char* indices;  // of max pooling: two bits for each channel of a group
  LabelImage labels;
};

PANO_INLINE Quad load(const Quad* source, bool predicate = true) {
  return cuda::load_pack<4>(source->lane, predicate);
}

// Tiles take the rows sorted by their remainder modulo the dilation, which makes a dilated filter's
// rows neighbours. Gives -1 outside the feature map.
PANO_INLINE int row_at(int position, int height, int dilation) {
  if (position < 0 || position >= height) return -1;
  if (dilation == 1) return position;
  const int length = height / dilation, longer = height % dilation;
  const int rest = position - longer * (length + 1);
  return rest < 0 ? position / (length + 1) + position % (length + 1) * dilation
                  : longer + rest / length + rest % length * dilation;
}

template <int M>
struct Tile {
  static const int kRows = kWarps * M;
  int lane, warp, top, left, x, y[M];
  int offset[M];  // in a group of channels; -1 for a pixel that is not computed

  PANO_INLINE explicit Tile(const Layer& layer)
      : lane(threadIdx.x % kTileColumns),
        warp(threadIdx.x / kTileColumns),
        top(blockIdx.x / layer.tiles_across * kRows),
        left(layer.trim + blockIdx.x % layer.tiles_across * kTileColumns),
        x(left + lane) {
#pragma unroll
    for (int m = 0; m < M; ++m) {
      y[m] = row_at(top + warp * M + m, layer.height, layer.dilation);
      offset[m] = y[m] >= 0 && x < layer.width - layer.trim ? y[m] * layer.width + x : -1;
    }
  }

  // A warp below the feature map only helps to fill shared memory.
  PANO_INLINE bool warp_computes() const { return y[0] >= 0; }

  PANO_INLINE bool owns(int m) const { return offset[m] >= 0; }

  PANO_INLINE int index(const Layer& layer, int group, int m) const {
    return group * (layer.height * layer.width) + offset[m];
  }

  // In a feature map of half the size.
  PANO_INLINE int half_index(const Layer& layer, int group, int row) const {
    return (group * (layer.height >> 1) + (row >> 1)) * (layer.width >> 1) + (x >> 1);
  }
};

PANO_INLINE void copy_to_shared(Quad* target, const Quad* source, int count) {
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kBlockThreads) target[i] = load(source + i);
}

PANO_INLINE Quad prelu(Quad value, const Quad slope) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (value.lane[i] < 0) value.lane[i] *= slope.lane[i];
  }
  return value;
}

// Groups of channels of M pixels, in registers.
template <int Groups, int M>
struct Fragment {
  Quad at[Groups][M];

  PANO_INLINE Fragment() : at() {}

  // Adds the product of four input channels with `weights` [4, 4 Groups], for one pixel...
  PANO_INLINE void add_product(int m, const Quad& input, const Quad* weights) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int g = 0; g < Groups; ++g) add_scaled(g, m, input.lane[k], weights[k * Groups + g]);
    }
  }

  // ...or for all.
  PANO_INLINE void add_product(const Quad (&input)[M], const Quad* weights) {
#pragma unroll
    for (int i = 0; i < 4 * Groups; ++i) {
      const Quad row = weights[i];
#pragma unroll
      for (int m = 0; m < M; ++m) add_scaled(i % Groups, m, input[m].lane[i / Groups], row);
    }
  }

  PANO_INLINE void add_scaled(int g, int m, float scale, const Quad row) {
#pragma unroll
    for (int i = 0; i < 4; ++i) at[g][m].lane[i] += scale * row.lane[i];
  }

  // From the biases and then the slopes, in global memory.
  PANO_INLINE void activate(const Quad* parameters) {
#pragma unroll
    for (int g = 0; g < Groups; ++g) {
      const Quad bias = load(parameters + g), slope = load(parameters + Groups + g);
#pragma unroll
      for (int m = 0; m < M; ++m) {
        add_scaled(g, m, 1, bias);
        at[g][m] = prelu(at[g][m], slope);
      }
    }
  }
};

template <int M>
PANO_INLINE void store_group(const Layer& layer, const Tile<M>& tile, Quad* target, int group,
                             const Quad (&values)[M]) {
#pragma unroll
  for (int m = 0; m < M; ++m) {
    if (tile.owns(m)) target[tile.index(layer, group, m)] = values[m];
  }
}

template <int Groups, int M>
PANO_INLINE void store(const Layer& layer, const Tile<M>& tile, Quad* target,
                       const Fragment<Groups, M>& values) {
#pragma unroll
  for (int g = 0; g < Groups; ++g) store_group(layer, tile, target, g, values.at[g]);
}

}  // namespace enet
}  // namespace runtime
}  // namespace pano
