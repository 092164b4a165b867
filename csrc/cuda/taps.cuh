// How a deformable GEMM walks its depth, tap by tap, and gathers four channels of a sample.
#pragma once

#include "cuda/gemm.cuh"
#include "cuda/sampling.cuh"

namespace pano {
namespace cuda {

// Of one image, since its vectors of four are numbered in an int.
const Index kMaxValues = Index(1) << 33;

// Four channels of the pixel that starts at vector `quad`, or zeros if that is negative. Pascal
// takes a dozen instructions over a 64-bit product, so strides are multiplied in beforehand, in 32
// bits.
template <class T>
PANO_INLINE Pack<T, 4> load_quad(const T* first, int quad) {
  return load_pixel<4>(first, 4, quad);
}

// The depth has all channels of one tap, and then those of the next.
struct TapOrder {
  int channels, kernel_w;
  float inverse_width;
  int step_taps, step_channels;  // a step of the GEMM is so many taps, and so many channels more
};

static inline TapOrder tap_order(int channels, int kernel_w) {
  const TapOrder order = {channels, kernel_w, 1.0f / kernel_w, kGemmDepth / channels,
                          kGemmDepth % channels};
  return order;
}

// The tap and the first channel that a thread stages, step by step.
struct TapCursor {
  int tap, channel;
  bool moved;  // to another tap

  PANO_INLINE TapCursor(int first_tap, int channels)
      : tap(first_tap + staged_depth() / channels),
        channel(staged_depth() % channels),
        moved(true) {}

  PANO_INLINE int row(const TapOrder& order) const {
    return int((tap + 0.5f) * order.inverse_width);
  }
  PANO_INLINE int column(const TapOrder& order) const { return tap - row(order) * order.kernel_w; }

  PANO_INLINE void advance(const TapOrder& order) {
    channel += order.step_channels;
    const bool carries = channel >= order.channels;
    if (carries) channel -= order.channels;
    tap += order.step_taps + carries;
    moved = order.step_taps + carries;
  }
};

// A sample of a channels-last image, located once for all its channels.
template <class T>
struct Corners {
  int quads[4];
  float weights[4];
  Pack<T, 4> loaded[4];

  PANO_INLINE void clear() {
#pragma unroll
    for (int c = 0; c < 4; ++c) quads[c] = -1, weights[c] = 0;
  }

  PANO_INLINE void move_to(const Located& sample, int pixel_quads, float mask) {
#pragma unroll
    for (int c = 0; c < 4; ++c) quads[c] = sample.corners.lane[c] * pixel_quads;
    corner_weights(sample.fraction_y, sample.fraction_x, mask, weights);
  }

  // Four channels, from the one at `first` in the image's first pixel.
  PANO_INLINE void fetch(const T* first) {
#pragma unroll
    for (int c = 0; c < 4; ++c) loaded[c] = load_quad(first, quads[c]);
  }

  PANO_INLINE Quad blended() const { return blend(loaded, weights); }
};

}  // namespace cuda
}  // namespace pano
