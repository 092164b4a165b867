// A decoder's tail: from coarse logits to labels.
#include "c_api/pipeline.h"
#include "c_api/tensors.h"

using namespace pano;

namespace {

// Each term, to the size of the first. Leaves their data alone.
cuda::ResizedSum sum_of(const pano_tail* tail) {
  require(tail && tail->logits, "tail or its logits are null");
  if (tail->count < 1 || tail->count > cuda::ResizedSum::kMaxTerms) {
    refuse("count must be from 1 to " + std::to_string(cuda::ResizedSum::kMaxTerms) + ", got " +
           std::to_string(tail->count));
  }
  cuda::ResizedSum sum = {};
  const pano_tensor& first = tail->logits[0];
  for (; sum.count < tail->count; ++sum.count) {
    const pano_tensor& term = tail->logits[sum.count];
    check_description("logits", &term);
    if (term.batch != first.batch || term.channels != first.channels) {
      refuse("logits " + shape_text(first) + " and " + shape_text(term) +
             " differ in batch or classes");
    }
    require(term.dtype == first.dtype, "all logits must have one dtype");
    sum.terms[sum.count] = {view_of(term), term.batch, term.channels,
                            ResizeAxis(term.height, first.height, tail->align_corners_sum != 0),
                            ResizeAxis(term.width, first.width, tail->align_corners_sum != 0)};
  }
  require(first.channels <= 256, "byte labels hold at most 256 classes");
  return sum;
}

Index workspace_floats(const cuda::ResizedSum& sum) {
  const Resize& first = sum.terms[0];
  return sum.count == 1 ? 0 : first.batch * first.classes * first.y.target * first.x.target;
}

void check_against(const pano_pipeline& pipeline, const pano_tail& tail) {
  const pano_sizes sizes = pano_get_sizes(&pipeline);
  if (tail.height != sizes.height || tail.width != sizes.input_width ||
      tail.logits[0].channels != sizes.classes) {
    refuse("the pipeline has " + std::to_string(sizes.classes) + " classes at " +
           size_text(sizes.height, sizes.input_width) + ", and the tail " +
           std::to_string(tail.logits[0].channels) + " at " + size_text(tail.height, tail.width));
  }
}

// With its data.
cuda::ResizedSum checked_sum(const pano_tail* tail, const void* labels) {
  const cuda::ResizedSum sum = sum_of(tail);
  for (int i = 0; i < sum.count; ++i) checked_view("logits", &tail->logits[i]);
  require(labels, "labels is null");
  require(is_image_size(tail->height, tail->width),
          "height and width must be positive, with at most 2^22 a side and 2^28 pixels");
  return sum;
}

void enqueue(const pano_tail& tail, const cuda::ResizedSum& sum, const ByteLabels& labels,
             void* workspace, size_t workspace_bytes, cuda::Queue queue) {
  const Address<float> summed =
      checked_buffer("workspace", workspace, workspace_bytes, workspace_floats(sum));
  pano_tensor coarse = tail.logits[0];
  if (sum.count > 1) {
    cuda::resized_sum(sum, summed, queue);
    coarse.data = summed.data, coarse.dtype = PANO_FLOAT32, coarse.layout = PANO_NCHW;
  }
  const Resize resize = {view_of(coarse), coarse.batch, coarse.channels,
                         ResizeAxis(coarse.height, tail.height, tail.align_corners != 0),
                         ResizeAxis(coarse.width, tail.width, tail.align_corners != 0)};
  cuda::upsample_labels(resize, labels, queue);
}

}  // namespace

int pano_tail_workspace_bytes(const pano_tail* tail, size_t* bytes) {
  return guarded("pano_tail_workspace_bytes", [&] {
    require(bytes, "bytes is null");
    *bytes = sizeof(float) * workspace_floats(sum_of(tail));
  });
}

int pano_tail_labels(const pano_tail* tail, const pano_pipeline* pipeline, unsigned char* labels,
                     void* workspace, size_t workspace_bytes, void* stream) {
  return guarded("pano_tail_labels", [&] {
    const cuda::ResizedSum sum = checked_sum(tail, labels);
    if (pipeline) check_against(*pipeline, *tail);
    const ByteLabels classes = {labels, nullptr, nullptr, 0, nullptr};
    enqueue(*tail, sum, pipeline ? pipeline->byte_labels(labels) : classes, workspace,
            workspace_bytes,
            pipeline ? cuda::Queue{pipeline->device, stream} : on_current_device(stream));
  });
}

int pano_tail_labels_int32(const pano_tail* tail, const pano_label_map* map, int* labels,
                           void* workspace, size_t workspace_bytes, void* stream) {
  return guarded("pano_tail_labels_int32", [&] {
    const cuda::ResizedSum sum = checked_sum(tail, labels);
    check_address("labels", labels, sizeof(int));
    const pano_label_map m = map ? *map : pano_label_map();
    if (m.margin < 0 || m.margin > (tail->width - 1) / 2) {
      refuse("a margin of " + std::to_string(m.margin) + " does not fit twice in a width of " +
             std::to_string(tail->width));
    }
    enqueue(*tail, sum, {nullptr, m.of_class, m.seen, m.margin, labels}, workspace, workspace_bytes,
            on_current_device(stream));
  });
}
