// DPE and DMLP as whole layers: offsets, samples, the GEMM and its epilogue in one kernel.
//
// A block owns 64 pixels and up to 128 outputs. For a few slots at a time (DPE's taps, DMLP's
// channels), one GEMM predicts offsets and masks, and their samples go straight into a second. So
// neither reaches global memory, and float32 FMAs bound both kernels. Two blocks fit on a
// multiprocessor, so that one computes while the other gathers.
#pragma once

#include "cuda/deform_packing.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/sampling.cuh"

namespace pano {
namespace cuda {

typedef OutputTile<16> DpeTile;
typedef OutputTile<InterleavedWindow::kWidth> DmlpTile;
const int kNarrowColumns = 4, kWideColumns = 8;  // a thread's outputs

struct DeformLayerParams {
  DeformGeometry geometry;
  DeformPacking packing;
  const void* input;  // channels-last, with the packing's channels
  Index entry_step;
  int pixel_step;
  const float* packed;
  float offset_limit;
  Epilogue epilogue;
  unsigned output_blocks, tiles_across, tiles_down;

  template <class Tile, int N>
  PANO_INLINE Tile tile() const {
    const unsigned index = blockIdx.x / output_blocks, row = index / tiles_across;
    const Tile result = {row / tiles_down, int(blockIdx.x % output_blocks) * kColumnGroups * N,
                         int(row % tiles_down) * Tile::kHeight,
                         int(index % tiles_across) * Tile::kWidth};
    return result;
  }

  PANO_INLINE float offset(float predicted) const {
    return clamp(predicted, -offset_limit, offset_limit);
  }
  static PANO_INLINE float mask(float predicted) { return 2 * sigmoid(predicted); }
};

PANO_INLINE int gemm_steps(int depth) { return (depth + kGemmDepth - 1) / kGemmDepth; }

// The tap and the four channels that a thread stages, step by step.
struct TapCursor {
  int tap, channel;
  bool moved;  // to another tap

  PANO_INLINE TapCursor(int first_tap, int channels)
      : tap(first_tap + staged_depth() / channels),
        channel(staged_depth() % channels),
        moved(true) {}

  PANO_INLINE void advance(int channels) {
    channel += kGemmDepth;
    moved = channel >= channels;
#pragma unroll 1
    for (; channel >= channels; channel -= channels) ++tap;
  }
};

// The left operand of DPE's predictor: im2col of one output pixel.
template <class T>
struct PatchSource {
  const DeformLayerParams& params;
  const T* input;
  int y, x;
  TapCursor at;
  int pixel;
  Pack<T, 4> loaded;

  PANO_INLINE void fetch() {
    const DeformGeometry& g = params.geometry;
    if (at.moved) {
      pixel = at.tap < g.taps()
                  ? pixel_at(g, g.tap_row(y, at.tap), column_at(g, g.tap_column(x, at.tap)))
                  : -1;
    }
    const int channel = at.channel;
    at.advance(params.packing.channels);
    loaded = load_pixel<4>(input + channel, params.pixel_step, pixel);
  }

  PANO_INLINE Quad staged() const { return to_floats(loaded); }
};

// The left operand of DPE's second GEMM. A sample is located once for all its channels.
template <class T, int M>
struct SampleSource {
  const DeformLayerParams& params;
  const GemmResults<M>& predicted;
  const T* input;
  int y, x, first_tap, end_tap;
  TapCursor at;
  Pack<int, 4> corners;
  float weights[4];
  Pack<T, 4> loaded[4];

  PANO_INLINE void locate() {
    const DeformGeometry& g = params.geometry;
    const int row = 3 * (at.tap - first_tap), pixel = staged_pixel();
    const Located sample(g, g.tap_row(y, at.tap), g.tap_column(x, at.tap),
                         params.offset(predicted.values[row][pixel]),
                         params.offset(predicted.values[row + 1][pixel]));
    corners = sample.corners;
    corner_weights(sample.fraction_y, sample.fraction_x,
                   params.mask(predicted.values[row + 2][pixel]), weights);
  }

  PANO_INLINE void fetch() {
    if (at.moved) {
#pragma unroll
      for (int c = 0; c < 4; ++c) corners.lane[c] = -1, weights[c] = 0;
      if (at.tap < end_tap) locate();
    }
    const int channel = at.channel;
    at.advance(params.packing.channels);
    gather_corners(input + channel, params.pixel_step, corners, loaded);
  }

  PANO_INLINE Quad staged() const { return blend(loaded, weights); }
};

// A thread has M columns of the predictor, and N of the output.
template <class T, int M, int N>
__global__ void __launch_bounds__(kThreads, 2) dpe_kernel(DeformLayerParams params) {
  struct Passes {
    union {
      GemmStage<M> predictor[2];
      GemmStage<N> output[2];
    } stages;
    GemmResults<M> predicted;
  };
  __shared__ union {
    Passes passes;
    GemmResults<N> results;
  } smem;
  const DeformGeometry& g = params.geometry;
  const PackedMatrix &predictor = params.packing.predictor, &weight = params.packing.weight;
  const DpeTile tile = params.tile<DpeTile, N>();
  const T* input = static_cast<const T*>(params.input) + tile.entry * params.entry_step;
  const int y = tile.y + staged_pixel() / tile.kWidth, x = tile.x + staged_pixel() % tile.kWidth;
  const int channels = params.packing.channels, pass_taps = kColumnGroups * M / 3;

  Accumulator<N> output(weight.bias(params.packed) + tile.channel);
#pragma unroll 1
  for (int tap = 0, column = 0; tap < g.taps(); tap += pass_taps, column += kColumnGroups * M) {
    Accumulator<M> predicted(predictor.bias(params.packed) + column);
    const PatchSource<T> patches = {params, input, y, x, TapCursor(0, channels), -1, {}};
    predicted.run(patches, predictor.row(params.packed, 0) + column, predictor.pitch,
                  gemm_steps(g.taps() * channels), smem.passes.stages.predictor);
    predicted.share(smem.passes.predicted);

    const int end = min(tap + pass_taps, g.taps());
    const SampleSource<T, M> samples = {params, smem.passes.predicted,    input, y,  x, tap,
                                        end,    TapCursor(tap, channels), {},    {}, {}};
    output.run(samples, weight.row(params.packed, tap * channels) + tile.channel, weight.pitch,
               gemm_steps((end - tap) * channels), smem.passes.stages.output);
  }
  output.share(smem.results);
  tile.finish<T>(params.epilogue, smem.results, g.out_channels, g.out_height, g.out_width);
}

// Four channels of DMLP's 3x3 depthwise convolution, at one pixel.
template <class T>
PANO_INLINE Quad depthwise(const DeformLayerParams& params, const T* input, int channel, int y,
                           const int* columns) {
  Quad sums = {};
  if (channel >= params.packing.channels) return sums;
  const float* filter = params.packed + params.packing.depthwise + 9 * channel;
#pragma unroll
  for (int tap = 0; tap < 9; ++tap) {
    const int pixel = pixel_at(params.geometry, y + tap / 3 - 1, columns[tap % 3]);
    const Quad values = to_floats(load_pixel<4>(input + channel, params.pixel_step, pixel));
    const Quad weights = load_pack<4>(filter + 4 * tap, true);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.lane[i] += values.lane[i] * weights.lane[i];
  }
  return sums;
}

// Offsets stay in the registers that accumulate them. Those leave no room to fetch ahead.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) dmlp_kernel(DeformLayerParams params) {
  struct Sampling {
    GemmStage<kWideColumns> stage;
    InterleavedWindow window;
  };
  __shared__ union {
    GemmStage<kMlpColumns> stages[2];
    Sampling sampling;
    GemmResults<kWideColumns> results;
  } smem;
  const DeformGeometry& g = params.geometry;
  const PackedMatrix &predictor = params.packing.predictor, &weight = params.packing.weight;
  const DmlpTile tile = params.tile<DmlpTile, kWideColumns>();
  const T* input = static_cast<const T*>(params.input) + tile.entry * params.entry_step;
  const int channels = params.packing.channels;

  Accumulator<kWideColumns> output(weight.bias(params.packed) + tile.channel);
#pragma unroll 1
  for (int first = 0; first < channels; first += kMlpPassChannels) {
    const int y = tile.y + staged_pixel() / tile.kWidth, x = tile.x + staged_pixel() % tile.kWidth;
    const int columns[] = {column_at(g, x - 1), column_at(g, x), column_at(g, x + 1)};
    Accumulator<kMlpColumns> predicted(predictor.bias(params.packed) + 3 * first);
#pragma unroll 1
    for (int depth = 0; depth < channels; depth += kGemmDepth) {
      GemmStage<kMlpColumns>& stage = smem.stages[depth / kGemmDepth % 2];
      WeightTile<kMlpColumns> weights;
      weights.fetch(predictor.row(params.packed, depth) + 3 * first, predictor.pitch);
      stage.put(weights);
      stage.put(depthwise(params, input, depth + staged_depth(), y, columns));
      __syncthreads();
      predicted.add(stage);
    }
    __syncthreads();

    const int end = min(first + kMlpPassChannels, channels);
#pragma unroll 1
    for (int depth = first; depth < end; depth += kGemmDepth) {
      smem.sampling.window.fill(g, input + depth, params.pixel_step, channels - depth, tile.y,
                                tile.x);
      __syncthreads();
      WeightTile<kWideColumns> weights;
      weights.fetch(weight.row(params.packed, depth) + tile.channel, weight.pitch);
      const int plane = column_group(), pixel = first_own_pixel();
      Quad samples = {};
      if (depth + plane < channels) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          samples.lane[i] = smem.sampling.window.sample(
              g, plane, input + depth + plane, params.pixel_step, tile.y, tile.x,
              pixel / tile.kWidth, pixel % tile.kWidth + i,
              params.offset(predicted.columns[0].lane[i]),
              params.offset(predicted.columns[4].lane[i]),
              params.mask(predicted.columns[8].lane[i]));
        }
      }
      smem.sampling.stage.put_own(plane, samples);
      smem.sampling.stage.put(weights);
      __syncthreads();
      output.add(smem.sampling.stage);
      // Registers cannot be indexed, so the next 16 channels' predictions move to the front.
#pragma unroll
      for (int j = 0; j < kMlpColumns; ++j) {
        if (j % 4 < 3) predicted.columns[j] = predicted.columns[j + 1];
      }
    }
    __syncthreads();
  }
  output.share(smem.results);
  tile.finish<T>(params.epilogue, smem.results, g.out_channels, g.out_height, g.out_width);
}

}  // namespace cuda
}  // namespace pano
