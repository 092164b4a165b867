// The CPU kernels, as one table of functions per instruction set.
#pragma once

#include <string>
#include <vector>

#include "common/deform.h"

namespace pano::cpu {

// A kernel given no workspace does nothing, and returns how many floats of it the call needs.
struct Resources {
  int threads;
  float* workspace;
};

// The weight, and its gradient, are contiguous.
struct DeformTensors {
  View input, offset, weight, bias, mask;
};

struct Kernels {
  Index (*deform_forward)(const DeformGeometry&, const DeformTensors&, const View& output,
                          Index window_bytes, Resources);
  Index (*deform_backward)(const DeformGeometry&, const DeformTensors&, const View& grad_output,
                           const DeformTensors& gradients, Index window_bytes, Resources);
};

// Those that were built and that this CPU has, the widest last.
std::vector<std::string> instruction_sets();

const Kernels& kernels(const std::string& instruction_set);

// Asks for large pages behind memory about to be filled, which saves most of its page faults.
void prefer_large_pages(void* data, size_t bytes);

}  // namespace pano::cpu
