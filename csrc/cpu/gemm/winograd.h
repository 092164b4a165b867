// Winograd's F(4, 3): six multiplications give four outputs of three taps. Its points are 0,
// ±kNear, ±kFar and ∞, as in ops/fused/packing.py; they round far less than the textbook's ±1 and
// ±2.
#pragma once

#include <algorithm>

#include "cpu/core/simd.h"

namespace pano::cpu::PANO_ISA {

constexpr float kNear = 0.625f, kFar = 1.5f, kNear2 = kNear * kNear, kFar2 = kFar * kFar;

PANO_INLINE void winograd_input(Vec (&d)[6]) {
  const Vec near_even = d[4] - kFar2 * d[2], near_odd = d[3] - kFar2 * d[1];
  const Vec far_even = d[4] - kNear2 * d[2], far_odd = d[3] - kNear2 * d[1];
  d[0] = kNear2 * kFar2 * d[0] + (near_even - kNear2 * d[2]);
  d[5] = d[5] - kNear2 * d[3] - kFar2 * far_odd;
  d[1] = near_even + kNear * near_odd, d[2] = near_even - kNear * near_odd;
  d[3] = far_even + kFar * far_odd, d[4] = far_even - kFar * far_odd;
}

// Into the first four.
PANO_INLINE void winograd_output(Vec (&m)[6]) {
  const Vec near_even = m[1] + m[2], near_odd = m[1] - m[2];
  const Vec far_even = m[3] + m[4], far_odd = m[3] - m[4];
  m[0] += near_even + far_even;
  m[1] = kNear * near_odd + kFar * far_odd;
  m[2] = kNear2 * near_even + kFar2 * far_even;
  m[3] = m[5] + kNear2 * kNear * near_odd + kFar2 * kFar * far_odd;
}

// A cell is four outputs that lie a dilation apart.
inline int winograd_cells(int side, int dilation) {
  return side / (4 * dilation) * dilation + std::min(side % (4 * dilation), dilation);
}

inline int winograd_origin(int cell, int dilation) {
  return dilation == 1 ? 4 * cell : cell / dilation * 4 * dilation + cell % dilation;
}

}  // namespace pano::cpu::PANO_ISA
