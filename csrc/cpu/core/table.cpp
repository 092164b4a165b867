// The kernels of one instruction set, which PANO_ISA names.
#include "cpu/api.h"

namespace pano::cpu::PANO_ISA {

#define PANO_DECLARE(name, ...) Index name(__VA_ARGS__, Resources);
PANO_CPU_KERNELS(PANO_DECLARE)

#define PANO_NAME(name, ...) name,
extern const Kernels table = {PANO_CPU_KERNELS(PANO_NAME)};

}  // namespace pano::cpu::PANO_ISA
