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

template <class To, class From>
PANO_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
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

template <int... Pair>
PANO_INLINE Vec load_pairs(const float* base, const int32_t* places,
                           std::integer_sequence<int, Pair...>) {
  return Vec(VectorOf<double, kLanes / 2>::Type{load<double>(base + places[Pair])...});
}

// base[place] and base[place + 1] for kLanes places. Plain 64-bit loads beat gather instructions.
PANO_INLINE void gather_pairs(const float* base, const int32_t* places, Vec& first, Vec& second) {
  constexpr auto pairs = std::make_integer_sequence<int, kLanes / 2>();
  const Vec low = load_pairs(base, places, pairs),
            high = load_pairs(base, places + kLanes / 2, pairs);
  first = shuffle<Unzip<0>>(low, high);
  second = shuffle<Unzip<1>>(low, high);
}

// The reverse: adds to each pair in turn, so places may repeat.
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

PANO_INLINE Vec square_root(Vec values) {
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = __builtin_sqrtf(values[lane]);
  return values;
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
