// The activation functions, on several vectors side by side, since some are long chains of steps.
#pragma once

#include "cpu/api.h"
#include "cpu/core/math.h"

namespace pano::cpu::PANO_ISA {

PANO_INLINE Vec relu(Vec x) { return at_least_or_nan(Vec{}, x); }

PANO_INLINE Vec hardsigmoid(Vec x) { return clamp(x * (1 / 6.0f) + 0.5f, Vec{}, splat(1)); }

// All of `x` hold the same channels, from `channel` on.
template <int Kind, int N>
PANO_INLINE void apply(Vec (&x)[N], const float* parameters, int channel) {
  Vec y[N];
  const auto each = [&](Vec(&results)[N], auto function) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i) results[i] = function(i);
  };
  if constexpr (Kind == kRelu) {
    each(x, [&](int i) { return relu(x[i]); });
  } else if constexpr (Kind == kPrelu) {
    each(x, [&, slope = load(parameters + channel)](int i) {
      return x[i] < 0.0f ? x[i] * slope : x[i];
    });
  } else if constexpr (Kind == kClamp) {
    each(x, [&](int i) { return clamp(x[i], splat(parameters[0]), splat(parameters[1])); });
  } else if constexpr (Kind == kGelu) {
    gelu(x);
  } else if constexpr (Kind == kGeluTanh || Kind == kSilu) {
    each(y, [&](int i) {
      return Kind == kSilu ? x[i] : x[i] * (1.595769122f + 0.07135481627f * x[i] * x[i]);
    });
    sigmoid(y);
    each(x, [&](int i) { return x[i] * y[i]; });
  } else if constexpr (Kind == kHardswish) {
    each(x, [&](int i) { return x[i] * hardsigmoid(x[i]); });
  } else if constexpr (Kind == kSigmoid) {
    sigmoid(x);
  } else if constexpr (Kind == kHardsigmoid) {
    each(x, [&](int i) { return hardsigmoid(x[i]); });
  } else if constexpr (Kind == kTanh) {
    each(y, [&](int i) { return expm1(2 * x[i]); });
    each(x, [&](int i) { return y[i] * reciprocal(y[i] + 2); });
  } else if constexpr (Kind == kElu) {
    each(x, [&](int i) { return x[i] < 0.0f ? parameters[0] * expm1(x[i]) : x[i]; });
  } else if constexpr (Kind == kMish) {
    each(y, [&](int i) { return x[i] > 20.0f ? splat(20) : x[i]; });
    bounded_exp(y);
    each(y, [&](int i) { return y[i] * (y[i] + 2); });
    each(x, [&](int i) { return x[i] * (y[i] * reciprocal(y[i] + 2)); });
  }
}

}  // namespace pano::cpu::PANO_ISA
