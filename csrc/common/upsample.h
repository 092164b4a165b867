// A bilinear resize of logits as torch does it, and the loss on it; ops/upsample defines them.
#pragma once

#include "common/view.h"

namespace pano {

const float kLowestLogit = -1e38f;

// An output pixel lies `fraction` of the way from source pixel `low` to the next.
struct LerpIndex {
  int low;
  float fraction;
};

struct ResizeAxis {
  int source, target;
  float step, origin;

  ResizeAxis() {}
  ResizeAxis(int source_size, int target_size, bool align_corners)
      : source(source_size),
        target(target_size),
        step(!align_corners ? float(source) / target
             : target > 1   ? float(source - 1) / (target - 1)
                            : 0),
        origin(align_corners ? 0 : 0.5f) {}

  PANO_INLINE int next(int low) const { return low + (low + 1 < source); }

  PANO_INLINE LerpIndex locate(int index) const {
    // Fused by hand, so that every caller rounds alike.
    const float exact = PANO_MATH(fmaf)(step, index + origin, -origin),
                position = exact < 0 ? 0 : exact;
    const int low = position < source ? int(position) : source - 1;
    const LerpIndex result = {low, position - low};
    return result;
  }

  // The first output pixel that lies at or after source pixel `low`.
  PANO_INLINE int first_from(int low) const {
    if (low <= 0) return 0;
    if (low >= source || step == 0) return target;
    const float guess = (low + origin) / step - origin;
    int index = guess < target ? int(guess) : target;
    while (index > 0 && locate(index - 1).low >= low) --index;
    while (index < target && locate(index).low < low) ++index;
    return index;
  }
};

struct Resize {
  View logits;
  Index batch;
  int classes;
  ResizeAxis y, x;

  PANO_INLINE Index output_at(Index entry, int row, int column) const {
    return (entry * y.target + row) * x.target + column;
  }
};

// Labels and `logsumexp` are contiguous tensors of the output's size. `weights` may be null.
struct LossTensors {
  const Index* labels;
  const float* weights;
  Index ignored;
  float* logsumexp;
};

// Labels as bytes: class c becomes of_class[c], and a pixel that is not `seen` 255. Either table
// may be null. `seen` is one image, which the batch shares.
struct ByteLabels {
  unsigned char* labels;
  const unsigned char *of_class, *seen;
  int margin;    // columns on each side that `labels` and `seen` leave out
  int* widened;  // takes the labels where `labels` is null
};

template <class Float, class Fraction>
PANO_INLINE Float lerp(Float low, Float high, Fraction fraction) {
  return low * (1.0f - fraction) + high * fraction;
}

}  // namespace pano
