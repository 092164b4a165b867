#include "bindings/casters.h"
#include "cuda/api.h"

PANO_ARGUMENT(pano::cuda::Queue);
PANO_ARGUMENT(pano::cuda::ChannelCopy);
PANO_ARGUMENT(pano::cuda::DeformTile);
PANO_ARGUMENT(pano::cuda::DeformTileGradients);
PANO_ARGUMENT(pano::cuda::DeformFilter);
PANO_ARGUMENT(pano::cuda::DeformWeights);
PANO_ARGUMENT(pano::cuda::DeformLayer);

namespace pano::cuda {

inline void from_python(pybind11::handle source, Queue& queue) {
  uintptr_t stream;
  unpack(source, queue.device, stream);
  queue.stream = reinterpret_cast<void*>(stream);
}

inline void from_python(pybind11::handle source, ChannelCopy& copy) {
  unpack(source, copy.target, copy.source, copy.batch, copy.pixels, copy.runs, copy.target_run,
         copy.source_run);
}

inline void from_python(pybind11::handle source, DeformTile& tile) {
  View columns;
  unpack(source, tile.geometry, tile.first_y, tile.first_x, tile.segment, tile.padded_segment,
         tile.planar, tile.group_columns, tile.input, tile.offset, tile.mask, columns);
  tile.columns = static_cast<float*>(columns.data);
}

inline void from_python(pybind11::handle source, DeformTileGradients& gradients) {
  View input;
  unpack(source, input, gradients.offset, gradients.mask, gradients.resample,
         gradients.vector_atomics);
  gradients.input = static_cast<float*>(input.data);
}

inline void from_python(pybind11::handle source, DeformFilter& filter) {
  unpack(source, filter.channels, filter.outputs, filter.side, filter.mlp);
}

inline void from_python(pybind11::handle source, DeformWeights& w) {
  unpack(source, w.weight, w.bias, w.depthwise, w.predictor, w.predictor_bias);
}

inline void from_python(pybind11::handle source, DeformLayer& layer) {
  unpack(source, layer.filter, layer.input, layer.batch, layer.height, layer.width, layer.stride,
         layer.wrap, layer.offset_limit);
}

}  // namespace pano::cuda

PYBIND11_MODULE(_cuda, module) {
  module.attr("DEVICE_TYPE") = PANO_DEVICE_TYPE;
  module.attr("ARCHITECTURES") = PANO_ARCHITECTURES;
  module.def("probe", &pano::cuda::probe);
  module.def("deform_layer_packed_floats", &pano::cuda::deform_layer_packed_floats);
  module.def("deform_layer_workspace_floats", &pano::cuda::deform_layer_workspace_floats);
  // A launch waits when the GPU's queue is full.
  const pybind11::call_guard<pybind11::gil_scoped_release> unlocked;
  module.def("copy_channels", &pano::cuda::copy_channels, unlocked);
  module.def("deform_sample", &pano::cuda::deform_sample, unlocked);
  module.def("deform_scatter", &pano::cuda::deform_scatter, unlocked);
  module.def("deform_layer_pack", &pano::cuda::deform_layer_pack, unlocked);
  module.def("deform_layer", &pano::cuda::deform_layer, unlocked);
  module.def("upsample_argmax", &pano::cuda::upsample_argmax, unlocked);
  module.def("upsample_loss", &pano::cuda::upsample_loss, unlocked);
  module.def("upsample_loss_backward", &pano::cuda::upsample_loss_backward, unlocked);
  module.def("remap_forward", &pano::cuda::remap_forward, unlocked);
  module.def("remap_backward", &pano::cuda::remap_backward, unlocked);
  module.def("stitch_forward", &pano::cuda::stitch_forward, unlocked);
  module.def("stitch_backward", &pano::cuda::stitch_backward, unlocked);
  module.def("stitch_labels", &pano::cuda::stitch_labels, unlocked);
  module.def("boundary_forward", &pano::cuda::boundary_forward, unlocked);
  module.def("boundary_backward", &pano::cuda::boundary_backward, unlocked);
}
