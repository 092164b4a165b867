// A row of a depthwise convolution, into the cache.
#pragma once

#include "cpu/gemm/epilogue.h"

namespace pano::cpu::PANO_ISA {

constexpr int kTallestDepthwise = 64;  // as in ops/fused/inverted_residual.py

// The input row for each kernel row, or null for padding. Each starts at the column `first_x`, and
// at the first channel that is asked for.
struct InputRows {
  const float* rows[kTallestDepthwise];
  Index step;
  int first_x;
};

// It writes whole vectors.
void depthwise_row(const DeformGeometry&, const Depthwise&, const InputRows&, Range columns,
                   Range channels, Block target);

inline InputRows input_rows(const DeformGeometry& g, const View& input, Index entry, int y,
                            int channel) {
  InputRows source;
  source.step = input.stride[3], source.first_x = 0;
  for (int i = 0, row = y * g.stride_h - g.padding_h; i < g.kernel_h; ++i, row += g.dilation_h)
    source.rows[i] =
        row >= 0 && row < g.height ? pixels_of(input, entry, row, 0).data + channel : nullptr;
  return source;
}

}  // namespace pano::cpu::PANO_ISA
