// Deformable convolution at given offsets.
#include "c_api/operands.h"

using namespace pano;

namespace {

int out_side(const pano_deform_conv& l, int axis, int side) {
  check_range("kernel_size", l.kernel_size[axis], kMaxKernelSize);
  check_range("stride", l.stride[axis], kMaxSpacing);
  check_range("padding", l.padding[axis], kMaxSpacing, 0);
  check_range("dilation", l.dilation[axis], kMaxSpacing);
  const int room = side + 2 * l.padding[axis] - l.dilation[axis] * (l.kernel_size[axis] - 1) - 1;
  require(room >= 0, "the padded input is smaller than the dilated kernel");
  return room / l.stride[axis] + 1;
}

// Leaves all data alone.
cuda::DeformConv layer_of(const pano_deform_conv* l, const pano_tensor* input) {
  require(l, "layer is null");
  check_range("channels", l->channels, kMaxChannels);
  check_range("out_channels", l->out_channels, kMaxChannels);
  check_divisor("groups", l->groups, l->channels);
  check_divisor("groups", l->groups, l->out_channels);
  check_divisor("offset_groups", l->offset_groups, l->channels);
  check_float32_input("input", input, l->channels);
  cuda::DeformConv layer = {};
  DeformGeometry& g = layer.geometry;
  g.batch = input->batch, g.channels = l->channels, g.out_channels = l->out_channels;
  g.height = input->height, g.out_height = out_side(*l, 0, input->height);
  g.width = input->width, g.out_width = out_side(*l, 1, input->width);
  g.kernel_h = l->kernel_size[0], g.kernel_w = l->kernel_size[1];
  g.stride_h = l->stride[0], g.stride_w = l->stride[1];
  g.padding_h = l->padding[0], g.padding_w = l->padding[1];
  g.dilation_h = l->dilation[0], g.dilation_w = l->dilation[1];
  g.groups = l->groups, g.offset_groups = l->offset_groups, g.wrap = l->wrap != 0;
  layer.input = view_of(*input);
  return layer;
}

}  // namespace

int pano_deform_conv_workspace_bytes(const pano_deform_conv* layer, const pano_tensor* input,
                                     size_t* bytes) {
  return guarded("pano_deform_conv_workspace_bytes", [&] {
    require(bytes, "bytes is null");
    *bytes = sizeof(float) * cuda::deform_conv_workspace_floats(layer_of(layer, input));
  });
}

int pano_deform_conv_forward(const pano_deform_conv* layer, const pano_tensor* input,
                             const pano_tensor* offset, const pano_tensor* mask,
                             const pano_tensor* residual, const pano_tensor* output,
                             void* workspace, size_t workspace_bytes, void* stream) {
  return guarded("pano_deform_conv_forward", [&] {
    cuda::DeformConv l = layer_of(layer, input);
    const DeformGeometry& g = l.geometry;
    checked_view("input", input);
    pano_tensor expected = with_channels(*input, g.out_channels);
    expected.height = g.out_height, expected.width = g.out_width;
    const int slots = g.offset_groups * g.kernel_h * g.kernel_w;
    l.offset = matching_view("offset", offset, with_channels(expected, 2 * slots));
    if (mask) l.mask = matching_view("mask", mask, with_channels(expected, slots));
    l.weight = checked_weights("weight", layer->weight);
    l.bias = optional_weights("bias", layer->bias);
    const Epilogue epilogue =
        epilogue_of(*layer, expected, {input, offset, mask}, residual, output);
    const Address<float> scratch = checked_buffer("workspace", workspace, workspace_bytes,
                                                  cuda::deform_conv_workspace_floats(l));
    cuda::deform_conv(l, epilogue, scratch, on_current_device(stream));
  });
}
