// DPE and DMLP as whole layers: offsets, samples, the GEMM and its epilogue in one kernel.
//
// A block owns 64 pixels and up to 128 outputs. For a few slots at a time (DPE's taps, DMLP's
// channels), one GEMM predicts offsets and masks, and their samples go straight into a second. So
// neither reaches global memory, and float32 FMAs bound both kernels. Two blocks fit on a
// multiprocessor, so that one computes while the other gathers.
#pragma once

#include "cuda/deform_packing.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/taps.cuh"

namespace pano {
namespace cuda {

typedef OutputTile<16> DpeTile;
typedef OutputTile<InterleavedWindow::kWidth> DmlpTile;

struct DeformLayerParams {
  DeformGeometry geometry;
  DeformPacking packing;
  const void* input;  // channels-last, with the packing's channels
  Index entry_step;
  int pixel_quads;  // the stride between pixels, over 4
  const float* packed;
  TapOrder order;
  float offset_limit;
  Epilogue epilogue;
  TileGrid grid;

  // The bias of `output`, with its rows of the weight below it.
  PANO_INLINE const float* weight_panel(int output) const {
    return packing.weight.panel(packed, output / kPanelOutputs) + output % kPanelOutputs;
  }

  PANO_INLINE float offset(float predicted) const {
    return clamp(predicted, -offset_limit, offset_limit);
  }
  static PANO_INLINE float mask(float predicted) { return 2 * sigmoid(predicted); }
};

// The left operand of DPE's predictor: im2col of one output pixel.
template <class T>
struct PatchSource {
  const DeformLayerParams& params;
  const T* input;
  int top, left;  // where its first tap reads
  TapCursor at;
  int quad;
  Pack<T, 4> loaded;

  PANO_INLINE void fetch() {
    const DeformGeometry& g = params.geometry;
    if (at.moved) {
      const int row = at.row(params.order), column = column_at(g, left + at.column(params.order));
      quad = row < g.kernel_h ? pixel_at(g, top + row, column) * params.pixel_quads : -1;
    }
    loaded = load_quad(input + at.channel, quad);
    at.advance(params.order);
  }

  PANO_INLINE Quad staged() const { return to_floats(loaded); }
};

// The left operand of DPE's second GEMM. A sample is located once for all its channels.
template <class T, int M>
struct SampleSource {
  const DeformLayerParams& params;
  const GemmResults<M>& predicted;
  const T* input;
  int top, left, first_tap, end_tap;
  TapCursor at;
  Corners<T> corners;

  PANO_INLINE void locate() {
    const DeformGeometry& g = params.geometry;
    const int row = 3 * (at.tap - first_tap), pixel = staged_pixel();
    const Located sample(g, top + at.row(params.order), left + at.column(params.order),
                         params.offset(predicted.values[row][pixel]),
                         params.offset(predicted.values[row + 1][pixel]));
    corners.move_to(sample, params.pixel_quads, params.mask(predicted.values[row + 2][pixel]));
  }

  PANO_INLINE void fetch() {
    if (at.moved) {
      corners.clear();
      if (at.tap < end_tap) locate();
    }
    corners.fetch(input + at.channel);
    at.advance(params.order);
  }

  PANO_INLINE Quad staged() const { return corners.blended(); }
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
  const DpeTile tile = params.grid.tile<DpeTile, N>();
  const T* input = static_cast<const T*>(params.input) + tile.entry * params.entry_step;
  const int top = g.tap_row(tile.y + staged_pixel() / tile.kWidth, 0);
  const int left = g.tap_column(tile.x + staged_pixel() % tile.kWidth, 0);
  const int channels = params.packing.channels;
  const int pass_columns = kColumnGroups * M, pass_taps = pass_columns / 3;

  const float* weight = params.weight_panel(tile.channel);
  Accumulator<N> output(weight);
#pragma unroll 1
  for (int tap = 0; tap < g.taps(); tap += pass_taps) {
    const float* predictor = params.packing.predictor.panel(params.packed, tap / pass_taps);
    Accumulator<M> predicted(predictor);
    const PatchSource<T> patches = {params, input, top, left, TapCursor(0, channels), -1, {}};
    predicted.template run<pass_columns>(patches, predictor + pass_columns,
                                         gemm_steps(g.taps() * channels),
                                         smem.passes.stages.predictor);
    predicted.share(smem.passes.predicted);

    const int end = min(tap + pass_taps, g.taps());
    const SampleSource<T, M> samples = {params, smem.passes.predicted,    input, top, left, tap,
                                        end,    TapCursor(tap, channels), {}};
    output.template run<kPanelOutputs>(samples, weight + Index(1 + tap * channels) * kPanelOutputs,
                                       gemm_steps((end - tap) * channels),
                                       smem.passes.stages.output);
  }
  output.share(smem.results);
  tile.finish<T>(params.epilogue, smem.results, g.out_channels, g.out_height, g.out_width);
}

// DMLP's 3x3 depthwise convolution, at one pixel.
struct Depthwise {
  int first_row;    // in vectors, like the rest
  int columns[3];   // within a row
  unsigned inside;  // a bit for each tap

  PANO_INLINE Depthwise(const DeformLayerParams& params, int y, int x) : inside(0) {
    const DeformGeometry& g = params.geometry;
    first_row = (min(y, g.height) - 1) * g.width * params.pixel_quads;
#pragma unroll
    for (int j = 0; j < 3; ++j) {
      const int column = column_at(g, x + j - 1);
      columns[j] = column * params.pixel_quads;
#pragma unroll
      for (int i = 0; i < 3; ++i) inside |= (pixel_at(g, y + i - 1, column) >= 0) << (3 * i + j);
    }
  }

  // Four channels.
  template <class T>
  PANO_INLINE Quad at(const DeformLayerParams& params, const T* input, int channel) const {
    Quad sums = {};
    if (channel >= params.packing.channels) return sums;
    const float* filter = params.packed + params.packing.depthwise + 9 * channel;
    const Index row_step = 4 * Index(params.geometry.width * params.pixel_quads);
    const T* row = input + channel + 4 * Index(first_row);
#pragma unroll
    for (int tap = 0; tap < 9; ++tap) {
      const Quad values = gather<4>(row + 4 * Index(columns[tap % 3]), inside >> tap & 1);
      const Quad weights = load_pack<4>(filter + 4 * tap, true);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.lane[i] += values.lane[i] * weights.lane[i];
      if (tap % 3 == 2) row += row_step;
    }
    return sums;
  }
};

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
  const DmlpTile tile = params.grid.tile<DmlpTile, kWideColumns>();
  const T* input = static_cast<const T*>(params.input) + tile.entry * params.entry_step;
  const int channels = params.packing.channels;

  Accumulator<kWideColumns> output(params.weight_panel(tile.channel));
#pragma unroll 1
  for (int first = 0; first < channels; first += kMlpPassChannels) {
    const Depthwise depthwise(params, tile.y + staged_pixel() / tile.kWidth,
                              tile.x + staged_pixel() % tile.kWidth);
    const int pass_columns = kColumnGroups * kMlpColumns;
    const float* predictor =
        params.packing.predictor.panel(params.packed, first / kMlpPassChannels);
    Accumulator<kMlpColumns> predicted(predictor);
#pragma unroll 1
    for (int depth = 0; depth < channels; depth += kGemmDepth) {
      GemmStage<kMlpColumns>& stage = smem.stages[depth / kGemmDepth % 2];
      WeightTile<kMlpColumns> weights;
      weights.fetch<pass_columns>(predictor + Index(1 + depth) * pass_columns);
      stage.put(weights);
      stage.put(depthwise.at(params, input, depth + staged_depth()));
      __syncthreads();
      predicted.add(stage);
    }
    __syncthreads();

    const int end = min(first + kMlpPassChannels, channels);
#pragma unroll 1
    for (int depth = first; depth < end; depth += kGemmDepth) {
      smem.sampling.window.fill(g, input + depth, 4 * params.pixel_quads, channels - depth, tile.y,
                                tile.x);
      __syncthreads();
      WeightTile<kWideColumns> weights;
      weights.fetch<kPanelOutputs>(params.weight_panel(tile.channel) +
                                   Index(1 + depth) * kPanelOutputs);
      const int plane = column_group(), pixel = first_own_pixel();
      Quad samples = {};
      if (depth + plane < channels) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          samples.lane[i] = smem.sampling.window.sample(
              g, plane, input + depth + plane, 4 * params.pixel_quads, tile.y, tile.x,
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
