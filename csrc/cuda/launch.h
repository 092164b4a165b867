// Checked launches on the caller's device and stream.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/api.h"
#include "cuda/device.cuh"
#include "cuda/status.h"

#define PANO_FOR_DTYPE(kernel, dtype) \
  (dtype == kFloat32 ? kernel<float> : dtype == kFloat16 ? kernel<Float16> : kernel<BFloat16>)

namespace pano {
namespace cuda {

// The caller has made `queue.device` current; setting it binds this thread, if it is a new one.
template <class Arguments>
void launch(const char* name, void (*kernel)(Arguments), Index blocks, Arguments arguments,
            Queue queue, int threads = kThreads) {
  if (blocks > 0x7fffffff) throw std::length_error(std::string(name) + ": too many blocks");
  check(cudaSetDevice(queue.device), name);
  void* pointers[] = {&arguments};
  check(cudaLaunchKernel(kernel, dim3(unsigned(blocks)), dim3(threads), pointers, 0,
                         static_cast<cudaStream_t>(queue.stream)),
        name);
}

// Two for each multiprocessor of a GTX 1080 Ti. Layers halve their blocks' outputs to get nearer.
const int kBlocksToFill = 56;

inline Index ceil_div(Index size, Index block) { return (size + block - 1) / block; }

}  // namespace cuda
}  // namespace pano
