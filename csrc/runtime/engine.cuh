// From an engine's output to labels. A thread owns a pixel; both kernels are bound by memory.
#pragma once

#include "runtime/labels.cuh"

namespace pano {
namespace runtime {

struct EngineOutput {
  const void* data;  // float32 logits [classes, height, width], or int32 labels [height, width]
  int classes, height, width;
  LabelImage labels;
};

template <bool Logits>
__global__ void __launch_bounds__(cuda::kThreads) engine_labels_kernel(EngineOutput output) {
  const Index pixels = Index(output.height) * output.width;
  const Index pixel = Index(blockIdx.x) * cuda::kThreads + threadIdx.x;
  if (pixel >= pixels) return;
  const int y = int(pixel / output.width), x = int(pixel % output.width);
  if (Logits) {
    const float* logit = static_cast<const float*>(output.data) + pixel;
    Argmax argmax;
#pragma unroll 4
    for (int c = 0; c < output.classes; ++c)
      argmax.add(c, __ldg(logit + c * pixels), output.labels.confidence);
    output.labels.store(y, x, argmax);
  } else {
    output.labels.store(y, x, __ldg(static_cast<const int*>(output.data) + pixel), 0);
  }
}

}  // namespace runtime
}  // namespace pano
