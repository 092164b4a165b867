#include <pybind11/stl.h>

#include "bindings/casters.h"
#include "cpu/api.h"

namespace pano::cpu {

inline void from_python(pybind11::handle source, Resources& resources) {
  View workspace;
  unpack(source, resources.threads, workspace);
  resources.workspace = static_cast<float*>(workspace.data);
}

inline void from_python(pybind11::handle source, DeformTensors& tensors) {
  unpack(source, tensors.input, tensors.offset, tensors.weight, tensors.bias, tensors.mask);
}

// Binds an entry of the table, with the instruction set as its first argument.
template <class... Arguments>
void bind(pybind11::module_& module, const char* name, Index (*Kernels::* entry)(Arguments...)) {
  const auto call = [entry](const std::string& instruction_set, Arguments... arguments) {
    return (kernels(instruction_set).*entry)(arguments...);
  };
  module.def(name, call, pybind11::call_guard<pybind11::gil_scoped_release>());
}

}  // namespace pano::cpu

PANO_ARGUMENT(pano::cpu::Resources);
PANO_ARGUMENT(pano::cpu::DeformTensors);

PYBIND11_MODULE(_cpu, module) {
  using namespace pano::cpu;
  module.attr("DEVICE_TYPE") = "cpu";
#ifdef _OPENMP
  module.attr("THREADED") = true;
#else
  module.attr("THREADED") = false;
#endif
  module.def("instruction_sets", &instruction_sets);
  module.def("prefer_large_pages", [](uintptr_t address, size_t bytes) {
    prefer_large_pages(reinterpret_cast<void*>(address), bytes);
  });
  bind(module, "deform_forward", &Kernels::deform_forward);
  bind(module, "deform_backward", &Kernels::deform_backward);
}
