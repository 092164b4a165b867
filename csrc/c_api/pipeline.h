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

  pano::LookupTable lookup_table() const {
    return {section<int>(file.starts),
            section<int>(file.cameras),
            section<float>(file.samples),
            file.header.fields,
            file.pixels(),
            file.header.wrap != 0};
  }

  void require_cameras(int count) const {
    if (count == file.header.cameras) return;
    pano::refuse("it needs " + std::to_string(file.header.cameras) + " frames, got " +
                 std::to_string(count));
  }

  // A camera's checked frame, with `depth` bytes a pixel; 0 stands for an unknown format.
  pano::Image image(const pano_frame& frame, int camera, int depth) const {
    const int height = file.frame_side(camera, 0), width = file.frame_side(camera, 1);
    const char* error = !frame.pixels                             ? "it has no pixels"
                        : !depth                                  ? "its format is unknown"
                        : frame.row_bytes < size_t(depth) * width ? "its row_bytes are too few"
                                                                  : nullptr;
    const bool fits = frame.height == height && frame.width == width;
    if (error || !fits) {
      pano::refuse("frame " + std::to_string(camera) + ": " +
                   (fits ? error
                         : "it is " + pano::size_text(frame.height, frame.width) +
                               ", but was exported as " + pano::size_text(height, width)));
    }
    void* pixels = const_cast<void*>(frame.pixels);
    return {{pixels, pano::kUInt8, {0, 1, pano::Index(frame.row_bytes), depth}}, height, width};
  }

  pano::Image rgb_image(const pano_frame& frame, int camera) const {
    const int depth = unsigned(frame.format) > PANO_BGRA ? 0 : frame.format >= PANO_RGBA ? 4 : 3;
    pano::Image rgb = image(frame, camera, depth);
    if (frame.format == PANO_BGR || frame.format == PANO_BGRA)
      rgb.view.data = static_cast<char*>(rgb.view.data) + 2, rgb.view.stride[1] = -1;
    return rgb;
  }

  // For logits that still have their margins.
  pano::ByteLabels byte_labels(unsigned char* labels) const {
    return {labels, section<unsigned char>(file.labels), section<unsigned char>(file.seen),
            file.header.margin, nullptr};
  }
};
