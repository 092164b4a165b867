// The sizes of a deformable convolution, as ops/deform/geometry.py works them out.
#pragma once

#include "common/view.h"

namespace pano {

struct DeformGeometry {
  Index batch;
  int channels, height, width;
  int out_channels, out_height, out_width;
  int kernel_h, kernel_w;
  int stride_h, stride_w, padding_h, padding_w, dilation_h, dilation_w;
  int groups, offset_groups;
  bool wrap;

  PANO_INLINE int taps() const { return kernel_h * kernel_w; }

  // Where a tap reads for output row `y` or column `x`, before its offset.
  template <class Int>
  PANO_INLINE Int tap_row(Int y, int tap) const {
    return y * stride_h + (tap / kernel_w * dilation_h - padding_h);
  }
  template <class Int>
  PANO_INLINE Int tap_column(Int x, int tap) const {
    return x * stride_w + (tap % kernel_w * dilation_w - padding_w);
  }
};

}  // namespace pano
