// Exponentials and logarithms of vectors, to about a float's last place. NaN gives NaN.
#pragma once

#include "cpu/core/simd.h"

namespace pano::cpu::PANO_ISA {

constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

// Horner's rule for several vectors in step, from the highest power's coefficient down.
template <int N, int Terms>
PANO_INLINE void evaluate(const float (&terms)[Terms], const Vec (&x)[N], Vec (&results)[N]) {
#pragma GCC unroll 8
  for (int term = 0; term < Terms; ++term) {
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i)
      results[i] = term ? results[i] * x[i] + terms[term] : splat(terms[0]);
  }
}

// 2^x in place, for x from -125 to 128.
template <int N>
PANO_INLINE void exp2(Vec (&x)[N]) {
  // Beside this number a float has no fraction, and its low bits are the result's exponent.
  constexpr float kRounder = 0x1.8p23f + 127;
  constexpr float kTerms[] = {1.326472721e-03f, 9.671512813e-03f, 5.550733745e-02f,
                              2.402224208e-01f, 6.931469776e-01f, 1};
  Vec rounded[N], fraction[N];
#pragma GCC unroll 8
  for (int i = 0; i < N; ++i)
    rounded[i] = x[i] + kRounder, fraction[i] = x[i] - (rounded[i] - kRounder);
  evaluate(kTerms, fraction, x);
#pragma GCC unroll 8
  for (int i = 0; i < N; ++i) x[i] *= Vec(BitsVec(rounded[i]) << 23);
}

// For any x below 128. Results that would be subnormal are zero.
template <int N>
PANO_INLINE void exp2_or_zero(Vec (&x)[N]) {
  Vec powers[N];
#pragma GCC unroll 8
  for (int i = 0; i < N; ++i) powers[i] = x[i];
  exp2(powers);
#pragma GCC unroll 8
  for (int i = 0; i < N; ++i) x[i] = x[i] < -125.0f ? Vec{} : powers[i];
}

PANO_INLINE Vec exp2(Vec x) {
  Vec one[] = {x};
  return exp2_or_zero(one), one[0];
}

// For finite, normal, positive x.
PANO_INLINE Vec log2(Vec x) {
  const IntVec exponent = IntVec(BitsVec(x) - 0x3f3504f3) >> 23;  // leaves √½ to √2
  const Vec rest = Vec(BitsVec(x) - (BitsVec(exponent) << 23));
  const Vec s = (rest - 1) / (rest + 1), q = s * s;
  const Vec series = 1 + q * (1 / 3.0f + q * (1 / 5.0f + q * (1 / 7.0f + q * (1 / 9.0f))));
  return x == x ? __builtin_convertvector(exponent, Vec) + 2 * kLog2E * s * series : x;
}

// x·Φ(x) in place, to within 1e-7 and the result's rounding, from a fit to the tail's logarithm.
template <int N>
PANO_INLINE void gelu(Vec (&x)[N]) {
  constexpr float kTerms[] = {2.971709602e-05f,  -7.387760111e-04f, 7.977052155e-03f,
                              -5.324464439e-02f, -4.589027486e-01f, -1.151155770e+00f,
                              -9.999982057e-01f};
  Vec size[N], tail[N];
#pragma GCC unroll 8
  for (int i = 0; i < N; ++i) size[i] = Lanes::abs(x[i]) < 5.8f ? Lanes::abs(x[i]) : splat(5.8f);
  evaluate(kTerms, size, tail);
  exp2(tail);
#pragma GCC unroll 8
  for (int i = 0; i < N; ++i) x[i] = (x[i] < 0.0f ? Vec{} : x[i]) - size[i] * tail[i];
}

// e^x in place, held between 2^-125 and 2^125.
template <int N>
PANO_INLINE void bounded_exp(Vec (&x)[N]) {
#pragma GCC unroll 8
  for (int i = 0; i < N; ++i) x[i] = clamp(x[i] * kLog2E, splat(-125), splat(125));
  exp2(x);
}

template <int N>
PANO_INLINE void sigmoid(Vec (&x)[N]) {
#pragma GCC unroll 8
  for (int i = 0; i < N; ++i) x[i] = -x[i];
  bounded_exp(x);
#pragma GCC unroll 8
  for (int i = 0; i < N; ++i) x[i] = reciprocal(1 + x[i]);
}

PANO_INLINE Vec sigmoid(Vec x) {
  Vec one[] = {x};
  return sigmoid(one), one[0];
}

// e^x - 1, which keeps its relative precision near zero.
PANO_INLINE Vec expm1(Vec x) {
  constexpr float kTerms[] = {1 / 5040.0f, 1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1};
  Vec power[] = {x}, series[1];
  evaluate(kTerms, power, series);
  bounded_exp(power);
  return Lanes::abs(x) < 0.4f ? x * series[0] : power[0] - 1;
}

// A NaN `value` is passed over.
PANO_INLINE Vec at_least(Vec bound, Vec value) { return value > bound ? value : bound; }

}  // namespace pano::cpu::PANO_ISA
