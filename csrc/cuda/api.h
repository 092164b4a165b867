// What the host calls. Every function only enqueues work, and throws if it cannot.
#pragma once

#include "common/deform.h"
#include "common/epilogue.h"
#include "common/lines.h"
#include "common/resample.h"
#include "common/upsample.h"

namespace pano {
namespace cuda {

struct Queue {
  int device;
  void* stream;
};

// Null if this build's kernels run on `device`, else CUDA's reason.
const char* probe(int device);

// Copies between dense tensors of any type and either format, cutting or zero-padding each of
// `runs` runs of channels.
struct ChannelCopy {
  View target, source;
  Index batch, pixels;
  int runs, target_run, source_run;
};

void copy_channels(const ChannelCopy& copy, Queue queue);

// A box of output pixels, and the float32 im2col matrix that holds a row of samples for each.
struct DeformTile {
  DeformGeometry geometry;  // with the box's batch, out_height and out_width
  int first_y, first_x;
  int segment;         // channels that share a weight group and an offset group...
  int padded_segment;  // ...and their padded width in the packed input and in a row
  bool planar;         // the input is [B, C, H, W], not packed, and the matrix is transposed
  int group_columns;   // a weight group's samples, then any columns that the kernels leave alone
  View input, offset, mask;
  float* columns;
};

struct DeformTileGradients {
  float* input;  // laid out like the input, and added to
  View offset, mask;
  bool resample;        // leave the samples in `columns`, for the weight's gradient
  bool vector_atomics;  // whether the GPU adds four floats at once
};

// Fills `columns` with the masked samples.
void deform_sample(const DeformTile& tile, Queue queue);

// Scatters the gradient of those samples from `columns` to the input, offsets and mask.
void deform_scatter(const DeformTile& tile, const DeformTileGradients& gradients, Queue queue);

// The weights of DPE or, if `mlp`, of DMLP, whose `side` is 1; ops/fused/deform_layer.py defines
// both.
struct DeformFilter {
  int channels, outputs, side;
  bool mlp;
};

// In torch's shapes. Either bias may be absent, and only DMLP has `depthwise`.
struct DeformWeights {
  View weight, bias, depthwise, predictor, predictor_bias;
};

struct DeformLayer {
  DeformFilter filter;
  View input;  // [batch, channels, pixels]
  Index batch;
  int height, width, stride;
  bool wrap;
  float offset_limit;

  int out_side(int side) const { return (side - filter.side % 2) / stride + 1; }
};

Index deform_layer_packed_floats(const DeformFilter& filter);

// `packed` is aligned to 16 bytes, and serves inputs of any size and type.
void deform_layer_pack(const DeformFilter& filter, const DeformWeights& weights,
                       Address<float> packed, Queue queue);

// Zero where the kernels read the input in place: channels-last, in aligned vectors of four.
Index deform_layer_workspace_floats(const DeformLayer& layer);

// The output and residual have the input's type. `workspace` is aligned to 16 bytes.
void deform_layer(const DeformLayer& layer, Address<float> packed, const Epilogue& epilogue,
                  Address<float> workspace, Queue queue);

// The four layers below take dense float32 feature maps of either format, and unpacked weights. Any
// bias may be null.

struct DeformConv {
  DeformGeometry geometry;
  View input, offset, mask;
  const float *weight, *bias;  // The weight is [outputs, taps, channels / groups].
};

// For a channels-last copy of an input that would be read in vectors of four if it were one.
Index deform_conv_workspace_floats(const DeformConv& layer);

void deform_conv(const DeformConv& layer, const Epilogue& epilogue, Address<float> workspace,
                 Queue queue);

struct Attention {
  static const int kMaxDepth = 64;
  View input, key, value;
  const float *query, *query_bias;  // [heads * depth, channels]; null if the input is the query
  Index batch;
  int channels, queries, keys, heads;
  int depth, values;  // of one head
  float scale;
};

Index attention_workspace_floats(const Attention& layer);

void attention(const Attention& layer, const Epilogue& epilogue, Address<float> workspace,
               Queue queue);

// ops/fused/inverted_residual.py defines it. The depthwise filter is 3x3, padded by 1.
struct FeedForward {
  View input;
  Index batch;
  int channels, hidden, outputs, height, width;
  float epsilon;
  const float *expand, *expand_bias, *depthwise, *depthwise_bias, *project, *project_bias;
  Activation expand_activation, depthwise_activation;
};

void feed_forward(const FeedForward& layer, const Epilogue& epilogue, Queue queue);

struct LayerNorm {
  View input;
  Index batch;
  int channels, pixels;
  float epsilon;
  const float *weight, *bias;  // The weight may be null too.
};

void layer_norm(const LayerNorm& layer, const Epilogue& epilogue, Queue queue);

// Feature maps of one batch size and one number of channels.
struct ResizedSum {
  static const int kMaxTerms = 8;
  Resize terms[kMaxTerms];  // all to the same size
  int count;
};

// Writes their sum, as contiguous float32.
void resized_sum(const ResizedSum& sum, Address<float> output, Queue queue);

void upsample_argmax(const Resize& resize, Address<Index> classes, Queue queue);

void upsample_labels(const Resize& resize, const ByteLabels& labels, Queue queue);

// Fills `logsumexp`, and a (loss, weight) pair of `partials` for each source row and 256 output
// columns.
void upsample_loss(const Resize& resize, const LossTensors& loss, Address<float> partials,
                   Queue queue);

// Writes the gradient of the summed loss, times the one value at `scale`.
void upsample_loss_backward(const Resize& resize, const LossTensors& loss, Address<float> scale,
                            const View& gradient, Queue queue);

void remap_forward(const Remap& remap, const View& output, Queue queue);

// Adds to the image's gradient, and writes that of the coordinates.
void remap_backward(const Remap& remap, const View& grad_output, const RemapGradients& gradients,
                    Queue queue);

// The output has the frames' type or, with `affine`, which is for uint8 frames only, float32.
void stitch_forward(const Stitch& stitch, const View& output, Queue queue);

// The frames of `stitch` are float32 gradients to add to; one that is absent is skipped.
void stitch_backward(const Stitch& stitch, const View& grad_output, Queue queue);

// Gives each pixel the nearest label in its top-weighted camera, or `unseen`.
void stitch_labels(const Stitch& stitch, Index unseen, const View& output, Queue queue);

void boundary_forward(const Lines& lines, Address<float> boundary, Queue queue);

// Adds to `partials` [batch, height, pixels]: one gradient for each row of line starts.
void boundary_backward(const Lines& lines, Address<float> partials, Queue queue);

}  // namespace cuda
}  // namespace pano
