// A .stitch file on a GPU.
#pragma once

#include <memory>
#include <utility>

#include "c_api/pano.h"
#include "c_api/stitch_file.h"
#include "cuda/launch.h"

struct pano_pipeline {
  pano::StitchFile file;
  int device;
  std::unique_ptr<void, cudaError_t (*)(void*)> memory;  // the file's bytes, on the device

  pano_pipeline(pano::StitchFile loaded, int device)
      : file(std::move(loaded)), device(device), memory(0, cudaFree) {
    void* allocation = nullptr;
    pano::cuda::check(cudaSetDevice(device), "choosing the GPU");
    pano::cuda::check(cudaMalloc(&allocation, file.bytes.size()), "allocating the lookup table");
    memory.reset(allocation);
    pano::cuda::check(
        cudaMemcpy(allocation, file.bytes.data(), file.bytes.size(), cudaMemcpyHostToDevice),
        "copying the lookup table");
    // The copy may return before it lands, and the caller's streams need not wait for it.
    pano::cuda::check(cudaDeviceSynchronize(), "copying the lookup table");
    file.bytes.resize(file.affine);
    file.bytes.shrink_to_fit();
  }

  template <class T>
  const T* section(size_t start) const {
    return reinterpret_cast<const T*>(static_cast<const char*>(memory.get()) + start);
  }

  // For logits that still have their margins.
  pano::ByteLabels byte_labels(unsigned char* labels) const {
    return {labels, section<unsigned char>(file.labels), section<unsigned char>(file.seen),
            file.header.margin, nullptr};
  }
};
