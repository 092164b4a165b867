// Bilinear sampling for a CUDA thread or a vector of CPU lanes; ops/_core/sampling.py defines it.
//
// `Lanes` supplies the types Float, Int and Mask, and abs, floor, to_int, modulo and in_range.
#pragma once

#include "common/view.h"

namespace pano {

// The Lanes of one CUDA thread, or of one float on a CPU.
struct ScalarLanes {
  typedef float Float;
  typedef int Int;
  typedef bool Mask;
  static PANO_INLINE float abs(float value) { return PANO_MATH(fabsf)(value); }
  static PANO_INLINE float floor(float value) { return PANO_MATH(floorf)(value); }
  static PANO_INLINE int to_int(float value) { return int(value); }
  static PANO_INLINE bool in_range(int value, int size) { return unsigned(value) < unsigned(size); }
  static PANO_INLINE int modulo(int value, int size) {
    if (in_range(value, size)) return value;
    const int rest = value % size;
    return rest < 0 ? rest + size : rest;
  }
};

// The two neighbours of a position along one axis.
template <class Lanes>
struct Neighbours {
  typename Lanes::Int low, high;
  typename Lanes::Mask low_inside, high_inside;
  typename Lanes::Float fraction;
};

// A huge or infinite offset has no neighbours. Nor has NaN, which survives in the fraction.
template <class Lanes>
PANO_INLINE Neighbours<Lanes> neighbours(typename Lanes::Int base, typename Lanes::Float offset,
                                         int size, bool wrap) {
  typedef typename Lanes::Float Float;
  typedef typename Lanes::Int Int;
  const float limit = 8388608.0f;
  const Float distance = Lanes::abs(offset);
  const typename Lanes::Mask usable = distance < limit;
  const Float whole = usable ? Lanes::floor(offset) : Float();
  Neighbours<Lanes> result;
  result.fraction = distance >= limit ? Float() : offset - whole;
  result.low = base + Lanes::to_int(whole);
  if (wrap) {
    result.low = Lanes::modulo(result.low, size);
    result.high = result.low + 1 == size ? Int() : result.low + 1;
    result.low_inside = result.high_inside = usable;
  } else {
    result.high = result.low + 1;
    result.low_inside = usable & Lanes::in_range(result.low, size);
    result.high_inside = usable & Lanes::in_range(result.high, size);
  }
  return result;
}

// The weights of the four corners, row by row, times `scale`.
template <class Float>
PANO_INLINE void corner_weights(Float fraction_y, Float fraction_x, Float scale, Float* weights) {
  const Float upper = (1.0f - fraction_y) * scale, lower = fraction_y * scale;
  weights[0] = upper * (1.0f - fraction_x);
  weights[1] = upper * fraction_x;
  weights[2] = lower * (1.0f - fraction_x);
  weights[3] = lower * fraction_x;
}

template <class Float>
struct Interpolated {
  Float value, along_y, along_x;
};

// The value between four corners, with its derivatives by the position.
template <class Float>
PANO_INLINE Interpolated<Float> interpolate(const Float* corners, Float fraction_y,
                                            Float fraction_x) {
  const Float top_slope = corners[1] - corners[0], bottom_slope = corners[3] - corners[2];
  const Float top = corners[0] + fraction_x * top_slope;
  Interpolated<Float> result;
  result.along_y = corners[2] + fraction_x * bottom_slope - top;
  result.along_x = top_slope + fraction_y * (bottom_slope - top_slope);
  result.value = top + fraction_y * result.along_y;
  return result;
}

}  // namespace pano
