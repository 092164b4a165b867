// What the host calls. Every function only enqueues work, and throws if it cannot.
#pragma once

#include "common/deform.h"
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
