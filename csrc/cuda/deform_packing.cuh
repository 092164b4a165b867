// The weights of DPE and DMLP, in the order that deform_layer.cuh reads them.
#pragma once

#include "cuda/api.h"
#include "cuda/gemm.cuh"

namespace pano {
namespace cuda {

// Each pass of the predictor's GEMM gives a y, an x and a mask for some slots: DPE's taps, or
// DMLP's channels. These are a thread's columns in a pass.
const int kFewTapColumns = 2, kManyTapColumns = 5, kMlpColumns = 12;
const int kMlpPassChannels = kColumnGroups * kMlpColumns / 3;

// The width of a panel of the weight.
const int kPanelOutputs = kColumnGroups * kWideColumns;

// Row-major panels, one after another. Each has a row of biases, then a row for each tap and padded
// channel, then rows of zeros.
struct PackedMatrix {
  Index start, panel_floats;
  int panel_width;

  PANO_INLINE const float* panel(const float* packed, int index) const {
    return packed + start + index * panel_floats;
  }
};

struct DeformPacking {
  int channels;                    // padded to a multiple of 4
  PackedMatrix predictor, weight;  // The predictor has a panel for each pass.
  Index depthwise;                 // the start of DMLP's [channels / 4, 9, 4]
  Index floats;
};

struct DeformPackParams {
  DeformFilter filter;
  DeformWeights weights;
  DeformPacking packing;
  float* packed;
};

PANO_INLINE float element(const View& view, bool exists, int output, int channel, int y, int x) {
  const Index index = view.at(output, channel, y, x);
  const bool present = exists && view.data;
  float value;
  load<1>(view, &index, &present, &value);
  return value;
}

// Which of the predictor's outputs a column holds, or -1.
PANO_INLINE int predictor_output(const DeformFilter& filter, int pass_columns, int column) {
  const int pass_slots = pass_columns / 3, within = column % pass_columns;
  const int slots = filter.mlp ? filter.channels : filter.side * filter.side;
  // In DMLP a thread ends up with all three values of one channel in every 16.
  const int local = filter.mlp ? within % 4 * kColumnGroups + within % pass_slots / 4 : within / 3;
  const int value = filter.mlp ? within / pass_slots : within % 3;
  const int slot = column / pass_columns * pass_slots + local;
  return local >= pass_slots || slot >= slots ? -1
         : value < 2                          ? 2 * slot + value
                                              : 2 * slots + slot;
}

// A thread for each packed value.
__global__ void __launch_bounds__(kThreads) deform_pack_kernel(DeformPackParams params) {
  const DeformFilter& filter = params.filter;
  const DeformPacking& packing = params.packing;
  const DeformWeights& w = params.weights;
  const Index index = Index(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= packing.floats) return;
  if (index >= packing.depthwise) {
    const int within = int(index - packing.depthwise), tap = within / 4 % 9;
    const int channel = within / 36 * 4 + within % 4;
    params.packed[index] =
        element(w.depthwise, channel < filter.channels, channel, 0, tap / 3, tap % 3);
    return;
  }
  const bool predicts = index < packing.weight.start;
  const PackedMatrix matrix = predicts ? packing.predictor : packing.weight;
  const Index within = (index - matrix.start) % matrix.panel_floats;
  const int panel = int((index - matrix.start) / matrix.panel_floats);
  const int depth = int(within / matrix.panel_width) - 1;
  const int column = panel * matrix.panel_width + int(within % matrix.panel_width);
  const int output = predicts ? predictor_output(filter, matrix.panel_width, column)
                     : column < filter.outputs ? column
                                               : -1;
  const int tap = depth / packing.channels, channel = depth % packing.channels;
  const bool exists = output >= 0 && tap < filter.side * filter.side && channel < filter.channels;
  const View bias = predicts ? w.predictor_bias : w.bias,
             weight = predicts ? w.predictor : w.weight;
  params.packed[index] =
      depth < 0 ? element(bias, output >= 0, output, 0, 0, 0)
                : element(weight, exists, output, channel, tap / filter.side, tap % filter.side);
}

}  // namespace cuda
}  // namespace pano
