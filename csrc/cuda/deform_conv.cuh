// Deformable convolution at given offsets, as one implicit GEMM that needs no cuBLAS.
//
// A block owns 4x16 pixels and up to 128 outputs of one group. Samples go straight into the GEMM's
// stage, so float32 FMAs bound it where four channels share a sample's place, and gathers
// elsewhere.
#pragma once

#include "cuda/api.h"
#include "cuda/epilogue.cuh"
#include "cuda/operands.cuh"
#include "cuda/taps.cuh"

namespace pano {
namespace cuda {

typedef OutputTile<16> DeformConvTile;

struct DeformConvParams {
  DeformConv layer;
  Epilogue epilogue;
  TapOrder order;       // of one group's channels
  int offset_channels;  // that share their offsets
  float inverse_offset_channels;
  int group_outputs;
  unsigned group_blocks;
  TileGrid grid;
};

// The output pixel whose samples a thread stages.
struct SampledPixel {
  const DeformConvParams& params;
  const float *offsets, *masks;  // its first of each; no offsets past the output's edge
  int first_channel;             // of the group
  int top, left;                 // where its first tap reads

  PANO_INLINE SampledPixel(const DeformConvParams& all, Index entry, int group, int y, int x)
      : params(all),
        offsets(nullptr),
        masks(nullptr),
        first_channel(group * all.order.channels),
        top(all.layer.geometry.tap_row(y, 0)),
        left(all.layer.geometry.tap_column(x, 0)) {
    const DeformConv& l = all.layer;
    if (y >= l.geometry.out_height || x >= l.geometry.out_width) return;
    offsets = floats_at(l.offset, entry, 0, y, x);
    if (l.mask.data) masks = floats_at(l.mask, entry, 0, y, x);
  }

  PANO_INLINE bool has(const TapCursor& at) const {
    return offsets && at.tap < params.layer.geometry.taps();
  }

  PANO_INLINE int offset_group(const TapCursor& at) const {
    return int((first_channel + at.channel + 0.5f) * params.inverse_offset_channels);
  }

  PANO_INLINE Located locate(const TapCursor& at, int group, float& mask) const {
    const DeformConv& l = params.layer;
    const DeformGeometry& g = l.geometry;
    // Factors of 32 bits, since Pascal is slow at wider ones.
    const unsigned long long slot = unsigned(group * g.taps() + at.tap);
    const unsigned step = unsigned(l.offset.stride[1]);
    const float* offset = offsets + slot * (2 * step);
    mask = masks ? __ldg(masks + slot * unsigned(l.mask.stride[1])) : 1;
    return Located(g, top + at.row(params.order) * g.dilation_h,
                   left + at.column(params.order) * g.dilation_w, __ldg(offset),
                   __ldg(offset + step));
  }
};

// The left operand, where the input is channels-last and each quad of channels shares its offsets.
struct QuadSamples {
  SampledPixel pixel;
  const float* input;  // the group's first channel
  TapCursor at;
  int located_until;  // the channel at which other offsets take over
  Corners<float> corners;

  PANO_INLINE QuadSamples(const SampledPixel& own, const float* first)
      : pixel(own), input(first), at(0, own.params.order.channels), located_until(0), corners() {}

  PANO_INLINE void fetch() {
    const DeformConvParams& params = pixel.params;
    if (at.moved || at.channel >= located_until) {
      const int group = pixel.offset_group(at);
      located_until = (group + 1) * params.offset_channels - pixel.first_channel;
      corners.clear();
      if (pixel.has(at)) {
        float mask;
        const Located sample = pixel.locate(at, group, mask);
        corners.move_to(sample, params.layer.geometry.channels / 4, mask);
      }
    }
    corners.fetch(input + at.channel);
    at.advance(params.order);
  }

  PANO_INLINE Quad staged() const { return corners.blended(); }
};

// The left operand for any other input. Each sample is located and gathered alone.
struct SingleSamples {
  SampledPixel pixel;
  const float* input;
  TapCursor at;
  Quad samples;

  PANO_INLINE SingleSamples(const SampledPixel& own, const float* first)
      : pixel(own), input(first), at(0, own.params.order.channels), samples() {}

  PANO_INLINE float sample(const TapCursor& lane) const {
    const View& view = pixel.params.layer.input;
    float mask, weights[4];
    const Located located = pixel.locate(lane, pixel.offset_group(lane), mask);
    Pack<float, 1> corners[4];
    gather_corners(input + Index(lane.channel) * int(view.stride[1]), int(view.stride[3]),
                   located.corners, corners);
    corner_weights(located.fraction_y, located.fraction_x, mask, weights);
    return blend(corners, weights).lane[0];
  }

  PANO_INLINE void fetch() {
    TapCursor lane = at;
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      const float* s = samples.lane;
      samples = {{s[1], s[2], s[3], pixel.has(lane) ? sample(lane) : 0}};
      if (++lane.channel == pixel.params.order.channels) lane.channel = 0, ++lane.tap;
    }
    at.advance(pixel.params.order);
  }

  PANO_INLINE Quad staged() const { return samples; }
};

// A thread has N outputs.
template <class Samples, int N>
__global__ void __launch_bounds__(kThreads, 2) deform_conv_kernel(DeformConvParams params) {
  __shared__ union {
    GemmStage<N> stages[2];
    GemmResults<N> results;
  } smem;
  const DeformConv& l = params.layer;
  const DeformGeometry& g = l.geometry;
  DeformConvTile tile = params.grid.tile<DeformConvTile, N>();
  const unsigned block = blockIdx.x % params.grid.output_blocks;
  const int group = block / params.group_blocks, end = (group + 1) * params.group_outputs;
  tile.channel = group * params.group_outputs + block % params.group_blocks * kColumnGroups * N;

  const SampledPixel pixel(params, tile.entry, group, tile.y + staged_pixel() / tile.kWidth,
                           tile.x + staged_pixel() % tile.kWidth);
  const int depth = g.taps() * params.order.channels, row = tile.channel + Columns<N>::column();
  Accumulator<N> output(l.bias, tile.channel, end);
  output.add_steps(Samples(pixel, floats_at(l.input, tile.entry, pixel.first_channel, 0, 0)),
                   Columns<N>(l.weight + Index(row) * depth, 1, depth, row < end),
                   gemm_steps(depth), smem.stages);
  output.share(smem.results);
  tile.finish<float>(params.epilogue, smem.results, end, g.out_height, g.out_width);
}

}  // namespace cuda
}  // namespace pano
