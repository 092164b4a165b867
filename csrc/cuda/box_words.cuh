// A box filter over a frame of bytes, read in aligned 16-byte words.
//
// Neighbouring threads' boxes lie several pixels apart, so a warp that loads single bytes touches
// the same dozen sectors again for each byte. Here a thread loads the words under a row of its box,
// and shifts the row's first byte to the front of its registers.
#pragma once

#include "common/resample.h"
#include "cuda/device.cuh"

namespace pano {
namespace cuda {

const int kWordBytes = 16;

// Up to `Bytes` bytes from any address. Only the words under the first `count` are loaded.
template <int Bytes>
struct ByteRow {
  static const int kLoads = (Bytes + 2 * kWordBytes - 2) / kWordBytes, kKept = (Bytes + 3) / 4;
  unsigned parts[kKept + 4];

  PANO_INLINE ByteRow(const unsigned char* first, int count) : parts() {
    const int skipped = address_of(first) % kWordBytes;
    const unsigned* words = reinterpret_cast<const unsigned*>(first - skipped);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const Pack<unsigned, 4> word =
          load_pack<4>(words + 4 * i, i == 0 || i * kWordBytes < skipped + count);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (4 * i + j < kKept + 4) parts[4 * i + j] = word.lane[j];
      }
    }
    // A barrel shifter, since registers cannot be indexed.
#pragma unroll
    for (int i = 0; i < kKept + 2; ++i) parts[i] = skipped & 8 ? parts[i + 2] : parts[i];
#pragma unroll
    for (int i = 0; i < kKept + 1; ++i) parts[i] = skipped & 4 ? parts[i + 1] : parts[i];
#pragma unroll
    for (int i = 0; i < kKept; ++i) parts[i] = __funnelshift_r(parts[i], parts[i + 1], 8 * skipped);
  }

  PANO_INLINE float operator[](int index) const {
    return static_cast<unsigned char>(parts[index / 4] >> index % 4 * 8);
  }
};

// Takes `Pixels` columns of a box at a time.
template <int Pixels>
class BoxWords {
 public:
  // Adds each channel's weighted mean to `acc`. Declines, with false, a box that crosses the
  // frame's edges, one whose words would reach past the frame's memory, and more than four
  // channels.
  static PANO_INLINE bool add(const Box<ScalarLanes>& box, const Image& frame, int channels,
                              float gain, float (&acc)[4]) {
    const BoxWords words(box, frame, gain);
    const Index channel_step = frame.view.stride[1], depth = frame.view.stride[3];
    const unsigned char* data = static_cast<const unsigned char*>(frame.view.data);
    if (channels > 4 || !words.fits()) return false;
    if (depth == 1) {
#pragma unroll 1
      for (int c = 0; c < channels; ++c) {
        float sum[1] = {};
        words.template sum<1>(data + c * channel_step, 1, sum);
#pragma unroll
        for (int k = 0; k < 4; ++k) acc[k] += k == c ? sum[0] : 0;
      }
      return true;
    }
    const bool bgr = channel_step == -1 && channels == 3;
    if ((depth != 3 && depth != 4) || channels > depth || (channel_step != 1 && !bgr)) return false;
    float sums[4] = {};
    if (depth == 3) {
      words.template sum<3>(data - 2 * bgr, channels, sums);
    } else {
      words.template sum<4>(data - 2 * bgr, channels, sums);
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) acc[k] += bgr && k < 3 ? sums[(6 - k) % 4] : sums[k];
    return true;
  }

 private:
  const Image& frame_;
  const Span<ScalarLanes> down_, across_;
  const float density_;

  PANO_INLINE BoxWords(const Box<ScalarLanes>& box, const Image& frame, float gain)
      : frame_(frame),
        down_(box.y, box.height),
        across_(box.x, box.width),
        density_(box.density(gain)) {}

  // A word reaches up to 15 bytes beyond the pixels that it holds, so it needs that much of the
  // frame on each side: a row, or 16 pixels.
  PANO_INLINE bool fits() const {
    const int above = down_.first, below = frame_.height - down_.first - down_.count;
    const int before = across_.first, after = frame_.width - across_.first - across_.count;
    const bool long_rows = frame_.view.stride[2] >= kWordBytes;
    return min(min(above, below), min(before, after)) >= 0 &&
           ((long_rows && above > 0) || before >= kWordBytes) &&
           ((long_rows && below > 0) || after >= kWordBytes);
  }

  // Pixels are `Depth` bytes apart, and their first `channels` bytes count.
  template <int Depth>
  PANO_INLINE void sum(const unsigned char* data, int channels, float* sums) const {
    const unsigned char* corner =
        data + down_.first * frame_.view.stride[2] + across_.first * Depth;
#pragma unroll 1
    for (int first = 0; first < across_.count; first += Pixels) {
      float shares[Pixels];
#pragma unroll
      for (int j = 0; j < Pixels; ++j) shares[j] = across_.share(first + j);
      const unsigned char* row = corner + first * Depth;
      const int count = (min(across_.count - first, int(Pixels)) - 1) * Depth + channels;
#pragma unroll 1
      for (int i = 0; i < down_.count; ++i, row += frame_.view.stride[2]) {
        const ByteRow<Pixels * Depth> bytes(row, count);
        const float row_weight = density_ * down_.share(i);
#pragma unroll
        for (int c = 0; c < Depth; ++c) {
          float total = 0;
#pragma unroll
          for (int j = 0; j < Pixels; ++j) total += shares[j] * bytes[j * Depth + c];
          sums[c] += row_weight * total;
        }
      }
    }
  }
};

// Frames of any other type.
template <>
class BoxWords<0> {
 public:
  static PANO_INLINE bool add(const Box<ScalarLanes>&, const Image&, int, float, float (&)[4]) {
    return false;
  }
};

}  // namespace cuda
}  // namespace pano
