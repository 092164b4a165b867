#include "cuda/copy.cuh"

#include "cuda/launch.h"

namespace pano {
namespace cuda {

void copy_channels(const ChannelCopy& copy, Queue queue) {
  const int channels = copy.runs * copy.target_run;
  CopyWork work = {copy, 0, 0, 0};
  const int most_bits = copy.pixels <= 32 ? 6 : 5;
  while (work.channel_bits < most_bits && 1 << work.channel_bits < channels) ++work.channel_bits;
  work.channel_tiles = int(blocks_of(channels, 1 << work.channel_bits));
  work.pixel_tiles = unsigned(blocks_of(copy.pixels, 1 << (kCopyTileBits - work.channel_bits)));
  launch("copy_channels", copy_channels_kernel, copy.batch * work.pixel_tiles * work.channel_tiles,
         work, queue);
}

}  // namespace cuda
}  // namespace pano
