// What plugin.cpp needs to know of an op. Nothing here knows TensorRT.
#pragma once

#include <memory>
#include <stdexcept>

#include "c_api/pano.h"
#include "common/resample.h"
#include "tensorrt/attributes.h"
#include "tensorrt/device_memory.h"

namespace pano::tensorrt {

// An output's side: `fixed`, or else (the first input's + `growth`) / `stride` + 1.
struct Side {
  int fixed = 0, growth = -1, stride = 1;

  static Side of_window(int kernel, int stride, int padding, int dilation) {
    return {0, 2 * padding - dilation * (kernel - 1) - 1, stride};
  }
};

// Tensors are feature maps, but for frames and labels, which are int32 [batch, height, width].
struct Signature {
  int least_inputs = 1, most_inputs = 2;
  int channels = 0, out_channels = 0;  // 0 if the first input may have any number
  Side height, width;
  bool takes_half = false, takes_frames = false, gives_labels = false;
};

// Frames and labels are described as one channel. Without data, it asks for a workspace's size.
struct Call {
  std::array<pano_tensor, kMaxCameras> inputs;
  int count;
  pano_tensor output;
  void* workspace;
  size_t workspace_bytes;
  void* stream;

  const pano_tensor* optional(int index) const { return index < count ? &inputs[index] : nullptr; }
};

// Immutable once built, so that clones on any thread share one. Failures are exceptions.
struct Op {
  Signature signature;

  virtual ~Op() = default;
  virtual size_t workspace_bytes(const Call&) const { return 0; }
  virtual void enqueue(const Call& call) const = 0;
};

// Takes a status of the C API.
inline void check(int status) {
  if (status) throw std::runtime_error(pano_error());
}

// Calls one of the C API's functions that give a size.
template <class Query, class... Arguments>
size_t bytes_from(Query query, Arguments... arguments) {
  size_t bytes = 0;
  check(query(arguments..., &bytes));
  return bytes;
}

struct OpKind {
  const char* name;
  const char *integers, *floats, *texts;  // its own attributes' names, with spaces between
  bool has_epilogue;                      // and so the attributes of one
  // `memory` must outlive the op. With a dry one, the op only gives its signature and workspace.
  std::unique_ptr<Op> (*build)(const Attributes& attributes, DeviceMemory& memory);
};

template <class Derived>
std::unique_ptr<Op> build(const Attributes& attributes, DeviceMemory& memory) {
  return std::make_unique<Derived>(attributes, memory);
}

extern const OpKind kDeformConv, kDeformLayer, kAttention, kFeedForward, kLayerNorm;  // layers.cpp
extern const OpKind kStitch, kLabels;  // pipeline_ends.cpp

}  // namespace pano::tensorrt
