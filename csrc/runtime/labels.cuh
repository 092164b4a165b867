// From a pixel's logits to its label and confidence.
#pragma once

#include "common/upsample.h"
#include "cuda/device.cuh"

namespace pano {
namespace runtime {

// A running argmax, with the sum of an online softmax. The first of equal logits wins.
struct Argmax {
  float best, sum;
  int index;

  PANO_INLINE Argmax() : best(kLowestLogit), sum(0), index(0) {}

  PANO_INLINE void add(int candidate, float logit, bool with_sum) {
    if (with_sum) {
      const float ratio = __expf(-fabsf(logit - best));
      sum = logit > best ? sum * ratio + 1 : sum + ratio;
    }
    if (logit > best) best = logit, index = candidate;
  }
};

struct LabelImage {
  ByteLabels bytes;
  float* confidence;  // or null
  int width;          // without the margins

  // `x` counts the margin.
  PANO_INLINE void store(int y, int x, int label, float probability) const {
    if (unsigned(x - bytes.margin) >= unsigned(width)) return;
    const Index pixel = Index(y) * width + x - bytes.margin;
    const bool seen = bytes.seen[pixel];
    bytes.labels[pixel] = seen ? label : 255;
    if (confidence) confidence[pixel] = seen ? probability : 0;
  }

  PANO_INLINE void store(int y, int x, const Argmax& argmax) const {
    store(y, x, bytes.of_class[argmax.index], __fdividef(1, argmax.sum));
  }
};

}  // namespace runtime
}  // namespace pano
