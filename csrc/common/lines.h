// The samples on the straight line between two pixels; ops/boundary defines them.
#pragma once

#include "common/view.h"

namespace pano {

// All tensors are contiguous. The matrices are [batch, pixels, pixels].
struct Lines {
  Index batch;
  int height, width;
  short* steps;    // where each line's largest sample lies, or 0
  float* samples;  // those samples, or their gradient
};

// It lies `fraction` of the way between two pixels, which count from the line's start.
struct LineSample {
  int low, high;
  float fraction;
};

struct Line {
  int length, major_step, minor, minor_step;

  PANO_INLINE Line(int down, int across, int row_step) {
    const int rows = down < 0 ? -down : down, columns = across < 0 ? -across : across;
    const bool flat = columns >= rows;
    length = flat ? columns : rows;
    major_step = flat ? (across < 0 ? -1 : 1) : (down < 0 ? -row_step : row_step);
    minor = flat ? down : across, minor_step = flat ? row_step : 1;
  }

  // In integers, so that both directions of a line meet the very same samples.
  PANO_INLINE LineSample at(int step) const {
    const int moved = step * minor, whole = (moved < 0 ? moved - length + 1 : moved) / length;
    const int rest = moved - whole * length, low = step * major_step + whole * minor_step;
    const LineSample sample = {low, rest ? low + minor_step : low, float(rest) / length};
    return sample;
  }
};

}  // namespace pano
