// Checks the caller's tensors and buffers, and describes them to the kernels.
#pragma once

#include "c_api/bounds.h"
#include "c_api/errors.h"
#include "c_api/pano.h"
#include "cuda/launch.h"

namespace pano {

const size_t kBufferAlignment = 16;

inline std::string shape_text(const pano_tensor& t) {
  return "[" + std::to_string(t.batch) + ", " + std::to_string(t.channels) + ", " +
         std::to_string(t.height) + ", " + std::to_string(t.width) + "]";
}

inline bool is_image_size(int height, int width) {
  return height >= 1 && width >= 1 && height <= kMaxImageSide && width <= kMaxImageSide &&
         Index(height) * width <= kMaxImagePixels;
}

// Leaves the data alone.
inline void check_description(const char* name, const pano_tensor* t) {
  if (!t) refuse(name + std::string(" is null"));
  if (unsigned(t->dtype) > PANO_BFLOAT16) refuse(name + std::string(" has an unknown dtype"));
  if (unsigned(t->layout) > PANO_NHWC) refuse(name + std::string(" has an unknown layout"));
  if (t->batch < 1 || t->channels < 1 || !is_image_size(t->height, t->width) ||
      double(t->batch) * t->channels * t->height * t->width > double(Index(1) << 40)) {
    refuse(name + (" is " + shape_text(*t)) +
           "; sizes must be positive, with at most 2^22 a side, 2^28 pixels and 2^40 values");
  }
}

// Of a tensor whose description has been checked.
inline View view_of(const pano_tensor& t) {
  static_assert(PANO_FLOAT16 == int(kFloat16) && PANO_BFLOAT16 == int(kBFloat16), "one numbering");
  const Index c = t.channels, h = t.height, w = t.width;
  const View planar = {t.data, DType(t.dtype), {c * h * w, h * w, w, 1}};
  const View interleaved = {t.data, DType(t.dtype), {c * h * w, 1, w * c, c}};
  return t.layout == PANO_NCHW ? planar : interleaved;
}

inline void check_address(const char* name, const void* data, size_t alignment) {
  if (!data) refuse(name + std::string(" is null"));
  if (reinterpret_cast<size_t>(data) % alignment)
    refuse(name + (" must be aligned to " + std::to_string(alignment)) + " bytes");
}

inline View checked_view(const char* name, const pano_tensor* t) {
  check_description(name, t);
  check_address(name, t->data, bytes_of(DType(t->dtype)));
  return view_of(*t);
}

inline Address<float> checked_buffer(const char* name, const void* data, size_t bytes,
                                     Index needed_floats) {
  const size_t needed = sizeof(float) * needed_floats;
  if (bytes < needed) {
    refuse(name + (" needs " + std::to_string(needed)) + " bytes, got " + std::to_string(bytes));
  }
  if (needed) check_address(name, data, kBufferAlignment);
  return {static_cast<float*>(const_cast<void*>(data))};
}

inline cuda::Queue on_current_device(void* stream) { return {cuda::current_device(), stream}; }

}  // namespace pano
