// Compiled once for each instruction set, which PANO_ISA names.
#include "cpu/deform_backward.h"
#include "cpu/deform_forward.h"

namespace pano::cpu::PANO_ISA {

extern const Kernels table = {deform_forward, deform_backward};

}  // namespace pano::cpu::PANO_ISA
