// DMLP's im2col, where each channel has one sample at its own offset.
//
// A block stages a Window of the input, and a thread takes four samples from it, in the order in
// which offsets lie in memory. Reading the offsets and writing the samples bound it.
#pragma once

#include "cuda/deform.cuh"

namespace pano {
namespace cuda {

const int kWindowRounds = 4;

// A block's planes and pixels. A slot is a channel here.
template <class Shape>
struct WindowBlock {
  int channel, y, x, top, left;  // (y, x) is in the output, and (top, left) in the input
  Index entry;

  PANO_INLINE explicit WindowBlock(const DeformParams& params) {
    const unsigned tile = blockIdx.x / params.slot_blocks, row = tile / params.tiles_across;
    channel = blockIdx.x % params.slot_blocks * Shape::kPlanes;
    y = row % params.tiles_down * Shape::kHeight;
    x = tile % params.tiles_across * Shape::kWidth;
    entry = row / params.tiles_down;
    top = params.tile.geometry.tap_row(params.tile.first_y + y, 0);
    left = params.tile.geometry.tap_column(params.tile.first_x + x, 0);
  }

  template <class T>
  PANO_INLINE const T* first_plane(const DeformParams& params) const {
    return static_cast<const T*>(params.tile.input.data) + entry * params.entry_step +
           channel * params.segment_step;
  }

  // Threads run through the planes, then along a row; each keeps its plane and column.
  template <class T>
  PANO_INLINE void sample(const DeformParams& params, const Shape& window) const {
    const DeformTile& tile = params.tile;
    const DeformGeometry& g = tile.geometry;
    const int rows_apart = kThreads / Shape::kPlanes / Shape::kWidth;
    const int plane = threadIdx.x % Shape::kPlanes, own = channel + plane;
    const int column = threadIdx.x / Shape::kPlanes % Shape::kWidth;
    const int first_row = threadIdx.x / Shape::kPlanes / Shape::kWidth;
    const Index first_offset = tile.offset.at(entry, 2 * own, y + first_row, x + column);
    const Index first_mask = tile.mask.at(entry, own, y + first_row, x + column);
    Index offset_indices[2 * kWindowRounds], mask_indices[kWindowRounds];
    bool valid[2 * kWindowRounds];
#pragma unroll
    for (int i = 0; i < kWindowRounds; ++i) {
      valid[i] = valid[kWindowRounds + i] = own < g.channels && x + column < g.out_width &&
                                            y + first_row + i * rows_apart < g.out_height;
      offset_indices[i] = first_offset + i * rows_apart * tile.offset.stride[2];
      offset_indices[kWindowRounds + i] = offset_indices[i] + tile.offset.stride[1];
      mask_indices[i] = first_mask + i * rows_apart * tile.mask.stride[2];
    }
    float offsets[2 * kWindowRounds], masks[kWindowRounds] = {1, 1, 1, 1};
    load<2 * kWindowRounds>(tile.offset, offset_indices, valid, offsets);
    if (tile.mask.data) load<kWindowRounds>(tile.mask, mask_indices, valid, masks);
    __syncthreads();  // The window is full.

    const T* source = first_plane<T>(params) + plane * params.segment_step;
    const Index pixel = (entry * g.out_height + y + first_row) * g.out_width + x + column;
    const Index target = matrix_column(params, own, 0) + pixel * params.row_step;
    const Index target_step = rows_apart * g.out_width * params.row_step;
#pragma unroll
    for (int i = 0; i < kWindowRounds; ++i) {
      if (!valid[i]) continue;
      tile.columns[target + i * target_step] =
          window.sample(g, plane, source, params.pixel_step, top, left, first_row + i * rows_apart,
                        column, offsets[i], offsets[kWindowRounds + i], masks[i]);
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) dmlp_sample_planar_kernel(DeformParams params) {
  __shared__ PlanarWindow window;
  const WindowBlock<PlanarWindow> block(params);
  window.fill(params.tile.geometry, block.first_plane<T>(params), block.top, block.left);
  block.sample<T>(params, window);
}

// The number of channels is a multiple of 4.
template <class T>
__global__ void __launch_bounds__(kThreads) dmlp_sample_interleaved_kernel(DeformParams params) {
  __shared__ InterleavedWindow window;
  const WindowBlock<InterleavedWindow> block(params);
  const DeformGeometry& g = params.tile.geometry;
  window.fill(g, block.first_plane<T>(params), params.pixel_step, g.channels - block.channel,
              block.top, block.left);
  block.sample<T>(params, window);
}

}  // namespace cuda
}  // namespace pano
