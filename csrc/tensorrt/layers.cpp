// The layers: each fills a struct of the C API from its attributes. docs/plugins.md lists them.
#include <algorithm>

#include "c_api/bounds.h"
#include "c_api/errors.h"
#include "tensorrt/op.h"

namespace pano::tensorrt {
namespace {

// In the order of pano_activation_kind.
const char* const kActivations[] = {"",          "relu", "prelu",     "clamp",   "gelu",
                                    "gelu_tanh", "silu", "hardswish", "sigmoid", "hardsigmoid",
                                    "tanh",      "elu",  "mish"};
static_assert(std::size(kActivations) == PANO_MISH + 1);

int channels_of(const Attributes& a, const char* name) { return a.integer(name, 1, kMaxChannels); }

// Checks the float32 tensors among the attributes, and puts them on the GPU.
struct Weights {
  const Attributes& attributes;
  DeviceMemory& memory;

  const float* required(const std::string& name, size_t rows, size_t columns = 1) const {
    const Attribute& found = attributes.get(name, Kind::kFloat32, rows * columns);
    return memory.upload<float>(found.data, found.count);
  }

  const float* optional(const std::string& name, size_t rows, size_t columns = 1) const {
    return attributes.has(name) ? required(name, rows, columns) : nullptr;
  }

  pano_activation activation(const std::string& prefix, int channels) const {
    const std::string name = attributes.text(prefix + "activation");
    const auto found = std::find(std::begin(kActivations), std::end(kActivations), name);
    if (found == std::end(kActivations)) refuse(prefix + "activation is unknown: " + name);
    const auto kind = pano_activation_kind(found - kActivations);
    const int count = kind == PANO_PRELU ? channels : kind == PANO_CLAMP ? 2 : kind == PANO_ELU;
    const std::string parameters = prefix + "parameters";
    return {kind, count ? required(parameters, count) : optional(parameters, 0)};
  }
};

template <class Described>
struct Layer : Op {
  Described layer = {};

  Layer(const Weights& weights, int channels, int out_channels) {
    signature.channels = layer.channels = channels;
    signature.out_channels = out_channels;
    layer.activation = weights.activation("", out_channels);
    layer.final_activation = weights.activation("final_", out_channels);
  }

  // For a layer whose attributes name both.
  explicit Layer(const Weights& weights)
      : Layer(weights, channels_of(weights.attributes, "channels"),
              channels_of(weights.attributes, "out_channels")) {
    layer.out_channels = signature.out_channels;
  }

  void take_inputs(int count) { signature.least_inputs = count, signature.most_inputs = count + 1; }
  const pano_tensor* residual(const Call& call) const {
    return call.optional(signature.least_inputs);
  }
};

struct DeformConv : Layer<pano_deform_conv> {
  bool has_mask;

  DeformConv(const Attributes& a, DeviceMemory& memory)
      : Layer({a, memory}), has_mask(a.flag("has_mask")) {
    take_inputs(2 + has_mask);
    const auto kernel = a.pair("kernel_size", 1, kMaxKernelSize);
    const auto stride = a.pair("stride", 1, kMaxSpacing, 1);
    const auto padding = a.pair("padding", 0, kMaxSpacing, 0);
    const auto dilation = a.pair("dilation", 1, kMaxSpacing, 1);
    for (int i = 0; i < 2; ++i) {
      layer.kernel_size[i] = kernel[i], layer.stride[i] = stride[i];
      layer.padding[i] = padding[i], layer.dilation[i] = dilation[i];
      (i ? signature.width : signature.height) =
          Side::of_window(kernel[i], stride[i], padding[i], dilation[i]);
    }
    layer.groups = a.integer("groups", 1, kMaxChannels, 1);
    layer.offset_groups = a.integer("offset_groups", 1, kMaxChannels, 1);
    layer.wrap = a.flag("wrap");
    check_divisor("groups", layer.groups, layer.channels);
    const Weights w = {a, memory};
    layer.weight = w.required("weight", layer.out_channels,
                              kernel[0] * kernel[1] * (layer.channels / layer.groups));
    layer.bias = w.optional("bias", layer.out_channels);
  }

  size_t workspace_bytes(const Call& c) const override {
    return bytes_from(pano_deform_conv_workspace_bytes, &layer, &c.inputs[0]);
  }

  void enqueue(const Call& c) const override {
    check(pano_deform_conv_forward(&layer, &c.inputs[0], &c.inputs[1],
                                   has_mask ? &c.inputs[2] : nullptr, residual(c), &c.output,
                                   c.workspace, c.workspace_bytes, c.stream));
  }
};

struct DeformLayer : Layer<pano_deform_layer> {
  void* packed;
  size_t packed_bytes;

  DeformLayer(const Attributes& a, DeviceMemory& memory) : Layer({a, memory}) {
    const bool mlp = a.has("depthwise");
    const int side = layer.kernel_size = a.integer("kernel_size", 1, kMaxKernelSize, 1);
    layer.kind = mlp ? PANO_DMLP : PANO_DPE;
    layer.stride = a.integer("stride", 1, kMaxKernelSize, 1);
    layer.wrap = a.flag("wrap");
    signature.height = signature.width = Side::of_window(side, layer.stride, side / 2, 1);
    signature.takes_half = true;
    packed_bytes = bytes_from(pano_deform_packed_bytes, &layer);
    packed = memory.allocate(packed_bytes);

    DeviceMemory unpacked(memory.dry);
    const Weights w = {a, unpacked};
    const int depth = layer.channels * side * side, predicted = 3 * (mlp ? depth : side * side);
    const pano_deform_weights weights = {
        w.required("weight", layer.out_channels, depth), w.optional("bias", layer.out_channels),
        w.optional("depthwise", layer.channels, 9), w.required("predictor", predicted, depth),
        w.optional("predictor_bias", predicted)};
    if (packed) check(pano_deform_pack(&layer, &weights, packed, packed_bytes, nullptr));
    unpacked.synchronize();
  }

  size_t workspace_bytes(const Call& c) const override {
    return bytes_from(pano_deform_workspace_bytes, &layer, &c.inputs[0]);
  }

  void enqueue(const Call& c) const override {
    pano_deform_layer sized = layer;
    const auto [shorter, longer] = std::minmax(c.inputs[0].height, c.inputs[0].width);
    sized.offset_limit = (layer.kind == PANO_DMLP ? longer : shorter) / 4;
    check(pano_deform_forward(&sized, packed, packed_bytes, &c.inputs[0], residual(c), &c.output,
                              c.workspace, c.workspace_bytes, c.stream));
  }
};

// The input's channels follow from the query's weights.
int attention_channels(const Attributes& a) {
  const int depth = channels_of(a, "depth");
  if (!a.has("query")) return depth;
  return std::clamp<size_t>(a.get("query", Kind::kFloat32).count / depth, 1, kMaxChannels);
}

struct Attention : Layer<pano_attention> {
  Attention(const Attributes& a, DeviceMemory& memory)
      : Layer({a, memory}, attention_channels(a), channels_of(a, "out_channels")) {
    take_inputs(3);
    layer.heads = a.integer("heads", 1, kMaxChannels, 1);
    layer.depth = channels_of(a, "depth"), layer.out_channels = signature.out_channels;
    layer.key_first = a.integer("key_first", 0, kMaxChannels, 0);
    layer.value_first = a.integer("value_first", 0, kMaxChannels, 0);
    layer.scale = a.real("scale", 1);
    const Weights w = {a, memory};
    layer.query = w.optional("query", layer.depth, layer.channels);
    layer.query_bias = w.optional("query_bias", layer.depth);
    // Heads that do not fit are thus named when the file is parsed.
    const pano_tensor one_key = {
        nullptr, PANO_FLOAT32, PANO_NCHW, 1, layer.key_first + layer.depth, 1, 1};
    bytes_from(pano_attention_workspace_bytes, &layer, &one_key);
  }

  size_t workspace_bytes(const Call& c) const override {
    return bytes_from(pano_attention_workspace_bytes, &layer, &c.inputs[1]);
  }

  void enqueue(const Call& c) const override {
    check(pano_attention_forward(&layer, &c.inputs[0], &c.inputs[1], &c.inputs[2], residual(c),
                                 &c.output, c.workspace, c.workspace_bytes, c.stream));
  }
};

struct FeedForward : Layer<pano_feed_forward> {
  FeedForward(const Attributes& a, DeviceMemory& memory) : Layer({a, memory}) {
    const int hidden = layer.hidden_channels = channels_of(a, "hidden_channels");
    const Weights w = {a, memory};
    layer.epsilon = a.real("epsilon", -1);
    layer.expand = w.required("expand", hidden, layer.channels);
    layer.expand_bias = w.optional("expand_bias", hidden);
    layer.expand_activation = w.activation("expand_", hidden);
    layer.depthwise = w.required("depthwise", hidden, 9);
    layer.depthwise_bias = w.optional("depthwise_bias", hidden);
    layer.depthwise_activation = w.activation("depthwise_", hidden);
    layer.project = w.required("project", layer.out_channels, hidden);
    layer.project_bias = w.optional("project_bias", layer.out_channels);
  }

  void enqueue(const Call& c) const override {
    check(pano_feed_forward_forward(&layer, &c.inputs[0], residual(c), &c.output, c.stream));
  }
};

struct LayerNorm : Layer<pano_layer_norm> {
  LayerNorm(const Attributes& a, DeviceMemory& memory)
      : Layer({a, memory}, channels_of(a, "channels"), channels_of(a, "channels")) {
    const Weights w = {a, memory};
    layer.epsilon = a.real("epsilon", 1e-5f);
    layer.weight = w.optional("weight", layer.channels);
    layer.bias = w.optional("bias", layer.channels);
  }

  void enqueue(const Call& c) const override {
    check(pano_layer_norm_forward(&layer, &c.inputs[0], residual(c), &c.output, c.stream));
  }
};

}  // namespace

const OpKind kDeformConv = {
    "PanoDeformConv",
    "channels out_channels kernel_size stride padding dilation groups offset_groups has_mask wrap",
    "weight bias",
    "",
    true,
    build<DeformConv>};

const OpKind kDeformLayer = {"PanoDeformLayer",
                             "channels out_channels kernel_size stride wrap",
                             "weight bias depthwise predictor predictor_bias",
                             "",
                             true,
                             build<DeformLayer>};

const OpKind kAttention = {"PanoAttention",
                           "heads depth out_channels key_first value_first",
                           "scale query query_bias",
                           "",
                           true,
                           build<Attention>};

const OpKind kFeedForward = {"PanoFeedForward",
                             "channels hidden_channels out_channels",
                             "epsilon expand expand_bias expand_parameters depthwise "
                             "depthwise_bias depthwise_parameters project project_bias",
                             "expand_activation depthwise_activation",
                             true,
                             build<FeedForward>};

const OpKind kLayerNorm = {"PanoLayerNorm", "channels", "epsilon weight bias", "", true,
                           build<LayerNorm>};

}  // namespace pano::tensorrt
