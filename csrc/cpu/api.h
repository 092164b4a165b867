// The CPU kernels, as one table of functions per instruction set.
#pragma once

#include <string>
#include <vector>

#include "common/deform.h"
#include "common/epilogue.h"
#include "common/lines.h"
#include "common/resample.h"
#include "common/upsample.h"

// The assemblers of older compilers lack these instructions.
#if __GNUC__ >= 11 || __clang_major__ >= 12
#define PANO_ASSEMBLES_AVX_VNNI 1
#else
#define PANO_ASSEMBLES_AVX_VNNI 0
#endif

namespace pano::cpu {

// A kernel given no workspace does nothing, and returns how many floats of it the call needs.
struct Resources {
  int threads;
  float* workspace;
};

// The weight, and its gradient, are contiguous.
struct DeformTensors {
  View input, offset, weight, bias, mask;
};

// `depth` and `channels` are a head's. The forward pass also multiplies bfloat16 or, without a
// bias, int16. `depth` is then even.
struct AttentionSizes {
  Index batch;
  int heads, depth, channels, queries, keys;
  float scale;
  int operands;
};

// Each is [batch, channels, pixels]. A bias is float32 [batch, heads, keys, queries], with adjacent
// queries in whole vectors, and in units of log 2.
struct AttentionTensors {
  View query, key, value, output;
};

struct MatrixSizes {
  Index batch;
  int rows, columns, pixels;
  bool unit;  // whether pixels are first scaled to unit length
};

// Matrices are float32. The second term, and `through`, may be absent.
struct MixTensors {
  View output, through, matrices[2], maps[2];
};

// A uint8 q stands for (q − zero_point) · scale.
struct QParams {
  float scale;
  int zero_point;
};

// Here its output and residual may also be uint8, with adjacent channels.
struct Epilogue : pano::Epilogue {
  QParams output_qparams, residual_qparams;
};

// What each 32-bit word of a GEMM's operands holds, as in ops/fused/packing.py: one float32, two
// bfloat16, four bytes, which are unsigned on the left, or two int16.
enum Operands {
  kFloats,
  kBf16,
  kInt8,
  kInt8In16Bits,  // for weights that cannot overflow them
  kInt8ByDotProduct,
  kInt16,
  kInt16ByDotProduct,
  kKindsOfOperands
};

// The right operand of a GEMM, as ops/fused/packing.py lays it out:
// [groups, panels, components, depth, panel_width]. `depth` and `outputs` are a group's.
struct PackedMatrix {
  const float *weights, *bias;  // Both are null for an absent layer.
  int depth, outputs, panel_width;
  int components;  // 6 for Winograd's transform along one axis, and else 1
  int operands;
  // With integers: each output's scale, laid out as the bias, and how the left operand is rounded.
  // A scale of 0 there says that the input is uint8. The depth then counts words, as do the
  // channels and strides of a direct convolution.
  const float* scales;
  QParams left;
  bool skips_padding;  // whether padding adds nothing to the accumulators
};

// x * scale + shift. Either may be absent, and has stride 0 where it is broadcast.
struct Affine {
  View scale, shift;
};

enum Algorithm { kDirect, kWinogradDown, kWinogradAcross, kWinograd2d };

// Only a 1×1 convolution has a prologue: activation(affine(input)).
struct Convolution {
  DeformGeometry geometry;
  View input;
  PackedMatrix weights;
  int algorithm;
  Affine prologue;
  Activation prologue_activation;
};

// For each 16 channels: their weights by kernel row, channel of a group and kernel column, and then
// their biases.
// Groups of 4 or 8 channels need a kernel 3 wide and undilated, a stride of at most 2, and
// channels in multiples of 16.
struct Depthwise {
  const float* weights;
  int group;
  Activation activation;
};

// Any of its three layers may be absent. The geometry is the depthwise layer's.
struct InvertedResidual {
  DeformGeometry geometry;
  View input;
  float epsilon;  // of a LayerNorm ahead of `expand`; negative for none
  PackedMatrix expand;
  Activation activation;
  Depthwise depthwise;
  PackedMatrix project;
};

// In the order of POOLS in ops/fused/pool.py.
enum PoolKind { kMax, kAverage, kAverageWithPadding, kAdaptiveAverage };

// DPE's has no depthwise weights.
struct Predictor {
  Depthwise depthwise;
  PackedMatrix weights;
  float limit;
};

// Every kernel, with its arguments ahead of Resources. Those that cuda/api.h has too are described
// there; here, gradients need not start at zero, and the loss has a pair of sums for each source
// row. The fused inference kernels, from conv2d on, take float32 with adjacent channels. `affine`
// and `pool2d` also read uint8, as whole numbers.
// clang-format off
#define PANO_CPU_KERNELS(X) \
  X(deform_forward, const DeformGeometry&, const DeformTensors&, const View& output, \
    Index window_bytes) \
  X(deform_backward, const DeformGeometry&, const DeformTensors&, const View& grad_output, \
    const DeformTensors& gradients, Index window_bytes) \
  X(position_forward, const AttentionSizes&, const AttentionTensors&, const View& bias, \
    Address<float> logsumexp) \
  X(position_backward, const AttentionSizes&, const AttentionTensors&, Address<float> logsumexp, \
    const AttentionTensors& gradients) \
  X(gram, const MatrixSizes&, const View& left, const View& right, bool symmetric, int parts, \
    Address<float> sums) \
  X(mix, const MatrixSizes&, const MixTensors&) \
  X(upsample_argmax, const Resize&, Address<Index> classes) \
  X(upsample_loss, const Resize&, const LossTensors&, Address<float> sums) \
  X(upsample_loss_backward, const Resize&, const LossTensors&, Address<float> factor, \
    const View& gradient) \
  X(remap_forward, const Remap&, const View& output) \
  X(remap_backward, const Remap&, const View& upstream, const RemapGradients&) \
  X(stitch_forward, const Stitch&, const View& output) \
  X(stitch_backward, const Stitch&, const View& upstream) \
  X(stitch_labels, const Stitch&, Index unseen, const View& output) \
  X(boundary_forward, const Lines&, Address<float> map) \
  X(boundary_backward, const Lines&, Address<float> sums) \
  X(conv2d, const Convolution&, const Epilogue&) \
  X(conv2d_winograd, const Convolution&, const Epilogue&) \
  X(inverted_residual, const InvertedResidual&, const Epilogue&) \
  X(deform_layer, const DeformGeometry&, const DeformTensors&, const Predictor&, \
    const PackedMatrix& weights_if_packed, const Epilogue&, Index window_bytes) \
  X(affine, const DeformGeometry&, const View& input_of_any_layout, const Affine&, const Epilogue&) \
  X(layer_norm, const DeformGeometry&, const View& input, float epsilon, const Affine&, \
    const Epilogue&) \
  X(global_average, const DeformGeometry&, const View& input, const View& output) \
  X(group_norm_affine, const DeformGeometry&, const View& input, float epsilon, const Affine&, \
    const Affine& output) \
  X(pool2d, const DeformGeometry&, const View& input, int kind, const Affine&, const Epilogue&) \
  X(resize, const Resize&, bool nearest, const Epilogue&)
// clang-format on

struct Kernels {
#define PANO_FIELD(name, ...) Index (*name)(__VA_ARGS__, Resources);
  PANO_CPU_KERNELS(PANO_FIELD)
#undef PANO_FIELD
};

// Those that were built and that this CPU has, the widest last.
std::vector<std::string> instruction_sets();

bool has_bfloat16();

// VNNI, or Arm's dot product.
bool has_dot_product(const std::string& instruction_set);

const Kernels& kernels(const std::string& instruction_set);

// Asks for large pages behind memory about to be filled, which saves most of its page faults.
void prefer_large_pages(void* data, size_t bytes);

}  // namespace pano::cpu
