#include "cuda/copy.cuh"

#include "cuda/launch.h"

namespace pano {
namespace cuda {

void copy_channels(const ChannelCopy& copy, Queue queue) {
  const int channels = copy.runs * copy.target_run;
  CopyParams params = {copy, 0, 0, 0};
  const int max_bits = copy.pixels <= 32 ? 6 : 5;
  while (params.channel_bits < max_bits && 1 << params.channel_bits < channels)
    ++params.channel_bits;
  params.channel_tiles = int(ceil_div(channels, 1 << params.channel_bits));
  params.pixel_tiles = unsigned(ceil_div(copy.pixels, 1 << (kCopyTileBits - params.channel_bits)));
  launch("copy_channels", copy_channels_kernel,
         copy.batch * params.pixel_tiles * params.channel_tiles, params, queue);
}

}  // namespace cuda
}  // namespace pano
