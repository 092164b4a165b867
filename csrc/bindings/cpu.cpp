#include <pybind11/stl.h>

#include <functional>

#include "bindings/casters.h"
#include "cpu/api.h"

PANO_ARGUMENT(pano::cpu::Resources);
PANO_ARGUMENT(pano::cpu::DeformTensors);
PANO_ARGUMENT(pano::cpu::AttentionSizes);
PANO_ARGUMENT(pano::cpu::AttentionTensors);
PANO_ARGUMENT(pano::cpu::MatrixSizes);
PANO_ARGUMENT(pano::cpu::MixTensors);
PANO_ARGUMENT(pano::cpu::QParams);
PANO_ARGUMENT(pano::cpu::Epilogue);
PANO_ARGUMENT(pano::cpu::PackedMatrix);
PANO_ARGUMENT(pano::cpu::Affine);
PANO_ARGUMENT(pano::cpu::Convolution);
PANO_ARGUMENT(pano::cpu::Depthwise);
PANO_ARGUMENT(pano::cpu::InvertedResidual);
PANO_ARGUMENT(pano::cpu::Predictor);

namespace pano::cpu {

inline void from_python(pybind11::handle source, Resources& resources) {
  Address<float> workspace;
  unpack(source, resources.threads, workspace);
  resources.workspace = workspace.data;
}

inline void from_python(pybind11::handle source, DeformTensors& tensors) {
  unpack(source, tensors.input, tensors.offset, tensors.weight, tensors.bias, tensors.mask);
}

inline void from_python(pybind11::handle source, AttentionSizes& s) {
  unpack(source, s.batch, s.heads, s.depth, s.channels, s.queries, s.keys, s.scale, s.operands);
}

inline void from_python(pybind11::handle source, AttentionTensors& tensors) {
  unpack(source, tensors.query, tensors.key, tensors.value, tensors.output);
}

inline void from_python(pybind11::handle source, MatrixSizes& s) {
  unpack(source, s.batch, s.rows, s.columns, s.pixels, s.unit);
}

inline void from_python(pybind11::handle source, MixTensors& t) {
  unpack(source, t.output, t.through, t.matrices[0], t.maps[0], t.matrices[1], t.maps[1]);
}

inline void from_python(pybind11::handle source, QParams& q) {
  unpack(source, q.scale, q.zero_point);
}

inline void from_python(pybind11::handle source, Epilogue& e) {
  unpack(source, e.output, e.residual, e.before, e.after, e.output_qparams, e.residual_qparams);
}

inline void from_python(pybind11::handle source, PackedMatrix& m) {
  Address<float> weights, bias, scales;
  unpack(source, weights, bias, m.depth, m.outputs, m.panel_width, m.components, m.operands, scales,
         m.left, m.skips_padding);
  m.weights = weights.data, m.bias = bias.data, m.scales = scales.data;
}

inline void from_python(pybind11::handle source, Affine& a) { unpack(source, a.scale, a.shift); }

inline void from_python(pybind11::handle source, Convolution& c) {
  unpack(source, c.geometry, c.input, c.weights, c.algorithm, c.prologue, c.prologue_activation);
}

inline void from_python(pybind11::handle source, Depthwise& depthwise) {
  Address<float> weights;
  unpack(source, weights, depthwise.group, depthwise.activation);
  depthwise.weights = weights.data;
}

inline void from_python(pybind11::handle source, InvertedResidual& b) {
  unpack(source, b.geometry, b.input, b.epsilon, b.expand, b.activation, b.depthwise, b.project);
}

inline void from_python(pybind11::handle source, Predictor& p) {
  unpack(source, p.depthwise, p.weights, p.limit);
}

// A kernel with its arguments, which can be run again without Python's part in it.
struct Launch {
  std::function<Index(Resources)> run;
};

// In order. Without a workspace, gives the floats that the neediest takes.
Index run(const std::vector<const Launch*>& launches, Resources resources) {
  Index floats = 1;
  for (const Launch* launch : launches) floats = std::max(floats, launch->run(resources));
  return floats;
}

template <class... Arguments>
struct Binder {
  static void define(pybind11::module_& module, const char* name,
                     Index (*Kernels::*entry)(Arguments..., Resources)) {
    module.def(name, [entry](const std::string& instruction_set, Arguments... arguments) {
      const auto kernel = kernels(instruction_set).*entry;
      return Launch{[=](Resources resources) { return kernel(arguments..., resources); }};
    });
  }
};

template <class... Arguments>
Binder<Arguments...> binder_of(void (*)(Arguments...));

// Each takes the instruction set and its arguments, and gives a Launch.
void define_kernels(pybind11::module_& module) {
#define PANO_BIND(name, ...) \
  decltype(binder_of(std::declval<void (*)(__VA_ARGS__)>()))::define(module, #name, &Kernels::name);
  PANO_CPU_KERNELS(PANO_BIND)
}

}  // namespace pano::cpu

PYBIND11_MODULE(_cpu, module) {
  using namespace pano::cpu;
  module.attr("DEVICE_TYPE") = "cpu";
#ifdef _OPENMP
  module.attr("THREADED") = true;
#else
  module.attr("THREADED") = false;
#endif
  module.def("instruction_sets", &instruction_sets);
  module.def("has_bfloat16", &has_bfloat16);
  module.def("has_dot_product", &has_dot_product);
  module.def("prefer_large_pages", [](uintptr_t address, size_t bytes) {
    prefer_large_pages(reinterpret_cast<void*>(address), bytes);
  });
  pybind11::class_<Launch>(module, "Launch", pybind11::module_local());
  module.def("run", &run, pybind11::call_guard<pybind11::gil_scoped_release>());
  define_kernels(module);
}
