// What a fused layer does with its result before storing it; ops/fused/definition.py defines it.
#pragma once

#include "common/view.h"

namespace pano {

// In the order of ACTIVATIONS in ops/fused/activations.py.
enum ActivationKind {
  kIdentity,
  kRelu,
  kPrelu,
  kClamp,
  kGelu,
  kGeluTanh,
  kSilu,
  kHardswish,
  kSigmoid,
  kHardsigmoid,
  kTanh,
  kElu,
  kMish
};

struct Activation {
  int kind;
  const float* parameters;  // each channel's slope; the two bounds; or ELU's alpha
};

// output = after(before(result) + residual). The output has any layout, and may be the residual.
struct Epilogue {
  View output, residual;
  Activation before, after;
};

}  // namespace pano
