// ENet in one launch for each bottleneck. On a DRIVE PX2 it is bound by memory traffic.
//
// A launch ends with the next block's projection, rather than starting with its own. So a wide
// feature map is written once and read once, without a halo: only the narrow one between launches
// has a halo, and no pixel is computed twice.
#pragma once

#include "runtime/enet/convolutions.cuh"
#include "runtime/enet/projections.cuh"

namespace pano {
namespace runtime {
namespace enet {

const int kBlocks = 3;  // on a multiprocessor, which leaves a thread 168 registers
const int kStemGroups = 4, kStemPixels = 4, kClassifierPixels = 2;

// The initial block: a 3×3 convolution to 13 channels beside 3×3 max pooling, with a stride of 2.
template <class Next>
__global__ void __launch_bounds__(kBlockThreads, kBlocks) stem_kernel(Layer layer) {
  const int M = kStemPixels, kRows = 2 * Tile<M>::kRows + 1, kColumns = 2 * kTileColumns + 1;
  const int kFilterQuads = 27 * kStemGroups, kNextQuads = Next::kTaps * 4 * Next::kGroups;
  const int kNextStart = kFilterQuads + 1 + 2 * kStemGroups;
  __shared__ float patch[3][kRows][kColumns];
  __shared__ Quad weights[kNextStart + kStemGroups * kNextQuads];
  const Tile<M> tile(layer);
  const int height = 2 * layer.height, width = 2 * layer.width;
  copy_to_shared(weights, layer.weights, kNextStart + kStemGroups * kNextQuads);
#pragma unroll 4
  for (int i = threadIdx.x; i < kRows * kColumns; i += kBlockThreads) {
    const int y = 2 * tile.top - 1 + i / kColumns, x = 2 * tile.left - 1 + i % kColumns;
    const bool inside = unsigned(y) < unsigned(height) && unsigned(x) < unsigned(width);
#pragma unroll
    for (int c = 0; c < 3; ++c) {
      patch[c][i / kColumns][i % kColumns] =
          cuda::gather<1>(layer.image + ((c * height + y) * width + x), inside).lane[0];
    }
  }
  __syncthreads();
  if (!tile.warp_computes()) return;

  Fragment<kStemGroups, M> sums;
  float pooled[3][M];
#pragma unroll
  for (int i = 0; i < 3 * M; ++i)
    pooled[i / M][i % M] = patch[i / M][2 * (tile.warp * M + i % M) + 1][2 * tile.lane + 1];
#pragma unroll 1
  for (int tap = 0; tap < 9; ++tap) {
    const int ky = tap / 3, kx = tap % 3;
#pragma unroll
    for (int i = 0; i < 3 * M; ++i) {
      const int c = i / M, m = i % M;
      const float value = patch[c][2 * (tile.warp * M + m) + ky][2 * tile.lane + kx];
      const bool padding = tile.y[m] + ky == 0 || tile.x + kx == 0;
      if (!padding) pooled[c][m] = fmaxf(pooled[c][m], value);
#pragma unroll
      for (int g = 0; g < kStemGroups; ++g)
        sums.add_scaled(g, m, value, weights[(tap * 3 + c) * kStemGroups + g]);
    }
  }
#pragma unroll
  for (int i = 0; i < 3 * M; ++i)
    sums.at[3][i % M].lane[1 + i / M] = pooled[i / M][i % M] * weights[kFilterQuads].lane[i / M];
  sums.activate(layer.weights + kFilterQuads + 1);

  Next next;
#pragma unroll
  for (int g = 0; g < kStemGroups; ++g)
    next.add(layer, tile, g, sums.at[g], weights + kNextStart + g * kNextQuads);
  next.finish(layer, tile, layer.weights + kNextStart + kStemGroups * kNextQuads);
}

// The inner convolution; then for each group of output channels the expansion, the skip connection
// and a share of the next block's projection.
template <class Inner, class Next>
__global__ void __launch_bounds__(kBlockThreads, Next::kGroups > 8 ? 2 : kBlocks)
    bottleneck_kernel(Layer layer) {
  const int M = Inner::kPixels, kExpansionQuads = 4 * Inner::kGroups, kStagedGroups = 4;
  const int kGroupQuads = kExpansionQuads + 3 + Next::kTaps * 4 * Next::kGroups;
  __shared__ Quad staged[2][kStagedGroups * kGroupQuads];
  const Tile<M> tile(layer);
  const Quad* weights = layer.weights;
  const Fragment<Inner::kGroups, M> inner = Inner::run(layer, tile, weights);
  Next next;
#pragma unroll 1
  for (int first = 0; first < layer.groups; first += kStagedGroups) {
    // With two buffers, one barrier also keeps this copy from the readers of the last but one.
    Quad* own = staged[first / kStagedGroups % 2];
    copy_to_shared(own, weights, kStagedGroups * kGroupQuads);
    weights += kStagedGroups * kGroupQuads;
    __syncthreads();
    if (!tile.warp_computes()) continue;
#pragma unroll 1
    for (int group = first; group < first + kStagedGroups; ++group, own += kGroupQuads) {
      Quad skip[M];  // The expansion hides these loads.
#pragma unroll
      for (int m = 0; m < M; ++m) skip[m] = Inner::skip(layer, tile, group, m);
      const Quad* parameters = own + kExpansionQuads;
      const Quad bias = parameters[0], slope = parameters[1], last_slope = parameters[2];
      Fragment<1, M> output;
#pragma unroll
      for (int m = 0; m < M; ++m) output.at[0][m] = bias;
#pragma unroll
      for (int g = 0; g < Inner::kGroups; ++g) output.add_product(inner.at[g], own + 4 * g);
#pragma unroll
      for (int m = 0; m < M; ++m) {
        output.at[0][m] = prelu(output.at[0][m], slope);
        output.add_scaled(0, m, 1, skip[m]);
        output.at[0][m] = prelu(output.at[0][m], last_slope);
      }
      next.add(layer, tile, group, output.at[0], parameters + 3);
    }
  }
  next.finish(layer, tile, weights);
}

// The 5×1 half of an asymmetric convolution, from one narrow feature map to another. Inside the
// bottleneck's launch, it would be computed again for the halo of the 1×5 half.
template <class Inner>
__global__ void __launch_bounds__(kBlockThreads, kBlocks) convolution_kernel(Layer layer) {
  const Tile<Inner::kPixels> tile(layer);
  const Quad* weights = layer.weights;
  store(layer, tile, layer.projected, Inner::run(layer, tile, weights));
}

// A transposed 3×3 convolution with a stride of 2, and the argmax; logits are never stored. An
// input pixel owns 2×2 outputs, and reads its neighbours to the right and below.
template <int M>
__global__ void __launch_bounds__(kBlockThreads, kBlocks) classifier_kernel(Layer layer) {
  const int kRows = Tile<M>::kRows + 1, kColumns = kTileColumns + 1;
  const int kClassQuads = 9 * kStemGroups, kStagedClasses = 20;
  __shared__ Quad patch[kStemGroups][kRows][kColumns], filters[kStagedClasses * kClassQuads];
  const Tile<M> tile(layer);
  for (int i = threadIdx.x; i < kRows * kColumns; i += kBlockThreads) {
    const int y = tile.top + i / kColumns, x = tile.left + i % kColumns;
#pragma unroll
    for (int g = 0; g < kStemGroups; ++g) {
      patch[g][i / kColumns][i % kColumns] =
          load(layer.input + ((g * layer.height + y) * layer.width + x),
               y < layer.height && x < layer.width && x <= layer.width - layer.trim);
    }
  }
  __syncthreads();
  Quad pixels[kStemGroups][M + 1][2];
#pragma unroll
  for (int g = 0; g < kStemGroups; ++g) {
#pragma unroll
    for (int i = 0; i < 2 * (M + 1); ++i)
      pixels[g][i / 2][i % 2] = patch[g][tile.warp * M + i / 2][tile.lane + i % 2];
  }

  Argmax argmax[4 * M];
#pragma unroll 1
  for (int first = 0; first < layer.classes; first += kStagedClasses) {
    const int count = min(layer.classes - first, kStagedClasses);
    __syncthreads();
    copy_to_shared(filters, layer.weights + first * kClassQuads, count * kClassQuads);
    __syncthreads();
#pragma unroll 1
    for (int c = 0; c < count; ++c) {
      float logits[4 * M] = {};
#pragma unroll
      for (int i = 0; i < kClassQuads; ++i) {
        const int g = i / 9, ky = i / 3 % 3, kx = i % 3;
        const Quad filter = filters[c * kClassQuads + i];
#pragma unroll
        for (int j = 0; j < 4 * M; ++j) {
          logits[j / 4 * 4 + 2 * (ky != 1) + (kx != 1)] +=
              pixels[g][j / 4 + (ky == 0)][kx == 0].lane[j % 4] * filter.lane[j % 4];
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * M; ++i) argmax[i].add(first + c, logits[i], layer.labels.confidence);
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * M; ++i) {
    if (tile.owns(i / 4))
      layer.labels.store(2 * tile.y[i / 4] + i / 2 % 2, 2 * tile.x + i % 2, argmax[i]);
  }
}

}  // namespace enet
}  // namespace runtime
}  // namespace pano
