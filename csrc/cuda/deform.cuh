// Deformable sampling and its gradient, around matrix products that cuBLAS does.
//
// A block owns a 4x16 rectangle of pixels, whose samples share cache lines, and a few slots (a slot
// is one tap of one offset group). It works in two steps, since two orders are needed to coalesce:
// threads first locate one sample each, in the order in which offsets lie in memory, and then share
// out each sample's channels as vectors. Gathers bound the forward kernel, atomics the backward.
#pragma once

#include "common/bilinear.h"
#include "cuda/api.h"
#include "cuda/device.cuh"

namespace pano {
namespace cuda {

const int kTileHeight = 4, kTileWidth = 16, kTilePixels = kTileHeight * kTileWidth;
const int kMostSlots = 8;

struct DeformWork {
  DeformTile tile;
  DeformTileGradients gradients;
  int block_slots, slot_blocks, tiles_across, tiles_down;
  int team;  // threads that share a sample
  int segments, segments_per_group, segments_per_offset;
};

// Where the block's samples read. A row is padded so that both orders avoid bank conflicts.
struct Located {
  static const int kCount = kMostSlots * (kTilePixels + 1);
  Index top_left[kCount];  // a pixel of the input
  int to_right[kCount];    // 1, except at the seam
  int inside[kCount];      // a bit a corner
  float fraction_y[kCount], fraction_x[kCount], scale[kCount];
};

struct Sample {
  int id, slot, y, x;
  bool live;
};

struct Block {
  int first_slot, slots, first_y, first_x;
  Index entry;

  PANO_INLINE explicit Block(const DeformWork& work) {
    const DeformGeometry& g = work.tile.geometry;
    const unsigned tile = blockIdx.x / work.slot_blocks, row = tile / work.tiles_across;
    first_slot = blockIdx.x % work.slot_blocks * work.block_slots;
    slots = min(work.block_slots, g.offset_groups * g.taps() - first_slot);
    first_x = tile % work.tiles_across * kTileWidth;
    first_y = row % work.tiles_down * kTileHeight;
    entry = row / work.tiles_down;
  }

  PANO_INLINE int count() const { return slots * kTilePixels; }

  PANO_INLINE Sample sample(const DeformGeometry& g, unsigned order, bool pixels_inner) const {
    const unsigned pixel = pixels_inner ? order % kTilePixels : order / slots;
    const unsigned slot = pixels_inner ? order / kTilePixels : order - pixel * slots;
    Sample result;
    result.id = slot * (kTilePixels + 1) + pixel;
    result.slot = first_slot + slot;
    result.y = first_y + pixel / kTileWidth;
    result.x = first_x + pixel % kTileWidth;
    result.live = int(order) < count() && result.y < g.out_height && result.x < g.out_width;
    return result;
  }
};

PANO_INLINE bool pixels_inner(const View& view) { return view.stride[3] <= view.stride[1]; }

PANO_INLINE void locate(const DeformTile& tile, const Block& block, Located& located) {
  const DeformGeometry& g = tile.geometry;
  for (int order = threadIdx.x; order < block.count(); order += kThreads) {
    const Sample s = block.sample(g, order, pixels_inner(tile.offset));
    if (!s.live) continue;
    const Index pair = tile.offset.at(block.entry, 2 * s.slot, s.y, s.x);
    const float dy = load(tile.offset, pair), dx = load(tile.offset, pair + tile.offset.stride[1]);
    located.scale[s.id] =
        tile.mask.data ? load(tile.mask, tile.mask.at(block.entry, s.slot, s.y, s.x)) : 1.0f;
    const int tap = s.slot % g.taps();
    const Neighbours<Thread> rows =
        neighbours<Thread>(g.tap_row(tile.first_y + s.y, tap), dy, g.height, false);
    const Neighbours<Thread> columns =
        neighbours<Thread>(g.tap_column(tile.first_x + s.x, tap), dx, g.width, g.wrap);
    const int sides = columns.low_inside + 2 * columns.high_inside;
    located.top_left[s.id] = Index(rows.low) * g.width + columns.low;
    located.to_right[s.id] = columns.high - columns.low;
    located.inside[s.id] = (rows.low_inside ? sides : 0) + (rows.high_inside ? 4 * sides : 0);
    located.fraction_y[s.id] = rows.fraction;
    located.fraction_x[s.id] = columns.fraction;
  }
  __syncthreads();
}

// Calls visit(corners' places, column's address) for this thread's vectors of a sample's channels.
template <int N, class Visit>
PANO_INLINE void for_each_vector(const DeformWork& work, const Block& block, const Located& located,
                                 const Sample& s, Visit visit) {
  const DeformTile& tile = work.tile;
  const DeformGeometry& g = tile.geometry;
  const Index plane = Index(g.height) * g.width, channels = work.segments * tile.padded_segment;
  const Index pixel_step = tile.planar ? 1 : channels;
  const Index top_left = block.entry * plane * channels + located.top_left[s.id] * pixel_step;
  const Index right = located.to_right[s.id] * pixel_step, down = g.width * pixel_step;
  const Index pixel = (block.entry * g.out_height + s.y) * g.out_width + s.x;
  const int offset_group = s.slot / g.taps(), tap = s.slot - offset_group * g.taps();

  for (int shared = 0; shared < work.segments_per_offset; ++shared) {
    const int segment = offset_group * work.segments_per_offset + shared;
    const int group = g.groups == 1 ? 0 : segment / work.segments_per_group;
    const Index slot = segment + Index(group * (g.taps() - 1) + tap) * work.segments_per_group;
    const Index first = top_left + segment * (tile.planar ? plane : tile.padded_segment);
    float* columns =
        tile.columns + (tile.planar ? slot * g.batch * g.out_height * g.out_width + pixel
                                    : pixel * channels * g.taps() + slot * tile.padded_segment);
    for (int lane = (threadIdx.x & (work.team - 1)) * N; lane < tile.padded_segment;
         lane += work.team * N) {
      const Index at = first + lane;
      const Index places[4] = {at, at + right, at + down, at + down + right};
      visit(places, reinterpret_cast<Pack<float, N>*>(columns + lane));
    }
  }
}

template <int N>
PANO_INLINE Pack<float, N> blend(const Pack<float, N>* corners, const float* weights) {
  Pack<float, N> result = {};
#pragma unroll
  for (int c = 0; c < 4; ++c) {
#pragma unroll
    for (int i = 0; i < N; ++i) result.lane[i] += corners[c].lane[i] * weights[c];
  }
  return result;
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) deform_sample_kernel(DeformWork work) {
  __shared__ Located located;
  const Block block(work);
  locate(work.tile, block, located);

  const T* input = static_cast<const T*>(work.tile.input.data);
  for (int order = threadIdx.x / work.team; order < block.count(); order += kThreads / work.team) {
    const Sample s = block.sample(work.tile.geometry, order, work.tile.planar);
    if (!s.live) continue;
    const int inside = located.inside[s.id];
    float weights[4];
    corner_weights(located.fraction_y[s.id], located.fraction_x[s.id], located.scale[s.id], weights);
    for_each_vector<N>(work, block, located, s, [&](const Index* places, Pack<float, N>* column) {
      Pack<float, N> corners[4];
#pragma unroll
      for (int c = 0; c < 4; ++c) corners[c] = gather<N>(input + places[c], inside >> c & 1);
      *column = blend(corners, weights);
    });
  }
}

// Writes the offset and mask gradients that the scatter kernel left in `located`.
PANO_INLINE void store_position_gradients(const DeformWork& work, const Block& block,
                                          const Located& located) {
  const View &offset = work.gradients.offset, &mask = work.gradients.mask;
  for (int order = threadIdx.x; order < block.count(); order += kThreads) {
    const Sample s = block.sample(work.tile.geometry, order, pixels_inner(work.tile.offset));
    if (!s.live) continue;
    if (offset.data) {
      const Index pair = offset.at(block.entry, 2 * s.slot, s.y, s.x);
      store(offset, pair, located.fraction_y[s.id]);
      store(offset, pair + offset.stride[1], located.fraction_x[s.id]);
    }
    if (mask.data) store(mask, mask.at(block.entry, s.slot, s.y, s.x), located.scale[s.id]);
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) deform_scatter_kernel(DeformWork work) {
  __shared__ Located located;
  const Block block(work);
  locate(work.tile, block, located);

  const T* input = static_cast<const T*>(work.tile.input.data);
  const DeformTileGradients& gradients = work.gradients;
  const bool moves = gradients.offset.data || gradients.mask.data;
  // Every thread takes every round, because the sums below need whole warps.
  for (int first = 0; first < block.count(); first += kThreads / work.team) {
    const Sample s =
        block.sample(work.tile.geometry, first + threadIdx.x / work.team, work.tile.planar);
    Interpolated<float> sums = {};
    float scale = 0;
    if (s.live) {
      const int inside = located.inside[s.id];
      const float fraction_y = located.fraction_y[s.id], fraction_x = located.fraction_x[s.id];
      float weights[4], products[4] = {};
      scale = located.scale[s.id];
      corner_weights(fraction_y, fraction_x, scale, weights);
      for_each_vector<N>(work, block, located, s, [&](const Index* places, Pack<float, N>* column) {
        const Pack<float, N> upstream = *column;
        Pack<float, N> corners[4];
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          corners[c] = gather<N>(input + places[c], (moves || gradients.resample) && inside >> c & 1);
        }
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          if (gradients.input && inside >> c & 1) {
            add_atomically(gradients.input + places[c], upstream, weights[c]);
          }
#pragma unroll
          for (int i = 0; i < N; ++i) products[c] += corners[c].lane[i] * upstream.lane[i];
        }
        if (gradients.resample) *column = blend(corners, weights);
      });
      sums = interpolate(products, fraction_y, fraction_x);
    }
    sums.along_y = sum_across(sums.along_y, work.team);
    sums.along_x = sum_across(sums.along_x, work.team);
    sums.value = sum_across(sums.value, work.team);
    __syncwarp();  // The team has read this sample's entries, which now take its results.
    if (s.live && (threadIdx.x & (work.team - 1)) == 0) {
      located.fraction_y[s.id] = sums.along_y * scale;
      located.fraction_x[s.id] = sums.along_x * scale;
      located.scale[s.id] = sums.value;
    }
  }
  __syncthreads();
  if (moves) store_position_gradients(work, block, located);
}

}  // namespace cuda
}  // namespace pano
