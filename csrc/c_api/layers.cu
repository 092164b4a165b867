// DPE and DMLP.
#include "c_api/operands.h"

using namespace pano;

namespace {

cuda::DeformFilter filter_of(const pano_deform_layer* layer) {
  require(layer, "layer is null");
  require(unsigned(layer->kind) <= PANO_DMLP, "the layer's kind is unknown");
  const bool mlp = layer->kind == PANO_DMLP;
  require(!mlp || (layer->kernel_size == 1 && layer->stride == 1),
          "DMLP's kernel_size and stride must be 1");
  check_range("channels", layer->channels, kMaxChannels);
  check_range("out_channels", layer->out_channels, kMaxChannels);
  check_range("kernel_size", layer->kernel_size, kMaxKernelSize);
  check_range("stride", layer->stride, kMaxKernelSize);
  return {layer->channels, layer->out_channels, layer->kernel_size, mlp};
}

// Leaves the input's data alone.
cuda::DeformLayer layer_of(const pano_deform_layer* layer, const pano_tensor* input) {
  const cuda::DeformFilter filter = filter_of(layer);
  require(layer->offset_limit >= 0, "offset_limit must be zero or more");
  check_input("input", input, filter.channels);
  View flat = view_of(*input);
  flat.stride[2] = flat.stride[3];
  return {filter,       flat,          input->batch,     input->height,
          input->width, layer->stride, layer->wrap != 0, layer->offset_limit};
}

// Contiguous [outputs, channels, side, side].
View weight_view(const float* data, Index channels, Index side) {
  return {const_cast<float*>(data), kFloat32, {channels * side * side, side * side, side, 1}};
}

}  // namespace

int pano_deform_packed_bytes(const pano_deform_layer* layer, size_t* bytes) {
  return guarded("pano_deform_packed_bytes", [&] {
    require(bytes, "bytes is null");
    *bytes = sizeof(float) * cuda::deform_layer_packed_floats(filter_of(layer));
  });
}

int pano_deform_pack(const pano_deform_layer* layer, const pano_deform_weights* w, void* packed,
                     size_t packed_bytes, void* stream) {
  return guarded("pano_deform_pack", [&] {
    const cuda::DeformFilter f = filter_of(layer);
    require(w && w->weight && w->predictor, "it needs a weight and a predictor");
    require(f.mlp == (w->depthwise != nullptr), "DMLP needs depthwise weights, and DPE has none");
    const cuda::DeformWeights weights = {
        weight_view(w->weight, f.channels, f.side), weight_view(w->bias, 1, 1),
        weight_view(w->depthwise, 1, 3), weight_view(w->predictor, f.channels, f.side),
        weight_view(w->predictor_bias, 1, 1)};
    const Address<float> target =
        checked_buffer("packed", packed, packed_bytes, cuda::deform_layer_packed_floats(f));
    cuda::deform_layer_pack(f, weights, target, on_current_device(stream));
  });
}

int pano_deform_workspace_bytes(const pano_deform_layer* layer, const pano_tensor* input,
                                size_t* bytes) {
  return guarded("pano_deform_workspace_bytes", [&] {
    require(bytes, "bytes is null");
    *bytes = sizeof(float) * cuda::deform_layer_workspace_floats(layer_of(layer, input));
  });
}

int pano_deform_forward(const pano_deform_layer* layer, const void* packed, size_t packed_bytes,
                        const pano_tensor* input, const pano_tensor* residual,
                        const pano_tensor* output, void* workspace, size_t workspace_bytes,
                        void* stream) {
  return guarded("pano_deform_forward", [&] {
    const cuda::DeformLayer l = layer_of(layer, input);
    checked_view("input", input);
    pano_tensor expected = *input;
    expected.channels = l.filter.outputs;
    expected.height = l.out_side(l.height), expected.width = l.out_side(l.width);
    const Epilogue epilogue = epilogue_of(*layer, expected, {input}, residual, output);
    const Address<float> weights =
        checked_buffer("packed", packed, packed_bytes, cuda::deform_layer_packed_floats(l.filter));
    const Address<float> scratch = checked_buffer("workspace", workspace, workspace_bytes,
                                                  cuda::deform_layer_workspace_floats(l));
    cuda::deform_layer(l, weights, epilogue, scratch, on_current_device(stream));
  });
}
