// Enough of CUDA to run our kernels and their launch code on a CPU, for tests only.
//
// Each CUDA thread is a fiber, and blocks run one after another. A warp runs alone until all of it
// waits at a barrier, and the order of threads flips from block to block, so a missing barrier
// reads stale shared memory. Races between blocks, tensor cores and timing are not modelled.
#pragma once

#include <math.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>

#define __global__
#define __shared__ static
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
extern dim3 threadIdx, blockIdx, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorDivergentBarrier };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
typedef void* cudaStream_t;
struct cudaFuncAttributes {};

namespace shim {

cudaError_t run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
unsigned exchange(unsigned value, unsigned lane_mask);
void record_load(const void* address, unsigned bytes);  // in loads.cpp

template <class To, class From>
To bit_cast(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

}  // namespace shim

template <class Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments), dim3 grid, dim3 block, void** arguments,
                             size_t, cudaStream_t) {
  return shim::run_grid(grid.x, block.x, [&] { kernel(*static_cast<Arguments*>(arguments[0])); });
}
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
// Device memory is the heap, where AddressSanitizer watches it.
inline cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return *memory = std::malloc(bytes), cudaSuccess;
}
inline cudaError_t cudaFree(void* memory) { return std::free(memory), cudaSuccess; }
inline cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind) {
  return std::memcpy(target, source, bytes), cudaSuccess;
}
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorDivergentBarrier ? "divergent barrier" : "invalid configuration";
}

using std::max;
using std::min;

void __syncthreads();
void __syncwarp();
inline float __uint_as_float(unsigned bits) { return shim::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return shim::bit_cast<unsigned>(value); }
inline float __shfl_xor_sync(unsigned, float value, int lane_mask) {
  return __uint_as_float(shim::exchange(__float_as_uint(value), lane_mask));
}
#define __expf expf
inline float __fdividef(float dividend, float divisor) { return dividend / divisor; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (static_cast<unsigned long long>(high) << 32 | low) >> shift % 32;
}
inline void atomicAdd(float* target, float value) { *target += value; }
// Inlined, so that record_load can tell one load instruction from another.
template <class T>
inline __attribute__((always_inline)) T __ldg(const T* source) {
#ifdef SHIM_RECORDS_LOADS
  shim::record_load(source, sizeof(T));
#endif
  return *source;
}

inline float half_bits_to_float(unsigned short bits) { return shim::bit_cast<_Float16>(bits); }
inline unsigned short float_to_half_bits(float value) {
  return shim::bit_cast<unsigned short>(_Float16(value));
}

// Streams and events, for csrc/runtime. Work runs as it is enqueued, so they order nothing.
typedef void* cudaEvent_t;
enum { cudaStreamNonBlocking = 1, cudaEventDisableTiming };
const cudaMemcpyKind cudaMemcpyDeviceToDevice = cudaMemcpyHostToDevice;
inline cudaError_t cudaMallocHost(void** memory, size_t bytes) { return cudaMalloc(memory, bytes); }
inline cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned) { return cudaMalloc(s, 1); }
inline cudaError_t cudaStreamDestroy(cudaStream_t stream) { return cudaFree(stream); }
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned) { return cudaMalloc(e, 1); }
inline cudaError_t cudaEventDestroy(cudaEvent_t event) { return cudaFree(event); }
inline cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
inline cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
inline cudaError_t cudaMemcpy2DAsync(void* target, size_t target_pitch, const void* source,
                                     size_t source_pitch, size_t width, size_t height,
                                     cudaMemcpyKind, cudaStream_t) {
  for (size_t row = 0; row < height; ++row) {
    std::memcpy(static_cast<char*>(target) + row * target_pitch,
                static_cast<const char*>(source) + row * source_pitch, width);
  }
  return cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes,
                                   cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpy(target, source, bytes, kind);
}
