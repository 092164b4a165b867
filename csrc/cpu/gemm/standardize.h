// LayerNorm without its weights.
#pragma once

#include <cmath>

#include "cpu/gemm/epilogue.h"

namespace pano::cpu::PANO_ISA {

// Gives each pixel's channels mean 0 and variance 1, and then calls finish(values, channel, lanes).
template <class Finish>
PANO_INLINE void standardize(Block target, Block source, int pixels, int channels, float epsilon,
                             Finish finish) {
  const float share = 1.0f / channels;
  // Four pixels go side by side, since each is one long chain of steps.
  for (int first = 0; first < pixels; first += 4) {
    const float* rows[4];
    for (int i = 0; i < 4; ++i) rows[i] = source.at(std::min(first + i, pixels - 1), 0);
    Vec sums[4] = {}, squares[4] = {};
    for_each_vector(channels, [&](int c, int lanes) {
      for (int i = 0; i < 4; ++i) sums[i] += load_some(rows[i] + c, lanes);
    });
    const Floats<4> means = sum_lanes_of_four<kLanes>(sums) * share;
    for_each_vector(channels, [&](int c, int lanes) {
      for (int i = 0; i < 4; ++i) {
        Vec centred = load_some(rows[i] + c, lanes) - means[i];
        if (lanes < kLanes) centred = lane_numbers() < lanes ? centred : Vec{};
        squares[i] += centred * centred;
      }
    });
    const Floats<4> variances = sum_lanes_of_four<kLanes>(squares) * share + epsilon;
    for (int i = 0; i < std::min(4, pixels - first); ++i) {
      const float mean = means[i], factor = 1 / std::sqrt(variances[i]);
      float* result = target.at(first + i, 0);
      for_each_vector(channels, [&](int c, int lanes) {
        store_some(result + c, finish((load_some(rows[i] + c, lanes) - mean) * factor, c, lanes),
                   lanes);
      });
    }
  }
}

}  // namespace pano::cpu::PANO_ISA
