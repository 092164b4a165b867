// The layers whose weights need no packing: deformable convolution, attention, the feed-forward and
// LayerNorm.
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
cuda::DeformConv conv_of(const pano_deform_conv* l, const pano_tensor* input) {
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

// Of a tensor that has `count` channels from `first` on. Leaves its data alone.
void check_span(const char* name, const pano_tensor* t, int first, int count) {
  check_description(name, t);
  if (first < 0 || first > t->channels - count) {
    refuse(name + (" is " + shape_text(*t)) + ", and has no " + std::to_string(count) +
           " channels from " + std::to_string(first) + " on");
  }
}

View from_channel(View view, int first) {
  view.data = static_cast<float*>(view.data) + first * view.stride[1];
  return view;
}

// All that the workspace depends on.
cuda::Attention attention_of(const pano_attention* l, const pano_tensor* key) {
  require(l, "layer is null");
  check_range("depth", l->depth, kMaxChannels);
  check_range("out_channels", l->out_channels, kMaxChannels);
  check_divisor("heads", l->heads, l->depth);
  check_divisor("heads", l->heads, l->out_channels);
  check_range("depth / heads", l->depth / l->heads, cuda::Attention::kMaxDepth);
  check_span("key", key, l->key_first, l->depth);
  cuda::Attention layer = {};
  layer.batch = key->batch, layer.keys = key->height * key->width;
  layer.heads = l->heads, layer.depth = l->depth / l->heads;
  layer.values = l->out_channels / l->heads;
  return layer;
}

View checked_input(const pano_tensor* input, int channels) {
  check_range("channels", channels, kMaxChannels);
  check_float32_input("input", input, channels);
  return checked_view("input", input);
}

}  // namespace

int pano_deform_conv_workspace_bytes(const pano_deform_conv* layer, const pano_tensor* input,
                                     size_t* bytes) {
  return guarded("pano_deform_conv_workspace_bytes", [&] {
    require(bytes, "bytes is null");
    *bytes = sizeof(float) * cuda::deform_conv_workspace_floats(conv_of(layer, input));
  });
}

int pano_deform_conv_forward(const pano_deform_conv* layer, const pano_tensor* input,
                             const pano_tensor* offset, const pano_tensor* mask,
                             const pano_tensor* residual, const pano_tensor* output,
                             void* workspace, size_t workspace_bytes, void* stream) {
  return guarded("pano_deform_conv_forward", [&] {
    cuda::DeformConv l = conv_of(layer, input);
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

int pano_attention_workspace_bytes(const pano_attention* layer, const pano_tensor* key,
                                   size_t* bytes) {
  return guarded("pano_attention_workspace_bytes", [&] {
    require(bytes, "bytes is null");
    *bytes = sizeof(float) * cuda::attention_workspace_floats(attention_of(layer, key));
  });
}

int pano_attention_forward(const pano_attention* layer, const pano_tensor* input,
                           const pano_tensor* key, const pano_tensor* value,
                           const pano_tensor* residual, const pano_tensor* output, void* workspace,
                           size_t workspace_bytes, void* stream) {
  return guarded("pano_attention_forward", [&] {
    cuda::Attention l = attention_of(layer, key);
    require(layer->query || (layer->channels == layer->depth && !layer->query_bias),
            "without query weights, channels must equal depth, and query_bias must be null");
    l.input = checked_input(input, layer->channels);
    l.channels = input->channels, l.queries = input->height * input->width, l.scale = layer->scale;
    check_span("value", value, layer->value_first, layer->out_channels);
    pano_tensor keys = *key;
    keys.batch = input->batch, keys.dtype = input->dtype;
    l.key = from_channel(matching_view("key", key, keys), layer->key_first);
    l.value = from_channel(matching_view("value", value, with_channels(keys, value->channels)),
                           layer->value_first);
    l.query = optional_weights("query", layer->query);
    l.query_bias = optional_weights("query_bias", layer->query_bias);
    const Epilogue epilogue = epilogue_of(*layer, with_channels(*input, layer->out_channels),
                                          {input, key, value}, residual, output);
    const Address<float> packed = checked_buffer("workspace", workspace, workspace_bytes,
                                                 cuda::attention_workspace_floats(l));
    cuda::attention(l, epilogue, packed, on_current_device(stream));
  });
}

int pano_feed_forward_forward(const pano_feed_forward* layer, const pano_tensor* input,
                              const pano_tensor* residual, const pano_tensor* output,
                              void* stream) {
  return guarded("pano_feed_forward_forward", [&] {
    require(layer, "layer is null");
    check_range("hidden_channels", layer->hidden_channels, kMaxChannels);
    check_range("out_channels", layer->out_channels, kMaxChannels);
    require(layer->epsilon == layer->epsilon, "epsilon is NaN");
    cuda::FeedForward l = {};
    l.input = checked_input(input, layer->channels);
    l.batch = input->batch, l.height = input->height, l.width = input->width;
    l.channels = layer->channels, l.hidden = layer->hidden_channels;
    l.outputs = layer->out_channels, l.epsilon = layer->epsilon;
    l.expand = checked_weights("expand", layer->expand);
    l.expand_bias = optional_weights("expand_bias", layer->expand_bias);
    l.depthwise = checked_weights("depthwise", layer->depthwise);
    l.depthwise_bias = optional_weights("depthwise_bias", layer->depthwise_bias);
    l.project = checked_weights("project", layer->project);
    l.project_bias = optional_weights("project_bias", layer->project_bias);
    l.expand_activation = activation_of("expand_activation", layer->expand_activation);
    l.depthwise_activation = activation_of("depthwise_activation", layer->depthwise_activation);
    const Epilogue epilogue =
        epilogue_of(*layer, with_channels(*input, l.outputs), {input}, residual, output);
    cuda::feed_forward(l, epilogue, on_current_device(stream));
  });
}

int pano_layer_norm_forward(const pano_layer_norm* layer, const pano_tensor* input,
                            const pano_tensor* residual, const pano_tensor* output, void* stream) {
  return guarded("pano_layer_norm_forward", [&] {
    require(layer, "layer is null");
    require(layer->epsilon >= 0, "epsilon must be zero or more");
    cuda::LayerNorm l = {};
    l.input = checked_input(input, layer->channels);
    l.batch = input->batch, l.channels = input->channels, l.pixels = input->height * input->width;
    l.epsilon = layer->epsilon;
    l.weight = optional_weights("weight", layer->weight);
    l.bias = optional_weights("bias", layer->bias);
    const Epilogue epilogue = epilogue_of(*layer, *input, {input}, residual, output);
    cuda::layer_norm(l, epilogue, on_current_device(stream));
  });
}
