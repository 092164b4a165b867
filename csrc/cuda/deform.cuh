// Deformable sampling and its gradient, as im2col and col2im around cuBLAS GEMMs.
//
// A block owns a 4x16 rectangle of pixels, whose samples share cache lines, and a few slots (a slot
// is one tap of one offset group). It works in two steps, since two orders are needed to coalesce:
// threads first locate one sample each, in the order in which offsets lie in memory, and then
// divide up each sample's channels as vectors. Gathers bound the forward kernel, atomics the
// backward.
#pragma once

#include "cuda/api.h"
#include "cuda/sampling.cuh"

namespace pano {
namespace cuda {

const int kTileHeight = 4, kTileWidth = 16, kTilePixels = kTileHeight * kTileWidth;
const int kMaxSlots = 8, kRounds = kMaxSlots * kTilePixels / kThreads;

struct DeformParams {
  DeformTile tile;
  DeformTileGradients gradients;
  int block_slots, slot_blocks, tiles_across, tiles_down;
  unsigned slots_reciprocal;  // 2^16 / block_slots, rounded up
  int team_bits;              // 2^team_bits threads share a sample
  int segments_per_group, segments_per_offset;
  // Strides, in elements, through the packed input and through the matrix of samples.
  int pixel_step;
  Index segment_step, entry_step, row_step, column_step;
};

struct Slot {
  int tap, row, column, segment;  // row and column are where output (0, 0) reads
  Index matrix_column;
};

// A block's samples, in shared memory. Rows are padded so that neither order has bank conflicts.
struct SharedSamples {
  static const int kCount = kMaxSlots * (kTilePixels + 1);
  Pack<int, 4> corners[kCount];     // pixel indices, or -1 outside the image
  Pack<float, 4> position[kCount];  // fraction of y, fraction of x, mask; later their gradients
  Slot slots[kMaxSlots];
};

struct Sample {
  int id, slot, y, x;
  bool valid;
};

struct Block {
  int first_slot, slots, first_y, first_x;
  Index entry;

  PANO_INLINE explicit Block(const DeformParams& params) {
    const DeformGeometry& g = params.tile.geometry;
    const unsigned tile = blockIdx.x / params.slot_blocks, row = tile / params.tiles_across;
    first_slot = (blockIdx.x - tile * params.slot_blocks) * params.block_slots;
    slots = min(params.block_slots, g.offset_groups * g.taps() - first_slot);
    first_x = (tile - row * params.tiles_across) * kTileWidth;
    entry = row / params.tiles_down;
    first_y = (row - unsigned(entry) * params.tiles_down) * kTileHeight;
  }

  PANO_INLINE Sample sample(const DeformParams& params, unsigned order, bool pixels_inner) const {
    const unsigned pixel =
        pixels_inner ? order % kTilePixels : order * params.slots_reciprocal >> 16;
    Sample s;
    s.slot = pixels_inner ? order / kTilePixels : order - pixel * params.block_slots;
    s.id = s.slot * (kTilePixels + 1) + pixel;
    s.y = first_y + pixel / kTileWidth;
    s.x = first_x + pixel % kTileWidth;
    s.valid = s.slot < slots && pixel < kTilePixels && s.y < params.tile.geometry.out_height &&
              s.x < params.tile.geometry.out_width;
    return s;
  }
};

PANO_INLINE Index matrix_column(const DeformParams& params, int segment, int tap) {
  const int group = segment / params.segments_per_group;
  const int slot = (tap - group) * params.segments_per_group + segment;
  return (Index(group) * params.tile.group_columns + Index(slot) * params.tile.padded_segment) *
         params.column_step;
}

PANO_INLINE void locate(const DeformParams& params, const Block& block, SharedSamples& smem) {
  const DeformTile& tile = params.tile;
  const DeformGeometry& g = tile.geometry;
  Sample samples[kRounds];
  Index offset_indices[2 * kRounds], mask_indices[kRounds];
  bool valid[2 * kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const Sample s = block.sample(params, i * kThreads + threadIdx.x, pixels_inner(tile.offset));
    const int channel = block.first_slot + s.slot;
    samples[i] = s;
    valid[i] = valid[kRounds + i] = s.valid;
    offset_indices[i] = tile.offset.at(block.entry, 2 * channel, s.y, s.x);
    offset_indices[kRounds + i] = offset_indices[i] + tile.offset.stride[1];
    mask_indices[i] = tile.mask.at(block.entry, channel, s.y, s.x);
  }
  float offsets[2 * kRounds], scales[kRounds] = {};
  load<2 * kRounds>(tile.offset, offset_indices, valid, offsets);
  if (tile.mask.data) load<kRounds>(tile.mask, mask_indices, valid, scales);

  if (int(threadIdx.x) < block.slots) {
    const int channel = block.first_slot + threadIdx.x, tap = channel % g.taps();
    const int segment = channel / g.taps() * params.segments_per_offset;
    const Slot slot = {tap, g.tap_row(tile.first_y, tap), g.tap_column(tile.first_x, tap), segment,
                       matrix_column(params, segment, tap)};
    smem.slots[threadIdx.x] = slot;
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const Sample& s = samples[i];
    if (!s.valid) continue;
    const Slot& slot = smem.slots[s.slot];
    const Located at(g, slot.row + s.y * g.stride_h, slot.column + s.x * g.stride_w, offsets[i],
                     offsets[kRounds + i]);
    const Pack<float, 4> position = {
        {at.fraction_y, at.fraction_x, tile.mask.data ? scales[i] : 1, 0}};
    smem.corners[s.id] = at.corners;
    smem.position[s.id] = position;
  }
  __syncthreads();
}

// Calls visit(first, column) for this thread's vectors of a sample's channels. `first` is their
// offset in the batch entry's first pixel, and `column` their address in the matrix.
template <int N, bool Narrow, class Visit>
PANO_INLINE void for_each_vector(const DeformParams& params, const Block& block, const Slot& slot,
                                 const Sample& s, Visit visit) {
  typedef Pack<float, N>* Column;
  const DeformGeometry& g = params.tile.geometry;
  const int pixel = (int(block.entry) * g.out_height + s.y) * g.out_width + s.x;
  float* row = params.tile.columns + pixel * params.row_step;
  const Index first = block.entry * params.entry_step + slot.segment * params.segment_step;
  if (Narrow) return visit(first, reinterpret_cast<Column>(row + slot.matrix_column));
  const int team = 1 << params.team_bits;
  for (int shared = 0; shared < params.segments_per_offset; ++shared) {
    float* columns = row + (shared ? matrix_column(params, slot.segment + shared, slot.tap)
                                   : slot.matrix_column);
#pragma unroll 2
    for (int lane = (threadIdx.x & (team - 1)) * N; lane < params.tile.padded_segment;
         lane += team * N) {
      visit(first + shared * params.segment_step + lane, reinterpret_cast<Column>(columns + lane));
    }
  }
}

// A layer is Narrow if all the channels that share an offset are one vector of N.
template <class T, int N, bool Narrow>
__global__ void __launch_bounds__(kThreads) deform_sample_kernel(DeformParams params) {
  __shared__ SharedSamples smem;
  const Block block(params);
  locate(params, block, smem);

  const T* input = static_cast<const T*>(params.tile.input.data);
  const int team_bits = Narrow ? 0 : params.team_bits;
  const int count = (Narrow ? kMaxSlots : params.block_slots) * kTilePixels;
#pragma unroll 2
  for (int first = 0; first < count; first += kThreads >> team_bits) {
    const Sample s = block.sample(params, first + (threadIdx.x >> team_bits), params.tile.planar);
    if (!s.valid) continue;
    const Pack<int, 4> corners = smem.corners[s.id];
    const Pack<float, 4> position = smem.position[s.id];
    float weights[4];
    corner_weights(position.lane[0], position.lane[1], position.lane[2], weights);
    for_each_vector<N, Narrow>(
        params, block, smem.slots[s.slot], s, [&](Index channel, Pack<float, N>* column) {
          Pack<T, N> values[4];
          gather_corners(input + channel, params.pixel_step, corners, values);
          *column = blend(values, weights);
        });
  }
}

// Writes the offset and mask gradients that the scatter kernel left in `smem`.
PANO_INLINE void store_position_gradients(const DeformParams& params, const Block& block,
                                          const SharedSamples& smem) {
  const View &offset = params.gradients.offset, &mask = params.gradients.mask;
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const Sample s =
        block.sample(params, i * kThreads + threadIdx.x, pixels_inner(params.tile.offset));
    if (!s.valid) continue;
    const Pack<float, 4> results = smem.position[s.id];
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
__global__ void __launch_bounds__(kThreads) deform_scatter_kernel(DeformParams params) {
  __shared__ SharedSamples smem;
  const Block block(params);
  locate(params, block, smem);

  const T* input = static_cast<const T*>(params.tile.input.data);
  const DeformTileGradients& gradients = params.gradients;
  const bool needs_positions = gradients.offset.data || gradients.mask.data;
  const int team_bits = Narrow ? 0 : params.team_bits, team = 1 << team_bits;
  // Every thread takes every round, because the shuffles below need full warps.
  for (int first = 0; first < params.block_slots * kTilePixels; first += kThreads >> team_bits) {
    const Sample s = block.sample(params, first + (threadIdx.x >> team_bits), params.tile.planar);
    Pack<float, 4> results = {};
    if (s.valid) {
      const Pack<int, 4> corners = smem.corners[s.id];
      const Pack<float, 4> position = smem.position[s.id];
      float weights[4], dots[4] = {};
      corner_weights(position.lane[0], position.lane[1], position.lane[2], weights);
      const auto scatter = [&](Index channel, Pack<float, N>* column) {
        const Pack<float, N> grad_output = *column;
        Pack<T, N> values[4] = {};
        if (needs_positions || gradients.resample) {
          gather_corners(input + channel, params.pixel_step, corners, values);
        }
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          if (gradients.input && corners.lane[c] >= 0) {
            float* target = gradients.input + channel + Index(corners.lane[c]) * params.pixel_step;
            atomic_add_scaled(target, grad_output, weights[c]);
          }
#pragma unroll
          for (int i = 0; i < N; ++i) dots[c] += to_float(values[c].lane[i]) * grad_output.lane[i];
        }
        if (gradients.resample) *column = blend(values, weights);
      };
      for_each_vector<N, Narrow>(params, block, smem.slots[s.slot], s, scatter);
      const Interpolated<float> sampled = interpolate(dots, position.lane[0], position.lane[1]);
      results.lane[0] = sampled.along_y * position.lane[2];
      results.lane[1] = sampled.along_x * position.lane[2];
      results.lane[2] = sampled.value;
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) results.lane[i] = warp_reduce_sum(results.lane[i], team);
    if (!Narrow) __syncwarp();  // The team has read the position that its results replace.
    if (s.valid && (threadIdx.x & (team - 1)) == 0) smem.position[s.id] = results;
  }
  __syncthreads();
  if (needs_positions) store_position_gradients(params, block, smem);
}

}  // namespace cuda
}  // namespace pano
