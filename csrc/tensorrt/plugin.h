// The one plugin class, which puts any op of op.h behind TensorRT's interface.
#pragma once

#include <NvInferRuntime.h>

#include "tensorrt/op.h"

namespace pano::tensorrt {

constexpr char kPluginVersion[] = "1";

// To TensorRT's logger, since no exception may reach it.
void report(const OpKind& kind, const char* layer, const char* error) noexcept;

// Throws if the attributes do not describe such an op.
nvinfer1::IPluginV2* make_plugin(const OpKind& kind, const char* layer, const char* space,
                                 std::vector<char> serialized);

}  // namespace pano::tensorrt
