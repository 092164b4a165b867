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
const int kMostSlots = 8, kRounds = kMostSlots * kTilePixels / kThreads;

struct DeformWork {
  DeformTile tile;
  DeformTileGradients gradients;
  int block_slots, slot_blocks, tiles_across, tiles_down;
  unsigned slots_reciprocal;  // 2^16 / block_slots, rounded up
  int team_bits;              // 2^team_bits threads share a sample
  int segments_per_group, segments_per_offset;
  // Steps, in elements, through the packed input and through the matrix of samples.
  int pixel_step;
  Index segment_step, entry_step, row_step, column_step;
};

struct Slot {
  int tap, row, column, segment;  // row and column are where output (0, 0) reads
  Index matrix_column;
};

// What a block knows of its samples. Rows are padded so that neither order has bank conflicts.
struct Located {
  static const int kCount = kMostSlots * (kTilePixels + 1);
  Pack<int, 4> corners[kCount];     // pixel numbers, or -1 outside the picture
  Pack<float, 4> position[kCount];  // fraction of y, fraction of x, mask; later their gradients
  Slot slots[kMostSlots];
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
    first_slot = (blockIdx.x - tile * work.slot_blocks) * work.block_slots;
    slots = min(work.block_slots, g.offset_groups * g.taps() - first_slot);
    first_x = (tile - row * work.tiles_across) * kTileWidth;
    entry = row / work.tiles_down;
    first_y = (row - unsigned(entry) * work.tiles_down) * kTileHeight;
  }

  PANO_INLINE Sample sample(const DeformWork& work, unsigned order, bool pixels_inner) const {
    const unsigned pixel = pixels_inner ? order % kTilePixels : order * work.slots_reciprocal >> 16;
    Sample s;
    s.slot = pixels_inner ? order / kTilePixels : order - pixel * work.block_slots;
    s.id = s.slot * (kTilePixels + 1) + pixel;
    s.y = first_y + pixel / kTileWidth;
    s.x = first_x + pixel % kTileWidth;
    s.live = s.slot < slots && pixel < kTilePixels && s.y < work.tile.geometry.out_height &&
             s.x < work.tile.geometry.out_width;
    return s;
  }
};

PANO_INLINE Index matrix_column(const DeformWork& work, int segment, int tap) {
  const int group = segment / work.segments_per_group;
  const int slot = (tap - group) * work.segments_per_group + segment;
  return (Index(group) * work.tile.group_columns + Index(slot) * work.tile.padded_segment) *
         work.column_step;
}

PANO_INLINE void locate(const DeformWork& work, const Block& block, Located& located) {
  const DeformTile& tile = work.tile;
  const DeformGeometry& g = tile.geometry;
  Sample samples[kRounds];
  Index offset_places[2 * kRounds], mask_places[kRounds];
  bool live[2 * kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const Sample s = block.sample(work, i * kThreads + threadIdx.x, pixels_inner(tile.offset));
    const int channel = block.first_slot + s.slot;
    samples[i] = s;
    live[i] = live[kRounds + i] = s.live;
    offset_places[i] = tile.offset.at(block.entry, 2 * channel, s.y, s.x);
    offset_places[kRounds + i] = offset_places[i] + tile.offset.stride[1];
    mask_places[i] = tile.mask.at(block.entry, channel, s.y, s.x);
  }
  float offsets[2 * kRounds], scales[kRounds] = {};
  load<2 * kRounds>(tile.offset, offset_places, live, offsets);
  if (tile.mask.data) load<kRounds>(tile.mask, mask_places, live, scales);

  if (int(threadIdx.x) < block.slots) {
    const int channel = block.first_slot + threadIdx.x, tap = channel % g.taps();
    const int segment = channel / g.taps() * work.segments_per_offset;
    const Slot slot = {tap, g.tap_row(tile.first_y, tap), g.tap_column(tile.first_x, tap), segment,
                       matrix_column(work, segment, tap)};
    located.slots[threadIdx.x] = slot;
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const Sample& s = samples[i];
    if (!s.live) continue;
    const Slot& slot = located.slots[s.slot];
    const Neighbours<Single> y =
        neighbours<Single>(slot.row + s.y * g.stride_h, offsets[i], g.height, false);
    const Neighbours<Single> x =
        neighbours<Single>(slot.column + s.x * g.stride_w, offsets[kRounds + i], g.width, g.wrap);
    const Pack<int, 4> corners = {
        {y.low_inside && x.low_inside ? y.low * g.width + x.low : -1,
         y.low_inside && x.high_inside ? y.low * g.width + x.high : -1,
         y.high_inside && x.low_inside ? y.high * g.width + x.low : -1,
         y.high_inside && x.high_inside ? y.high * g.width + x.high : -1}};
    const Pack<float, 4> position = {{y.fraction, x.fraction, tile.mask.data ? scales[i] : 1, 0}};
    located.corners[s.id] = corners;
    located.position[s.id] = position;
  }
  __syncthreads();
}

// Calls visit(first, column) for this thread's vectors of a sample's channels. `first` is their
// place in the batch entry's first pixel, and `column` their address in the matrix.
template <int N, bool Narrow, class Visit>
PANO_INLINE void for_each_vector(const DeformWork& work, const Block& block, const Slot& slot,
                                 const Sample& s, Visit visit) {
  typedef Pack<float, N>* Column;
  const DeformGeometry& g = work.tile.geometry;
  const int pixel = (int(block.entry) * g.out_height + s.y) * g.out_width + s.x;
  float* row = work.tile.columns + pixel * work.row_step;
  const Index first = block.entry * work.entry_step + slot.segment * work.segment_step;
  if (Narrow) return visit(first, reinterpret_cast<Column>(row + slot.matrix_column));
  const int team = 1 << work.team_bits;
  for (int shared = 0; shared < work.segments_per_offset; ++shared) {
    float* columns =
        row + (shared ? matrix_column(work, slot.segment + shared, slot.tap) : slot.matrix_column);
#pragma unroll 2
    for (int lane = (threadIdx.x & (team - 1)) * N; lane < work.tile.padded_segment;
         lane += team * N) {
      visit(first + shared * work.segment_step + lane, reinterpret_cast<Column>(columns + lane));
    }
  }
}

template <int N, class T>
PANO_INLINE void gather_corners(const T* first, int pixel_step, const Pack<int, 4>& corners,
                                Pack<float, N>* values) {
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    values[c] = gather<N>(first + Index(corners.lane[c]) * pixel_step, corners.lane[c] >= 0);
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

// A layer is Narrow if all the channels that share an offset are one vector of N.
template <class T, int N, bool Narrow>
__global__ void __launch_bounds__(kThreads) deform_sample_kernel(DeformWork work) {
  __shared__ Located located;
  const Block block(work);
  locate(work, block, located);

  const T* input = static_cast<const T*>(work.tile.input.data);
  const int team_bits = Narrow ? 0 : work.team_bits;
  const int count = (Narrow ? kMostSlots : work.block_slots) * kTilePixels;
#pragma unroll 2
  for (int first = 0; first < count; first += kThreads >> team_bits) {
    const Sample s = block.sample(work, first + (threadIdx.x >> team_bits), work.tile.planar);
    if (!s.live) continue;
    const Pack<int, 4> corners = located.corners[s.id];
    const Pack<float, 4> position = located.position[s.id];
    float weights[4];
    corner_weights(position.lane[0], position.lane[1], position.lane[2], weights);
    for_each_vector<N, Narrow>(work, block, located.slots[s.slot], s,
                               [&](Index channel, Pack<float, N>* column) {
                                 Pack<float, N> values[4];
                                 gather_corners(input + channel, work.pixel_step, corners, values);
                                 *column = blend(values, weights);
                               });
  }
}

// Writes the offset and mask gradients that the scatter kernel left in `located`.
PANO_INLINE void store_position_gradients(const DeformWork& work, const Block& block,
                                          const Located& located) {
  const View &offset = work.gradients.offset, &mask = work.gradients.mask;
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const Sample s = block.sample(work, i * kThreads + threadIdx.x, pixels_inner(work.tile.offset));
    if (!s.live) continue;
    const Pack<float, 4> results = located.position[s.id];
    const int channel = block.first_slot + s.slot;
    if (offset.data) {
      const Index pair = offset.at(block.entry, 2 * channel, s.y, s.x);
      store(offset, pair, results.lane[0]);
      store(offset, pair + offset.stride[1], results.lane[1]);
    }
    if (mask.data) store(mask, mask.at(block.entry, channel, s.y, s.x), results.lane[2]);
  }
}

template <class T, int N, bool Narrow>
__global__ void __launch_bounds__(kThreads) deform_scatter_kernel(DeformWork work) {
  __shared__ Located located;
  const Block block(work);
  locate(work, block, located);

  const T* input = static_cast<const T*>(work.tile.input.data);
  const DeformTileGradients& gradients = work.gradients;
  const bool moves = gradients.offset.data || gradients.mask.data;
  const int team_bits = Narrow ? 0 : work.team_bits, team = 1 << team_bits;
  // Every thread takes every round, because the sums below need whole warps.
  for (int first = 0; first < work.block_slots * kTilePixels; first += kThreads >> team_bits) {
    const Sample s = block.sample(work, first + (threadIdx.x >> team_bits), work.tile.planar);
    Pack<float, 4> results = {};
    if (s.live) {
      const Pack<int, 4> corners = located.corners[s.id];
      const Pack<float, 4> position = located.position[s.id];
      float weights[4], products[4] = {};
      corner_weights(position.lane[0], position.lane[1], position.lane[2], weights);
      const auto scatter = [&](Index channel, Pack<float, N>* column) {
        const Pack<float, N> upstream = *column;
        Pack<float, N> values[4] = {};
        if (moves || gradients.resample) {
          gather_corners(input + channel, work.pixel_step, corners, values);
        }
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          if (gradients.input && corners.lane[c] >= 0) {
            float* target = gradients.input + channel + Index(corners.lane[c]) * work.pixel_step;
            add_atomically(target, upstream, weights[c]);
          }
#pragma unroll
          for (int i = 0; i < N; ++i) products[c] += values[c].lane[i] * upstream.lane[i];
        }
        if (gradients.resample) *column = blend(values, weights);
      };
      for_each_vector<N, Narrow>(work, block, located.slots[s.slot], s, scatter);
      const Interpolated<float> sums = interpolate(products, position.lane[0], position.lane[1]);
      results.lane[0] = sums.along_y * position.lane[2];
      results.lane[1] = sums.along_x * position.lane[2];
      results.lane[2] = sums.value;
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) results.lane[i] = sum_across(results.lane[i], team);
    if (!Narrow) __syncwarp();  // The team has read the position that its results replace.
    if (s.live && (threadIdx.x & (team - 1)) == 0) located.position[s.id] = results;
  }
  __syncthreads();
  if (moves) store_position_gradients(work, block, located);
}

}  // namespace cuda
}  // namespace pano
