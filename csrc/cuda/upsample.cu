#undef NDEBUG  // The assert on labels is part of the op.
#include <assert.h>

#include "cuda/launch.h"
#include "cuda/upsample.cuh"

namespace pano {
namespace cuda {
namespace {

UpsampleParams params_for(const Resize& resize, Index threads_a_row) {
  UpsampleParams params = {};
  params.resize = resize;
  params.strips = unsigned(ceil_div(threads_a_row, kThreads));
  return params;
}

Index blocks(const UpsampleParams& params) {
  return params.resize.batch * params.resize.y.source * params.strips;
}

void launch_argmax(const Resize& resize, Index* classes, const ByteLabels& bytes, Queue queue) {
  UpsampleParams params = params_for(resize, resize.x.target);
  params.classes = classes;
  params.bytes = bytes;
  launch("upsample_argmax", PANO_FOR_DTYPE(upsample_argmax_kernel, resize.logits.dtype),
         blocks(params), params, queue);
}

}  // namespace

void upsample_argmax(const Resize& resize, Address<Index> classes, Queue queue) {
  launch_argmax(resize, classes.data, ByteLabels(), queue);
}

void upsample_labels(const Resize& resize, const ByteLabels& labels, Queue queue) {
  launch_argmax(resize, nullptr, labels, queue);
}

void resized_sum(const ResizedSum& sum, Address<float> output, Queue queue) {
  const Resize& first = sum.terms[0];
  const ResizedSumParams params = {sum, unsigned(ceil_div(first.x.target, kThreads)), output.data};
  launch("resized_sum", PANO_FOR_DTYPE(resized_sum_kernel, first.logits.dtype),
         first.batch * first.y.target * params.strips * ceil_div(first.classes, kClassesPerSum),
         params, queue);
}

void upsample_loss(const Resize& resize, const LossTensors& loss, Address<float> partials,
                   Queue queue) {
  UpsampleParams params = params_for(resize, resize.x.target);
  params.loss = loss;
  params.partials = partials.data;
  launch("upsample_loss", PANO_FOR_DTYPE(upsample_loss_kernel, resize.logits.dtype), blocks(params),
         params, queue);
}

void upsample_loss_backward(const Resize& resize, const LossTensors& loss, Address<float> scale,
                            const View& gradient, Queue queue) {
  UpsampleParams params = params_for(resize, 4 * resize.x.source);
  params.loss = loss;
  params.scale = scale.data;
  params.gradient = gradient;
  launch("upsample_loss_backward",
         PANO_FOR_DTYPE(upsample_loss_backward_kernel, resize.logits.dtype),
         blocks(params) * ceil_div(resize.classes, kClassesPerThread), params, queue);
}

}  // namespace cuda
}  // namespace pano
