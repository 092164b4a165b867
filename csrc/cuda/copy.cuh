// A copy between memory formats. A block transposes a tile in shared memory, so that both its
// reads and its writes coalesce; it is bound by memory bandwidth.
#pragma once

#include "cuda/api.h"
#include "cuda/device.cuh"

namespace pano {
namespace cuda {

const int kCopyRounds = 8, kCopyTileBits = 11;  // A tile is kCopyRounds * kThreads values.

struct CopyParams {
  ChannelCopy copy;
  int channel_bits;  // a tile has 2^channel_bits channels, at most 64
  int channel_tiles;
  unsigned pixel_tiles;
};

struct CopyElement {
  int id, channel;
  Index pixel;
};

PANO_INLINE CopyElement copy_element(const CopyParams& params, int round, const View& view) {
  const int order = round * kThreads + threadIdx.x,
            pixel_bits = kCopyTileBits - params.channel_bits;
  const bool planar = view.stride[1] != 1;
  const int channel = planar ? order >> pixel_bits : order & ((1 << params.channel_bits) - 1);
  const int pixel = planar ? order & ((1 << pixel_bits) - 1) : order >> params.channel_bits;
  const int index = (pixel << params.channel_bits) + channel;
  const unsigned tile = blockIdx.x / params.channel_tiles;
  const CopyElement element = {
      index + index / 32, int(blockIdx.x % params.channel_tiles << params.channel_bits) + channel,
      (Index(tile % params.pixel_tiles) << pixel_bits) + pixel};
  return element;
}

// The views are [batch, channels, pixels].
__global__ void __launch_bounds__(kThreads) copy_channels_kernel(CopyParams params) {
  __shared__ float tile[kCopyRounds * kThreads / 32 * 33];
  const ChannelCopy& copy = params.copy;
  const Index entry = blockIdx.x / params.channel_tiles / params.pixel_tiles;
  const int channels = copy.runs * copy.target_run;
  Index indices[kCopyRounds];
  bool predicates[kCopyRounds];
  float values[kCopyRounds];
#pragma unroll
  for (int i = 0; i < kCopyRounds; ++i) {
    const CopyElement e = copy_element(params, i, copy.source);
    const bool resized = copy.runs > 1 && copy.source_run != copy.target_run;
    const int run = resized ? e.channel / copy.target_run : 0;
    const int lane = e.channel - run * copy.target_run;
    predicates[i] = e.pixel < copy.pixels && e.channel < channels &&
                    lane < (resized ? 1 : copy.runs) * copy.source_run;
    indices[i] = copy.source.at(entry, run * copy.source_run + lane, e.pixel, 0);
  }
  load<kCopyRounds>(copy.source, indices, predicates, values);
#pragma unroll
  for (int i = 0; i < kCopyRounds; ++i) tile[copy_element(params, i, copy.source).id] = values[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCopyRounds; ++i) {
    const CopyElement e = copy_element(params, i, copy.target);
    if (e.pixel < copy.pixels && e.channel < channels) {
      store(copy.target, copy.target.at(entry, e.channel, e.pixel, 0), tile[e.id]);
    }
  }
}

}  // namespace cuda
}  // namespace pano
