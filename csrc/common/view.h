// How kernels see a tensor. Like all of common/, this is C++11 without system headers, so that the
// oldest CUDA compilers take it.
#pragma once

#ifdef __CUDACC__
#define PANO_INLINE __device__ __forceinline__
#define PANO_MATH(name) name
#else
#define PANO_INLINE inline __attribute__((always_inline))
#define PANO_MATH(name) __builtin_##name
#endif

namespace pano {

typedef long long Index;

// The last three are integers and other types that kernels only copy.
enum DType { kFloat32, kFloat16, kBFloat16, kUInt8, kBits16, kBits32, kBits64 };

static inline int bytes_of(DType dtype) {
  return dtype == kUInt8 ? 1 : dtype == kBits64 ? 8 : dtype == kFloat32 || dtype == kBits32 ? 4 : 2;
}

struct Float16 {
  unsigned short bits;
};

struct BFloat16 {
  unsigned short bits;
};

// A contiguous tensor.
template <class T>
struct Address {
  T* data;
};

// Up to four axes, with strides in elements. `data` is null for an absent tensor.
struct View {
  void* data;
  DType dtype;
  Index stride[4];

  PANO_INLINE Index at(Index entry, Index channel, Index y, Index x) const {
    return entry * stride[0] + channel * stride[1] + y * stride[2] + x * stride[3];
  }
};

}  // namespace pano
