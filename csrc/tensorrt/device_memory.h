// Owns an op's weights on the current GPU.
#pragma once

#include <memory>
#include <vector>

#include "cuda/status.h"

namespace pano::tensorrt {

class DeviceMemory {
 public:
  // A dry one touches no GPU, and gives null for everything.
  explicit DeviceMemory(bool dry) : dry(dry) {}

  const bool dry;

  void* allocate(size_t bytes) {
    if (dry) return nullptr;
    void* data = nullptr;
    cuda::check(cudaMalloc(&data, bytes), "allocating the weights");
    Allocation owner(data, cudaFree);
    return allocations_.emplace_back(std::move(owner)).get();
  }

  template <class T>
  const T* upload(const void* values, size_t count) {
    void* data = allocate(count * sizeof(T));
    if (data)
      cuda::check(cudaMemcpy(data, values, count * sizeof(T), cudaMemcpyHostToDevice),
                  "copying weights");
    return static_cast<const T*>(data);
  }

  // Copies and packing use the default stream, for which an engine's streams need not wait.
  void synchronize() const {
    if (!dry) cuda::check(cudaDeviceSynchronize(), "copying weights");
  }

 private:
  using Allocation = std::unique_ptr<void, cudaError_t (*)(void*)>;
  std::vector<Allocation> allocations_;
};

}  // namespace pano::tensorrt
