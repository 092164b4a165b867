// Loads, stores and scalar maths for device code: C++11, without system headers.
//
// Half precision is only ever storage, since Pascal computes in it at 1/64 of the float32 rate.
#pragma once

#include "common/view.h"

namespace pano {
namespace cuda {

const int kThreads = 256;

#ifdef __CUDACC__  // A host compiler has no PTX, and brings its own pair.
PANO_INLINE float half_bits_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
PANO_INLINE unsigned short float_to_half_bits(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

PANO_INLINE float to_float(float value) { return value; }
PANO_INLINE float to_float(unsigned char value) { return value; }
PANO_INLINE float to_float(Float16 value) { return half_bits_to_float(value.bits); }
PANO_INLINE float to_float(BFloat16 value) { return __uint_as_float(unsigned(value.bits) << 16); }

PANO_INLINE unsigned short float_to_bfloat_bits(float value) {
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

PANO_INLINE void from_float(float* target, float value) { *target = value; }
PANO_INLINE void from_float(Float16* target, float value) {
  target->bits = float_to_half_bits(value);
}
PANO_INLINE void from_float(BFloat16* target, float value) {
  target->bits = float_to_bfloat_bits(value);
}
// `value` is not negative.
PANO_INLINE void from_float(unsigned char* target, float value) {
  *target = int(fminf(value + 0.5f, 255));
}

// Predicated loads of N values, all in flight together; the others become zero.
template <class T, int N>
PANO_INLINE void load_as(const void* data, const Index* indices, const bool* predicates,
                         float* values) {
  T loaded[N] = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (predicates[i]) loaded[i] = static_cast<const T*>(data)[indices[i]];
  }
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = to_float(loaded[i]);
}

template <int N>
PANO_INLINE void load(const View& view, const Index* indices, const bool* predicates,
                      float* values) {
  if (view.dtype == kFloat32) return load_as<float, N>(view.data, indices, predicates, values);
  if (view.dtype == kFloat16) return load_as<Float16, N>(view.data, indices, predicates, values);
  load_as<BFloat16, N>(view.data, indices, predicates, values);
}

PANO_INLINE void store(const View& view, Index index, float value) {
  if (view.dtype == kFloat32) return from_float(static_cast<float*>(view.data) + index, value);
  if (view.dtype == kFloat16) return from_float(static_cast<Float16*>(view.data) + index, value);
  from_float(static_cast<BFloat16*>(view.data) + index, value);
}

// Whether a tensor's pixels lie closer together than its channels.
PANO_INLINE bool pixels_inner(const View& view) { return view.stride[3] <= view.stride[1]; }

// N values that move in one instruction.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T lane[N];
};

typedef Pack<float, 4> Quad;

template <int Bytes>
struct Word;
template <>
struct Word<1> {
  typedef unsigned char Type;
};
template <>
struct Word<2> {
  typedef unsigned short Type;
};
template <>
struct Word<4> {
  typedef unsigned Type;
};
template <>
struct Word<8> {
  typedef uint2 Type;
};
template <>
struct Word<16> {
  typedef uint4 Type;
};

// Through the read-only cache, the only one next to the cores that Pascal uses by default.
template <int N, class T>
PANO_INLINE Pack<T, N> load_pack(const T* source, bool predicate) {
  typedef typename Word<sizeof(T) * N>::Type Bits;
  union {
    Bits bits;
    Pack<T, N> pack;
  } loaded = {};
  if (predicate) loaded.bits = __ldg(reinterpret_cast<const Bits*>(source));
  return loaded.pack;
}

template <int N, class T>
PANO_INLINE Pack<float, N> to_floats(const Pack<T, N>& pack) {
  Pack<float, N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result.lane[i] = to_float(pack.lane[i]);
  return result;
}

template <int N, class T>
PANO_INLINE Pack<float, N> gather(const T* source, bool predicate) {
  return to_floats(load_pack<N>(source, predicate));
}

// An entry of a vector that may be null, or `otherwise` there and from `end` on.
PANO_INLINE float optional(const float* values, int index, int end, float otherwise) {
  return values && index < end ? __ldg(values + index) : otherwise;
}

PANO_INLINE unsigned long long address_of(const void* pointer) {
  return reinterpret_cast<unsigned long long>(pointer);
}

template <int N>
PANO_INLINE void atomic_add_scaled(float* target, const Pack<float, N>& values, float scale) {
#pragma unroll
  for (int i = 0; i < N; ++i) atomicAdd(target + i, values.lane[i] * scale);
}

#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
PANO_INLINE void atomic_add_scaled(float* target, const Pack<float, 4>& values, float scale) {
  const float* v = values.lane;
  atomicAdd(reinterpret_cast<float4*>(target),
            make_float4(v[0] * scale, v[1] * scale, v[2] * scale, v[3] * scale));
}
#endif

// The sum over `width` neighbouring threads, a power of two up to 32. Full warps must call it.
PANO_INLINE float warp_reduce_sum(float value, int width) {
  for (int step = width / 2; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

}  // namespace cuda
}  // namespace pano
