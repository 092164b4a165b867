// Owners of CUDA's memory, streams and events.
#pragma once

#include <memory>
#include <type_traits>

#include "cuda/launch.h"

namespace pano {
namespace runtime {

struct Release {
  void operator()(void* memory) const { cudaFree(memory); }
};
struct ReleasePinned {
  void operator()(void* memory) const { cudaFreeHost(memory); }
};
struct DestroyStream {
  void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
};
struct DestroyEvent {
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
};

template <class T>
using DeviceArray = std::unique_ptr<T, Release>;
template <class T>
using PinnedArray = std::unique_ptr<T, ReleasePinned>;
using Stream = std::unique_ptr<std::remove_pointer<cudaStream_t>::type, DestroyStream>;
using Event = std::unique_ptr<std::remove_pointer<cudaEvent_t>::type, DestroyEvent>;

template <class T>
DeviceArray<T> device_array(size_t count) {
  void* memory = nullptr;
  cuda::check(cudaMalloc(&memory, count * sizeof(T)), "allocating device memory");
  return DeviceArray<T>(static_cast<T*>(memory));
}

template <class T>
PinnedArray<T> pinned_array(size_t count) {
  void* memory = nullptr;
  cuda::check(cudaMallocHost(&memory, count * sizeof(T)), "allocating pinned memory");
  return PinnedArray<T>(static_cast<T*>(memory));
}

// Returns once the copy has landed, since other streams do not wait for it.
inline void upload(void* target, const void* source, size_t bytes) {
  cuda::check(cudaMemcpy(target, source, bytes, cudaMemcpyHostToDevice), "copying to the GPU");
  cuda::check(cudaDeviceSynchronize(), "copying to the GPU");
}

// It does not wait for the default stream, where a caller may be stitching the next instant.
inline Stream new_stream() {
  cudaStream_t stream = nullptr;
  cuda::check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

inline Event new_event() {
  cudaEvent_t event = nullptr;
  cuda::check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return Event(event);
}

}  // namespace runtime
}  // namespace pano
