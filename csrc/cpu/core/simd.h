// The vector type. Kernels use the compiler's vector extensions; intrinsics live only here.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "common/view.h"

#ifdef __SSE2__
// GCC 12 warns about the undefined vectors in its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace pano::cpu::PANO_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * N)));
};
template <int N>
using Floats = typename VectorOf<float, N>::Type;
using Vec = Floats<kLanes>;
using IntVec = VectorOf<int32_t, kLanes>::Type;
using BitsVec = VectorOf<uint32_t, kLanes>::Type;
using HalfBitsVec = VectorOf<uint16_t, kLanes>::Type;
using ShortVec = VectorOf<uint16_t, 2 * kLanes>::Type;
using IndexVec = VectorOf<Index, kLanes>::Type;

template <class V = Vec>
PANO_INLINE V load(const void* source) {
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class V>
PANO_INLINE void store(void* target, V value) {
  std::memcpy(target, &value, sizeof value);
}

// Only the first `count` lanes, or all if it is larger. The others load as zero.
PANO_INLINE Vec load_some(const float* source, int count) {
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  return count >= kLanes ? load(source) : Vec(_mm512_maskz_loadu_ps((1 << count) - 1, source));
#else
  if (count >= kLanes) return load(source);
#if defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  return _mm256_maskload_ps(source, __m256i(IntVec{0, 1, 2, 3, 4, 5, 6, 7} < count));
#else
  Vec value = {};
  for (int lane = 0; lane < count; ++lane) value[lane] = source[lane];
  return value;
#endif
#endif
}

PANO_INLINE void store_some(float* target, Vec value, int count) {
  if (count >= kLanes) return store(target, value);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  _mm512_mask_storeu_ps(target, (1 << count) - 1, value);
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  // AVX2's masked store is slow on AMD's cores.
  if (count <= 0) return;
  __m128 rest = _mm256_castps256_ps128(value);
  if (count & 4) _mm_storeu_ps(target, rest), rest = _mm256_extractf128_ps(value, 1), target += 4;
  if (count & 2)
    store(target, _mm_cvtsd_f64(_mm_castps_pd(rest))), rest = _mm_movehl_ps(rest, rest),
                                                       target += 2;
  if (count & 1) _mm_store_ss(target, rest);
#else
  for (int lane = 0; lane < count; ++lane) target[lane] = value[lane];
#endif
}

// Lanes that each hold two bfloat16. Python asks for them only if the CPU has these instructions.
#if defined(__AVX512F__)
constexpr bool kHasBf16 = true;
PANO_INLINE Vec to_bf16(Vec low, Vec high) {
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(low) : "v"(low), "v"(high));
  return low;
}
PANO_INLINE Vec dot_bf16(Vec sums, Vec left, Vec right) {
  asm("vdpbf16ps %1, %2, %0" : "+v"(sums) : "v"(left), "v"(right));
  return sums;
}
#else
constexpr bool kHasBf16 = false;
Vec to_bf16(Vec low, Vec high);
Vec dot_bf16(Vec sums, Vec left, Vec right);
#endif

// Each lane pairs the same lanes of `first` and `second`.
PANO_INLINE Vec zip_to_bf16(Vec first, Vec second) {
  return Vec((BitsVec(first) + 0x8000) >> 16 | ((BitsVec(second) + 0x8000) & 0xffff0000));
}

template <class To, class From>
PANO_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

// Keeps the compiler from merging the loads and stores on either side.
PANO_INLINE void compiler_barrier() { asm volatile("" ::: "memory"); }

// Keeps it from loading the value again for each use.
PANO_INLINE void keep_in_register([[maybe_unused]] Vec& value) {
#ifdef __AVX2__
  asm("" : "+v"(value));
#endif
}

PANO_INLINE Vec splat(float value) { return value - Vec{}; }

template <class Pick, int... Lane>
PANO_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::source(Lane)...);
#else
  return __builtin_shuffle(a, b, IntVec{Pick::source(Lane)...});
#endif
}

// Lane i of the result is lane Pick::source(i) of a followed by b.
template <class Pick>
PANO_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>());
}

template <int Half>
struct Zip {
  static constexpr int source(int lane) { return lane % 2 * kLanes + Half * kLanes / 2 + lane / 2; }
};
template <int Parity>
struct Unzip {
  static constexpr int source(int lane) { return 2 * lane + Parity; }
};
// Swaps the off-diagonal blocks of Size lanes between two rows.
template <int Size, int Row>
struct SwapBlocks {
  static constexpr int source(int lane) {
    return (lane & Size ? kLanes + lane - Size : lane) + Row * Size;
  }
};

template <int Size = kLanes / 2>
PANO_INLINE void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if (row & Size) continue;
    const Vec a = rows[row], b = rows[row + Size];
    rows[row] = shuffle<SwapBlocks<Size, 0>>(a, b);
    rows[row + Size] = shuffle<SwapBlocks<Size, 1>>(a, b);
  }
  if constexpr (Size > 1) transpose<Size / 2>(rows);
}

template <class T, int... Pair>
PANO_INLINE Vec load_pairs(const T* base, const int32_t* places,
                           std::integer_sequence<int, Pair...>) {
  return Vec(VectorOf<double, kLanes / 2>::Type{load<double>(base + places[Pair])...});
}

// The two words at each of kLanes places. Plain 64-bit loads beat gather instructions.
template <class T>
PANO_INLINE void gather_pairs(const T* base, const int32_t* places, Vec& first, Vec& second) {
  constexpr auto pairs = std::make_integer_sequence<int, kLanes / 2>();
  const Vec low = load_pairs(base, places, pairs),
            high = load_pairs(base, places + kLanes / 2, pairs);
  first = shuffle<Unzip<0>>(low, high);
  second = shuffle<Unzip<1>>(low, high);
}

// Zips `Size` lanes at a time from one half of each block of four.
template <int Size, int Half>
struct ZipInQuads {
  static constexpr int source(int lane) {
    return lane / Size % 2 * kLanes + lane / 4 * 4 + 2 * Half +
           (Size == 1 ? lane % 4 / 2 : lane % 2);
  }
};

// The 16 bytes at every fourth of the places.
template <class T>
PANO_INLINE Vec load_quads(const T* base, const int32_t* places) {
  const auto quad = [&](int i) { return load<Floats<4>>(base + places[4 * i]); };
#if defined(__AVX512F__)
  const Vec half = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(1), 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(half, quad(2), 2), quad(3), 3);
#elif defined(__AVX2__)
  return _mm256_set_m128(quad(1), quad(0));
#else
  return quad(0);
#endif
}

// Those 16 bytes and the following, in half as many loads where vectors are wide enough.
template <class T, int Quads>
PANO_INLINE void load_quads(const T* base, const int32_t* places, Vec (&quads)[Quads]) {
  int k = 0;
#if defined(__AVX512F__)
#pragma GCC unroll 2
  for (; k + 2 <= Quads; k += 2, base += 32 / sizeof(T)) {
    const auto two = [&](int i) {
      return _mm512_insertf32x8(_mm512_castps256_ps512(load<__m256>(base + places[8 * i])),
                                load<__m256>(base + places[8 * i + 4]), 1);
    };
    const Vec low = two(0), high = two(1);
    quads[k] = _mm512_shuffle_f32x4(low, high, 0x88),
    quads[k + 1] = _mm512_shuffle_f32x4(low, high, 0xdd);
  }
#endif
#pragma GCC unroll 4
  for (; k < Quads; ++k, base += 16 / sizeof(T)) quads[k] = load_quads(base, places);
}

// From what was loaded for the first, second, third and fourth lanes of each block, to their words.
template <int Quads>
PANO_INLINE void turn_quads(const Vec (&quads)[4][Quads], BitsVec (&words)[4 * Quads]) {
#pragma GCC unroll 4
  for (int k = 0; k < Quads; ++k) {
    const Vec zipped[4] = {shuffle<ZipInQuads<1, 0>>(quads[0][k], quads[1][k]),
                           shuffle<ZipInQuads<1, 0>>(quads[2][k], quads[3][k]),
                           shuffle<ZipInQuads<1, 1>>(quads[0][k], quads[1][k]),
                           shuffle<ZipInQuads<1, 1>>(quads[2][k], quads[3][k])};
    for (int i = 0; i < 4; i += 2) {
      words[4 * k + i] = BitsVec(shuffle<ZipInQuads<2, 0>>(zipped[i], zipped[i + 1]));
      words[4 * k + i + 1] = BitsVec(shuffle<ZipInQuads<2, 1>>(zipped[i], zipped[i + 1]));
    }
  }
}

// Lane i of words[k] becomes the kth 32-bit word from base + places[i].
template <class T, int Words>
PANO_INLINE void gather_words(const T* base, const int32_t* places, BitsVec (&words)[Words]) {
  if constexpr (Words == 1) {
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) words[0][lane] = load<uint32_t>(base + places[lane]);
  } else if constexpr (Words == 2) {
    Vec first, second;
    gather_pairs(base, places, first, second);
    words[0] = BitsVec(first), words[1] = BitsVec(second);
  } else {
    Vec quads[4][Words / 4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) load_quads(base, places + i, quads[i]);
    turn_quads(quads, words);
  }
}

// Puts the lanes of plane `Plane` into part `Part` of `Planes` interleaved planes.
template <int Planes, int Part, int Plane>
struct Weave {
  static constexpr int source(int lane) {
    const int index = Part * kLanes + lane;
    return index % Planes == Plane ? kLanes + index / Planes : Plane == 1 ? index / Planes : lane;
  }
};

// target[i * Planes + c] = planes[c][i].
template <int Part = 0, int Planes>
PANO_INLINE void interleave(const Vec (&planes)[Planes], float* target) {
  static_assert(Planes >= 2 && Planes <= 4);
  Vec woven = shuffle<Weave<Planes, Part, 1>>(planes[0], planes[1]);
  if constexpr (Planes > 2) woven = shuffle<Weave<Planes, Part, 2>>(woven, planes[2]);
  if constexpr (Planes > 3) woven = shuffle<Weave<Planes, Part, 3>>(woven, planes[3]);
  store(target + Part * kLanes, woven);
  if constexpr (Part + 1 < Planes) interleave<Part + 1>(planes, target);
}

// The reverse of gather_pairs: adds to each pair in turn, so places may repeat.
PANO_INLINE void scatter_add_pairs(float* base, const int32_t* places, Vec first, Vec second) {
  float pairs[2 * kLanes];
  store(pairs, shuffle<Zip<0>>(first, second));
  store(pairs + kLanes, shuffle<Zip<1>>(first, second));
  for (int lane = 0; lane < kLanes; ++lane) {
    float* target = base + places[lane];
    store(target, load<Floats<2>>(target) + load<Floats<2>>(pairs + 2 * lane));
  }
}

// Adds the vector's halves until To lanes are left.
template <int To, int N>
PANO_INLINE Floats<To> fold(Floats<N> values) {
  if constexpr (N == To) {
    return values;
  } else {
    struct Halves {
      Floats<N / 2> low, high;
    };
    const Halves halves = bit_cast<Halves>(values);
    return fold<To, N / 2>(halves.low + halves.high);
  }
}

// Lane i of the result is the sum over vectors[i].
template <int N>
PANO_INLINE Floats<4> sum_lanes_of_four(const Floats<N>* vectors) {
  const auto pair_up = [](Floats<4> a, Floats<4> b) {
    return Floats<4>{a[0], a[2], b[0], b[2]} + Floats<4>{a[1], a[3], b[1], b[3]};
  };
  return pair_up(pair_up(fold<4, N>(vectors[0]), fold<4, N>(vectors[1])),
                 pair_up(fold<4, N>(vectors[2]), fold<4, N>(vectors[3])));
}

PANO_INLINE float sum_lanes(Vec values) {
  const Floats<2> pair = fold<2, kLanes>(values);
  return pair[0] + pair[1];
}

template <int Step>
struct Across {
  static constexpr int source(int lane) { return lane ^ Step; }
};

template <int Step = kLanes / 2>
PANO_INLINE int largest(IntVec values) {
  const IntVec others = IntVec(shuffle<Across<Step>>(Vec(values), Vec(values)));
  values = values > others ? values : others;
  if constexpr (Step > 1) return largest<Step / 2>(values);
  return values[0];
}

// The bits are read as signed.
PANO_INLINE Vec to_floats(BitsVec whole) { return __builtin_convertvector(IntVec(whole), Vec); }

PANO_INLINE Vec clamp_to_unit(Vec values) {
#if defined(__AVX512F__)
  return _mm512_max_ps(_mm512_min_ps(values, splat(1)), Vec{});
#elif defined(__AVX2__)
  return _mm256_max_ps(_mm256_min_ps(values, splat(1)), Vec{});
#else
  values = values < 1.0f ? values : splat(1);
  return values > 0.0f ? values : Vec{};
#endif
}

// The upper halves of the products.
PANO_INLINE ShortVec multiply_high(ShortVec a, ShortVec b) {
#if defined(__AVX512F__)
  return ShortVec(_mm512_mulhi_epu16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return ShortVec(_mm256_mulhi_epu16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return ShortVec(_mm_mulhi_epu16(__m128i(a), __m128i(b)));
#else
  using Wide = VectorOf<uint32_t, 2 * kLanes>::Type;
  return __builtin_convertvector(
      __builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide) >> 16, ShortVec);
#endif
}

PANO_INLINE IntVec lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<IntVec>(numbers);
}

PANO_INLINE Vec square_root(Vec values) {
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = __builtin_sqrtf(values[lane]);
  return values;
}

// To a float's last place or two, for finite values that are not near zero.
PANO_INLINE Vec reciprocal(Vec values) {
#if defined(__AVX512F__)
  const Vec guess = _mm512_rcp14_ps(values);
  return guess + guess * (1.0f - values * guess);
#else
  return 1.0f / values;
#endif
}

// NaN stays NaN.
PANO_INLINE Vec at_least_or_nan(Vec low, Vec values) {
#if defined(__AVX512F__)
  return _mm512_max_ps(low, values);
#elif defined(__AVX2__)
  return _mm256_max_ps(low, values);
#else
  return values < low ? low : values;
#endif
}

// The same.
PANO_INLINE Vec clamp(Vec values, Vec low, Vec high) {
  values = at_least_or_nan(low, values);
#if defined(__AVX512F__)
  return _mm512_min_ps(high, values);
#elif defined(__AVX2__)
  return _mm256_min_ps(high, values);
#else
  return values > high ? high : values;
#endif
}

// While it lives, this thread takes subnormal floats, which many x86 cores compute slowly, as zero.
struct FlushSubnormals {
#ifdef __SSE2__
  const unsigned before = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(before | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(before); }
#else
  FlushSubnormals() {}
#endif
};

PANO_INLINE bool any(IntVec mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

// A vector as the Lanes of common/bilinear.h.
struct Lanes {
  using Float = Vec;
  using Int = IntVec;
  using Mask = IntVec;
  static PANO_INLINE Vec abs(Vec values) { return Vec(BitsVec(values) & 0x7fffffff); }
  static PANO_INLINE Int to_int(Vec values) { return __builtin_convertvector(values, Int); }
  // Need only be right below 2^23.
  static PANO_INLINE Vec floor(Vec values) {
#if defined(__AVX512F__)
    return _mm512_floor_ps(values);
#elif defined(__AVX2__)
    return _mm256_floor_ps(values);
#else
    const Vec whole = __builtin_convertvector(to_int(abs(values) < 1e9f ? values : Vec{}), Vec);
    return whole > values ? whole - 1.0f : whole;
#endif
  }
  static PANO_INLINE Mask in_range(Int values, int size) {
    return BitsVec(values) < uint32_t(size);
  }
  static PANO_INLINE Int modulo(Int values, int size) {
    values = values < 0 ? values + size : values >= size ? values - size : values;
    if (!any(~in_range(values, size))) return values;
    values %= size;
    return values < 0 ? values + size : values;
  }
};

PANO_INLINE Vec widen(const float* source) { return load(source); }
PANO_INLINE void narrow(float* target, Vec values) { store(target, values); }

using ByteVec = VectorOf<uint8_t, kLanes>::Type;

PANO_INLINE Vec widen(const uint8_t* source) {
#if defined(__AVX512F__)
  const IntVec whole = IntVec(_mm512_cvtepu8_epi32(load<__m128i>(source)));
#elif defined(__AVX2__)
  const IntVec whole = IntVec(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(source))));
#else
  const IntVec whole = __builtin_convertvector(load<ByteVec>(source), IntVec);
#endif
  return __builtin_convertvector(whole, Vec);
}

// `values` are not negative.
PANO_INLINE void narrow(uint8_t* target, Vec values) {
  const IntVec whole = Lanes::to_int(values + 0.5f);
#if defined(__AVX512F__)
  store(target, _mm512_cvtusepi32_epi8(__m512i(whole)));
#elif defined(__AVX2__)
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(whole)),
                                         _mm256_extracti128_si256(__m256i(whole), 1));
  store(target, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
#elif defined(__SSE2__)
  const __m128i halves = _mm_packs_epi32(__m128i(whole), __m128i(whole));
  store(target, _mm_cvtsi128_si32(_mm_packus_epi16(halves, halves)));
#else
  store(target, __builtin_convertvector(whole < 255 ? whole : 255, ByteVec));
#endif
}

PANO_INLINE BitsVec load_bits(const void* source) {
  return __builtin_convertvector(load<HalfBitsVec>(source), BitsVec);
}
PANO_INLINE void store_bits(void* target, BitsVec bits) {
  store(target, __builtin_convertvector(bits, HalfBitsVec));
}

PANO_INLINE Vec widen(const BFloat16* source) { return Vec(load_bits(source) << 16); }
PANO_INLINE void narrow(BFloat16* target, Vec values) {
  const BitsVec bits = BitsVec(values);
  store_bits(target,
             values != values ? BitsVec{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

PANO_INLINE Vec widen(const Float16* source) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(source));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(source));
#else
  const BitsVec bits = load_bits(source), size = bits & 0x7fff;
  const BitsVec subnormal = BitsVec(__builtin_convertvector(IntVec(size), Vec) * 0x1p-24f);
  const BitsVec normal = (size << 13) + (112 << 23), special = (size << 13) | 0x7f800000;
  return Vec((size < 0x400 ? subnormal : size < 0x7c00 ? normal : special) | (bits ^ size) << 16);
#endif
}

PANO_INLINE void narrow(Float16* target, Vec values) {
#if defined(__AVX512F__)
  store(target, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  store(target, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
  const Vec size = Lanes::abs(values);
  const BitsVec bits = BitsVec(size);
  // Beside 0.5, a float's last place is that of a subnormal half, so the sum rounds it.
  const BitsVec subnormal = BitsVec(size + 0.5f) - 0x3f000000;
  const BitsVec normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const BitsVec special = size != size ? BitsVec{} + 0x7e00 : BitsVec{} + 0x7c00;
  const BitsVec result = size < 0x1p-14f ? subnormal : size < 65536.0f ? normal : special;
  store_bits(target, result | (BitsVec(values) ^ bits) >> 16);
#endif
}

}  // namespace pano::cpu::PANO_ISA
