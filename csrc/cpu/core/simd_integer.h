// The vector type's quantized side: lanes of four bytes or two int16, and their dot products.
#pragma once

#include "cpu/api.h"
#include "cpu/core/simd.h"

namespace pano::cpu::PANO_ISA {

using SignedShortVec = VectorOf<int16_t, 2 * kLanes>::Type;

// The compiler computes these values in the order of the calls. It would otherwise regroup integer
// sums, and spill them.
template <class V>
PANO_INLINE V in_order(V value) {
#ifdef __AVX2__
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// To the nearest, and to even at a tie.
PANO_INLINE IntVec round_to_int(Vec values) {
#if defined(__AVX512F__)
  return IntVec(_mm512_cvtps_epi32(values));
#elif defined(__AVX2__)
  return IntVec(_mm256_cvtps_epi32(values));
#else
  constexpr float kShift = 0x1.8p23f;  // Beside it, a float's last place is 1.
  return IntVec(BitsVec(values + kShift) - BitsVec(splat(kShift)));
#endif
}

// All their lanes in order, rounded and saturated to uint8. NaN gives 0.
PANO_INLINE Vec to_bytes(const Vec (&values)[4]) {
#if defined(__AVX512F__)
  const auto whole = [&](int i) {
    return _mm512_cvtps_epi32(_mm512_min_ps(splat(255), values[i]));
  };
  const __m512i bytes = _mm512_packus_epi16(_mm512_packs_epi32(whole(0), whole(1)),
                                            _mm512_packs_epi32(whole(2), whole(3)));
  const IntVec order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Vec(_mm512_permutexvar_epi32(__m512i(order), bytes));
#elif defined(__AVX2__)
  const auto whole = [&](int i) {
    return _mm256_cvtps_epi32(_mm256_min_ps(splat(255), values[i]));
  };
  const __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(whole(0), whole(1)),
                                            _mm256_packs_epi32(whole(2), whole(3)));
  return Vec(_mm256_permutevar8x32_epi32(bytes, __m256i(IntVec{0, 4, 1, 5, 2, 6, 3, 7})));
#else
  ByteVec bytes[4];
  for (int i = 0; i < 4; ++i)
    bytes[i] = __builtin_convertvector(
        round_to_int(values[i] > 0.0f ? clamp(values[i], Vec{}, splat(255)) : Vec{}), ByteVec);
  return load(bytes);
#endif
}

// Each as kLanes int16, rounded. They must be in range.
PANO_INLINE void store_shorts(void* first_target, Vec first, void* second_target, Vec second) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i both = _mm256_permute4x64_epi64(
      _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second)), 0xd8);
  store(first_target, _mm256_castsi256_si128(both));
  store(second_target, _mm256_extracti128_si256(both, 1));
#else
  store_bits(first_target, BitsVec(round_to_int(first)));
  store_bits(second_target, BitsVec(round_to_int(second)));
#endif
}

// The same, with each lane pairing the same lanes of both.
PANO_INLINE Vec zip_to_shorts(Vec first, Vec second) {
  return Vec((BitsVec(round_to_int(first)) & 0xffff) | BitsVec(round_to_int(second)) << 16);
}

// Only the first `count` lanes, or all if it is larger.
PANO_INLINE Vec load_some(const uint8_t* source, int count) {
  if (count >= kLanes) return widen(source);
  uint8_t some[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) some[lane] = source[lane];
  return widen(some);
}

// The first `Count` of what to_bytes gave, each `step` after the last, and `count` lanes of each.
template <int Count>
PANO_INLINE void store_quarters(uint8_t* target, Index step, Vec bytes, int count) {
  using Quarter = VectorOf<uint32_t, kLanes / 4>::Type;
  struct Quarters {
    Quarter each[4];
  };
  const Quarters quarters = bit_cast<Quarters>(bytes);
#pragma GCC unroll 4
  for (int i = 0; i < Count; ++i, target += step) {
    if (count >= kLanes) {
      store(target, quarters.each[i]);
      continue;
    }
    uint8_t *to = target, some[kLanes];
    store(some, quarters.each[i]);
#pragma GCC unroll 4
    for (int part = kLanes / 2; part; part /= 2) {
      if (count & part) std::memcpy(to, some + (to - target), part), to += part;
    }
  }
}

// The sum of the two products in each lane.
PANO_INLINE IntVec dot_shorts(SignedShortVec a, SignedShortVec b) {
#if defined(__AVX512F__)
  return IntVec(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return IntVec(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return IntVec(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const auto low = [](SignedShortVec x) { return IntVec(BitsVec(x) << 16) >> 16; };
  return low(a) * low(b) + (IntVec(a) >> 16) * (IntVec(b) >> 16);
#endif
}

// The sum of the four products of uint8 and int8 in each lane, on any CPU.
PANO_INLINE IntVec dot_bytes(IntVec left, IntVec right) {
  const ShortVec a = ShortVec(left);
  return dot_shorts(SignedShortVec(a & 0xff), SignedShortVec(ShortVec(right) << 8) >> 8) +
         dot_shorts(SignedShortVec(a >> 8), SignedShortVec(right) >> 8);
}

// The sum of each two such products. It saturates.
#if defined(__AVX2__)
constexpr bool kHasBytePairs = true;
PANO_INLINE SignedShortVec dot_byte_pairs(IntVec left, IntVec right) {
#if defined(__AVX512F__)
  return SignedShortVec(_mm512_maddubs_epi16(__m512i(left), __m512i(right)));
#else
  return SignedShortVec(_mm256_maddubs_epi16(__m256i(left), __m256i(right)));
#endif
}
#else
constexpr bool kHasBytePairs = false;
SignedShortVec dot_byte_pairs(IntVec left, IntVec right);
#endif

// sums + dot_bytes(left, right), or dot_shorts, in one instruction. Python asks for these only if
// the CPU has them.
#if defined(__AVX512F__)
#define PANO_VNNI(name) name " %2, %1, %0"
#elif defined(__AVX2__) && PANO_ASSEMBLES_AVX_VNNI
#define PANO_VNNI(name) "%{vex%} " name " %2, %1, %0"
#endif

#ifdef PANO_VNNI
constexpr bool kHasVnni = true, kHasDotProduct = true;
PANO_INLINE IntVec dot_product(IntVec sums, IntVec left, IntVec right) {
  asm(PANO_VNNI("vpdpbusd") : "+v"(sums) : "v"(left), "v"(right));
  return sums;
}
PANO_INLINE IntVec dot_product_of_shorts(IntVec sums, IntVec left, IntVec right) {
  asm(PANO_VNNI("vpdpwssd") : "+v"(sums) : "v"(left), "v"(right));
  return sums;
}
#elif defined(__aarch64__)
constexpr bool kHasVnni = false, kHasDotProduct = true;
IntVec dot_product_of_shorts(IntVec sums, IntVec left, IntVec right);
// Arm's takes no unsigned operand, so it multiplies left − 128. The packed bias makes up for that.
PANO_INLINE IntVec dot_product(IntVec sums, IntVec left, IntVec right) {
  asm(".arch_extension dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
      : "+w"(sums)
      : "w"(BitsVec(left) ^ 0x80808080), "w"(right));
  return sums;
}
#else
constexpr bool kHasVnni = false, kHasDotProduct = false;
IntVec dot_product_of_shorts(IntVec sums, IntVec left, IntVec right);
IntVec dot_product(IntVec sums, IntVec left, IntVec right);
#endif

}  // namespace pano::cpu::PANO_ISA
