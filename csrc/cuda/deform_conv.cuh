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
  int group_outputs;
  unsigned group_blocks;
  TileGrid grid;
};

// The output pixel whose samples a thread stages.
struct SampledPixel {
  const DeformConvParams& params;
  Index entry;
  int first_channel, y, x;  // The channel is the group's first.

  PANO_INLINE bool has(const TapCursor& at) const {
    const DeformGeometry& g = params.layer.geometry;
    return y < g.out_height && x < g.out_width && at.tap < g.taps();
  }

  PANO_INLINE int offset_group(const TapCursor& at) const {
    return unsigned(first_channel + at.channel) / params.offset_channels;
  }

  PANO_INLINE Located locate(const TapCursor& at, int group, float& mask) const {
    const DeformConv& l = params.layer;
    const DeformGeometry& g = l.geometry;
    const int slot = group * g.taps() + at.tap;
    const float* offset = floats_at(l.offset, entry, 2 * slot, y, x);
    mask = l.mask.data ? __ldg(floats_at(l.mask, entry, slot, y, x)) : 1;
    return Located(g, g.tap_row(y, 0) + at.row(params.order) * g.dilation_h,
                   g.tap_column(x, 0) + at.column(params.order) * g.dilation_w, __ldg(offset),
                   __ldg(offset + l.offset.stride[1]));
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
    gather_corners(input + lane.channel * view.stride[1], int(view.stride[3]), located.corners,
                   corners);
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

  const SampledPixel pixel = {params, tile.entry, group * params.order.channels,
                              tile.y + staged_pixel() / tile.kWidth,
                              tile.x + staged_pixel() % tile.kWidth};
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
