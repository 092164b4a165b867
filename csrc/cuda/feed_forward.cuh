// LayerNorm, 1x1, 3x3 depthwise and 1x1 convolutions in one kernel, bound by float32 FMAs.
//
// A block owns 4x16 pixels and up to 128 outputs. For 64 hidden channels at a time, one GEMM
// expands the tile and its halo into shared memory, and the depthwise filter feeds a second GEMM
// from there. Expanding the halo again costs less than writing the hidden feature map and reading
// it back.
#pragma once

#include "cuda/api.h"
#include "cuda/epilogue.cuh"
#include "cuda/operands.cuh"

namespace pano {
namespace cuda {

typedef OutputTile<16> FeedForwardTile;

// The tile with its halo, row by row, is the columns of the first GEMM; a thread has 7.
const int kHaloWidth = FeedForwardTile::kWidth + 2, kHaloHeight = FeedForwardTile::kHeight + 2;
const int kHaloColumns = 7, kHiddenPass = kGemmPixels;

struct FeedForwardParams {
  FeedForward layer;
  Epilogue epilogue;
  TileGrid grid;
};

struct HaloPixel {
  int y, x;
  bool inside;

  PANO_INLINE HaloPixel(const FeedForward& l, const FeedForwardTile& tile, int column)
      : y(tile.y - 1 + column / kHaloWidth),
        x(tile.x - 1 + column % kHaloWidth),
        inside(column < kHaloHeight * kHaloWidth && y >= 0 && y < l.height && x >= 0 &&
               x < l.width) {}
};

struct alignas(8) HiddenTile {
  // Adjacent channels start 16 banks apart, which frees the filter's loads of conflicts.
  static const int kPitch = kColumnGroups * kHaloColumns + 2;
  float cells[4][kHiddenPass / 4 * kPitch + 16];

  PANO_INLINE float* plane(int channel) { return cells[channel % 4] + channel / 4 * kPitch; }

  // Activates the channels from `first` on. Columns without a bit in `inside` are the zero padding.
  PANO_INLINE void put(const FeedForward& l, int first, const Accumulator<kHaloColumns>& expanded,
                       unsigned inside) {
    const int row = first_own_pixel() / 4 * kPitch;
#pragma unroll
    for (int j = 0; j < kHaloColumns; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        cells[i][row + expanded.column(j)] = inside >> j & 1 ? expanded.columns[j].lane[i] : 0;
    }
    if (l.expand_activation.kind == kIdentity) return;
    // From shared memory, so that the activations' code exists once.
#pragma unroll 1
    for (int j = 0; j < kHaloColumns; ++j) {
      if (!(inside >> j & 1)) continue;
      const int cell = row + expanded.column(j);
      Quad values = {{cells[0][cell], cells[1][cell], cells[2][cell], cells[3][cell]}};
      activate(l.expand_activation, values, first + first_own_pixel(), l.hidden - 1);
#pragma unroll
      for (int i = 0; i < 4; ++i) cells[i][cell] = values.lane[i];
    }
  }

  // The activated filter of one channel, at the thread's own four pixels.
  PANO_INLINE Quad filtered(const FeedForward& l, int channel) {
    const int pixel = first_own_pixel(), known = min(channel, l.hidden - 1);
    const float* window = plane(channel % kHiddenPass) +
                          pixel / FeedForwardTile::kWidth * kHaloWidth +
                          pixel % FeedForwardTile::kWidth;
    const float *filter = l.depthwise + 9 * known,
                bias = optional(l.depthwise_bias, known, l.hidden, 0);
    Quad sums = {{bias, bias, bias, bias}};
#pragma unroll
    for (int y = 0; y < 3; ++y) {
      Pack<float, 2> row[3];
#pragma unroll
      for (int i = 0; i < 3; ++i)
        row[i] = *reinterpret_cast<const Pack<float, 2>*>(window + y * kHaloWidth + 2 * i);
#pragma unroll
      for (int x = 0; x < 3; ++x) {
        const float weight = __ldg(filter + 3 * y + x);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums.lane[i] += row[(x + i) / 2].lane[(x + i) % 2] * weight;
      }
    }
    activate(l.depthwise_activation, sums, known, known);
    return sums;
  }
};

// A thread has N outputs.
template <int N>
__global__ void __launch_bounds__(kThreads, 2) feed_forward_kernel(FeedForwardParams params) {
  struct Passes {
    union {
      GemmStage<kHaloColumns> stages[2];
      HiddenTile hidden;
    } expand;
    GemmStage<N> project;
  };
  __shared__ union {
    float partials[kThreads];
    Passes passes;
    GemmResults<N> results;
  } smem;
  const FeedForward& l = params.layer;
  const FeedForwardTile tile = params.grid.tile<FeedForwardTile, N>();
  const HaloPixel own(l, tile, Columns<kHaloColumns>::column());
  const Columns<kHaloColumns> input(floats_at(l.input, tile.entry, 0, own.y, own.x),
                                    l.input.stride[1], l.channels, own.inside);
  const StandardizedColumns<kHaloColumns> pixels(input, l.channels, l.epsilon, smem.partials);
  unsigned inside = 0;
#pragma unroll
  for (int j = 0; j < kHaloColumns; ++j)
    inside |= HaloPixel(l, tile, Accumulator<kHaloColumns>::column(j)).inside << j;

  Accumulator<N> output(l.project_bias, tile.channel, l.outputs);
#pragma unroll 1
  for (int first = 0; first < l.hidden; first += kHiddenPass) {
    Quad bias;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      bias.lane[i] = optional(l.expand_bias, first + first_own_pixel() + i, l.hidden, 0);
    Accumulator<kHaloColumns> expanded(bias);
    expanded.add_steps(MatrixRows(l.expand, first + staged_pixel(), l.hidden, l.channels), pixels,
                       gemm_steps(l.channels), smem.passes.expand.stages);
    smem.passes.expand.hidden.put(l, first, expanded, inside);
    __syncthreads();

    const int row = tile.channel + Columns<N>::column();
    Columns<N> weights(l.project + Index(row) * l.hidden + first, 1, l.hidden - first,
                       row < l.outputs);
#pragma unroll 1
    for (int depth = first; depth < min(first + kHiddenPass, l.hidden); depth += kGemmDepth) {
      weights.fetch();
      const Quad filtered = smem.passes.expand.hidden.filtered(l, depth + column_group());
      __syncthreads();
      smem.passes.project.put_own(column_group(), filtered);
      weights.put(smem.passes.project);
      __syncthreads();
      output.add(smem.passes.project);
    }
  }
  __syncthreads();
  output.share(smem.results);
  tile.finish<float>(params.epilogue, smem.results, l.outputs, l.height, l.width);
}

}  // namespace cuda
}  // namespace pano
