#include "tensorrt/plugin.h"

#include <climits>
#include <cstdio>
#include <cstring>

#include "c_api/errors.h"

namespace pano::tensorrt {
namespace {

using namespace nvinfer1;

// Where a tensor's shape has each axis. Frames and labels have no channels.
struct Axes {
  int rank, channels, height, width;
};
constexpr Axes kPlanar = {4, 1, 2, 3}, kInterleaved = {4, 3, 1, 2}, kWords = {3, -1, 1, 2};

// An op with the memory that it points into.
struct Instance {
  DeviceMemory memory;
  std::unique_ptr<const Op> op;

  Instance(const OpKind& kind, const Attributes& attributes, bool dry)
      : memory(dry), op(kind.build(attributes, memory)) {
    memory.synchronize();
  }
};

// What a plugin knows without a GPU. Tensors are numbered as TensorRT does: inputs, then the
// output.
struct Node {
  const OpKind& kind;
  const std::string layer;
  const Attributes attributes;
  const Instance dry;
  const Signature& signature;
  const std::vector<int> channels_last;
  // enqueue is not told how many, and a deserialized plugin need not be configured before it.
  const int inputs;

  Node(const OpKind& kind, const char* layer, std::vector<char> serialized)
      : kind(kind),
        layer(layer),
        attributes(kind.name, std::move(serialized)),
        dry(kind, attributes, true),
        signature(dry.op->signature),
        channels_last(signature.takes_frames ? std::vector<int>(signature.most_inputs + 1)
                                             : attributes.integers("channels_last", 0, 1)),
        inputs(int(channels_last.size()) - 1) {
    check_range("the length of channels_last", inputs + 1, signature.most_inputs + 1,
                signature.least_inputs + 1);
  }

  bool is_words(int position) const {
    return position < inputs ? signature.takes_frames : signature.gives_labels;
  }

  const Axes& axes(int position) const {
    return is_words(position) ? kWords : channels_last[position] ? kInterleaved : kPlanar;
  }

  void check_count(int count) const {
    if (count != inputs)
      refuse("it needs " + std::to_string(inputs) + " inputs, got " + std::to_string(count));
  }

  const Axes& checked_axes(int position, int rank) const {
    const Axes& found = axes(position);
    if (rank != found.rank) {
      refuse("tensor " + std::to_string(position) + " needs " + std::to_string(found.rank) +
             " dimensions, got " + std::to_string(rank));
    }
    return found;
  }

  void check_channels(int64_t channels) const {
    if (signature.channels && channels != signature.channels) {
      refuse("input needs " + std::to_string(signature.channels) + " channels, got " +
             std::to_string(channels));
    }
  }

  pano_tensor describe(const PluginTensorDesc& tensor, int position) const {
    const Axes& at = checked_axes(position, tensor.dims.nbDims);
    // Dimensions have 64 bits from TensorRT 10 on.
    const auto size = [&](int axis) {
      const int64_t value = axis < 0 ? 1 : tensor.dims.d[axis];
      require(value <= INT_MAX, "a dimension is over 2^31");
      return int(value);
    };
    return {nullptr,
            tensor.type == DataType::kHALF ? PANO_FLOAT16 : PANO_FLOAT32,
            &at == &kInterleaved ? PANO_NHWC : PANO_NCHW,
            size(0),
            size(at.channels),
            size(at.height),
            size(at.width)};
  }

  // Without data, and with the workspace that TensorRT was asked for.
  Call call(const PluginTensorDesc* given, const PluginTensorDesc& output) const {
    Call result = {};
    result.count = inputs;
    for (int i = 0; i < inputs; ++i) result.inputs[i] = describe(given[i], i);
    result.output = describe(output, inputs);
    check_channels(result.inputs[0].channels);
    result.workspace_bytes = dry.op->workspace_bytes(result);
    return result;
  }
};

const IDimensionExpr* extent(const Side& side, const IDimensionExpr& input, IExprBuilder& builder) {
  if (side.fixed) return builder.constant(side.fixed);
  if (side.growth == -1 && side.stride == 1) return &input;
  const auto apply = [&](DimensionOperation operation, const IDimensionExpr& left, int right) {
    return builder.operation(operation, left, *builder.constant(right));
  };
  return apply(DimensionOperation::kFLOOR_DIV,
               *apply(DimensionOperation::kSUM, input, side.growth + side.stride), side.stride);
}

class Plugin final : public IPluginV2DynamicExt {
 public:
  Plugin(std::shared_ptr<const Node> node, const char* space)
      : node_(std::move(node)), namespace_(space) {}

  const char* getPluginType() const noexcept override { return node_->kind.name; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return namespace_.c_str(); }
  void setPluginNamespace(const char* space) noexcept override { namespace_ = space ? space : ""; }
  int32_t getNbOutputs() const noexcept override { return 1; }

  // TensorRT initializes no clone that it makes for an execution context, so clones share weights.
  IPluginV2DynamicExt* clone() const noexcept override {
    return guarded<IPluginV2DynamicExt*>(nullptr, [&] { return new Plugin(*this); });
  }

  int32_t initialize() noexcept override {
    return guarded(1, [&] {
      loaded_ = std::make_shared<const Instance>(node_->kind, node_->attributes, false);
      return 0;
    });
  }

  void terminate() noexcept override { loaded_.reset(); }
  void destroy() noexcept override { delete this; }

  size_t getSerializationSize() const noexcept override {
    return node_->attributes.serialized().size();
  }

  void serialize(void* buffer) const noexcept override {
    std::memcpy(buffer, node_->attributes.serialized().data(), getSerializationSize());
  }

  DataType getOutputDataType(int32_t, const DataType* types,
                             int32_t count) const noexcept override {
    const Signature& s = node_->signature;
    if (s.gives_labels) return DataType::kINT32;
    return s.takes_half && count > 0 ? types[0] : DataType::kFLOAT;
  }

  bool supportsFormatCombination(int32_t position, const PluginTensorDesc* tensors, int32_t,
                                 int32_t) noexcept override {
    const DataType type = tensors[position].type;
    if (tensors[position].format != TensorFormat::kLINEAR) return false;
    if (node_->is_words(position)) return type == DataType::kINT32;
    if (!node_->signature.takes_half) return type == DataType::kFLOAT;
    return (type == DataType::kFLOAT || type == DataType::kHALF) && type == tensors[0].type;
  }

  DimsExprs getOutputDimensions(int32_t, const DimsExprs* inputs, int32_t count,
                                IExprBuilder& builder) noexcept override {
    return guarded(DimsExprs{}, [&] {
      const Signature& s = node_->signature;
      node_->check_count(count);
      for (int i = 0; i < count; ++i) node_->checked_axes(i, inputs[i].nbDims);
      const Axes &from = node_->axes(0), &to = node_->axes(count);
      const auto& first = inputs[0].d;
      if (from.channels >= 0 && first[from.channels]->isConstant())
        node_->check_channels(first[from.channels]->getConstantValue());
      DimsExprs output = {};
      output.nbDims = to.rank;
      output.d[0] = first[0];
      if (to.channels >= 0) output.d[to.channels] = builder.constant(s.out_channels);
      output.d[to.height] = extent(s.height, *first[from.height], builder);
      output.d[to.width] = extent(s.width, *first[from.width], builder);
      return output;
    });
  }

  void configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*,
                       int32_t) noexcept override {}

  size_t getWorkspaceSize(const PluginTensorDesc* inputs, int32_t count,
                          const PluginTensorDesc* outputs, int32_t) const noexcept override {
    return guarded(size_t(0), [&] {
      node_->check_count(count);
      return node_->call(inputs, *outputs).workspace_bytes;
    });
  }

  int32_t enqueue(const PluginTensorDesc* input_shapes, const PluginTensorDesc* output_shapes,
                  const void* const* inputs, void* const* outputs, void* workspace,
                  cudaStream_t stream) noexcept override {
    return guarded(1, [&] {
      require(loaded_ != nullptr, "it has not been initialized");
      Call call = node_->call(input_shapes, *output_shapes);
      for (int i = 0; i < call.count; ++i) call.inputs[i].data = const_cast<void*>(inputs[i]);
      call.output.data = outputs[0], call.workspace = workspace, call.stream = stream;
      loaded_->op->enqueue(call);
      return 0;
    });
  }

 private:
  template <class Result, class Work>
  Result guarded(Result failure, Work work) const noexcept {
    try {
      return work();
    } catch (const std::exception& error) {
      report(node_->kind, node_->layer.c_str(), error.what());
      return failure;
    }
  }

  std::shared_ptr<const Node> node_;
  std::shared_ptr<const Instance> loaded_;
  std::string namespace_;
};

}  // namespace

void report(const OpKind& kind, const char* layer, const char* error) noexcept {
  char message[1024];
  std::snprintf(message, sizeof message, "%s '%.256s': %s", kind.name, layer, error);
  if (ILogger* logger = getLogger()) return logger->log(ILogger::Severity::kERROR, message);
  std::fprintf(stderr, "%s\n", message);
}

IPluginV2* make_plugin(const OpKind& kind, const char* layer, const char* space,
                       std::vector<char> serialized) {
  return new Plugin(std::make_shared<const Node>(kind, layer, std::move(serialized)), space);
}

}  // namespace pano::tensorrt
