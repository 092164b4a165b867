#include "cuda/launch.h"

namespace pano {
namespace cuda {
namespace {

__global__ void nothing(int) {}

}  // namespace

const char* probe(int device) {
  int previous = 0;
  cudaFuncAttributes attributes;
  cudaError_t status = cudaGetDevice(&previous);
  if (status == cudaSuccess) {
    status = cudaSetDevice(device);
    if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, nothing);
    cudaSetDevice(previous);
  }
  cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace cuda
}  // namespace pano
