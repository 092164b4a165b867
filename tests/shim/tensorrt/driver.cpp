// Makes TensorRT's calls on a plugin, in the order that its headers document, for
// tests/support/plugins.py. Each function returns the errors that were logged, or an empty string.
#include <NvInferRuntime.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <stdexcept>

using namespace nvinfer1;

IPluginRegistry* getPluginRegistry() {
  static IPluginRegistry registry;
  return &registry;
}

ILogger* getLogger() {
  static ILogger logger;
  return &logger;
}

namespace {

struct Destroy {
  void operator()(IPluginV2* plugin) const { plugin->destroy(); }
};
using Plugin = std::unique_ptr<IPluginV2DynamicExt, Destroy>;

void expect(bool condition, const char* what) {
  if (!condition) throw std::runtime_error(what);
}

Plugin own(IPluginV2* plugin) {
  expect(plugin, "no plugin");
  return Plugin(static_cast<IPluginV2DynamicExt*>(plugin));
}

// Of a plugin, or of an ONNX node.
IPluginCreator& creator_of(std::string op, std::string version = "1", std::string space = "") {
  for (IPluginCreator* each : getPluginRegistry()->creators) {
    if (op == each->getPluginName() && version == each->getPluginVersion() &&
        space == each->getPluginNamespace())
      return *each;
  }
  throw std::runtime_error("no creator");
}

template <class Work>
const char* logged(Work work) {
  getLogger()->errors.clear();
  try {
    work();
  } catch (const std::runtime_error& error) {
    getLogger()->log(ILogger::Severity::kERROR, error.what());
  }
  return getLogger()->errors.c_str();
}

// Only the channels, or the frames' rows, are known when the network is defined.
Dims output_shape(IPluginV2DynamicExt& plugin, const PluginTensorDesc* inputs, int count) {
  IExprBuilder builder;
  std::vector<DimsExprs> shapes(count);
  for (int i = 0; i < count; ++i) {
    const Dims& dims = inputs[i].dims;
    shapes[i].nbDims = dims.nbDims;
    for (int axis = 0; axis < dims.nbDims; ++axis)
      shapes[i].d[axis] = axis == 1 ? builder.constant(dims.d[1]) : builder.variable(dims.d[axis]);
  }
  const DimsExprs output = plugin.getOutputDimensions(0, shapes.data(), count, builder);
  expect(output.nbDims > 0, "no output shape");
  Dims dims = {output.nbDims, {}};
  for (int axis = 0; axis < dims.nbDims; ++axis) dims.d[axis] = builder.evaluate(*output.d[axis]);
  return dims;
}

// Each tensor must be taken as it is, and in no other format. Those after it are not set yet.
void negotiate(IPluginV2DynamicExt& plugin, const PluginTensorDesc* tensors, int count) {
  for (int position = 0; position <= count; ++position) {
    std::vector<PluginTensorDesc> known(tensors, tensors + position + 1);
    const auto supported = [&] {
      return plugin.supportsFormatCombination(position, known.data(), count, 1);
    };
    expect(supported(), "unsupported type");
    known.back().format = TensorFormat::kCHW2;
    expect(!supported(), "a vectorized format was accepted");
    known.back().format = TensorFormat::kLINEAR, known.back().type = DataType::kINT8;
    expect(!supported(), "int8 was accepted");
  }
}

std::vector<char> plan;

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// The names of the attributes that the ONNX parser would pass on.
const char* driver_attributes(const char* op) {
  static std::string names;
  const PluginFieldCollection& declared = *creator_of(op).getFieldNames();
  names.clear();
  for (int i = 0; i < declared.nbFields; ++i) names.append(declared.fields[i].name).append(" ");
  return names.c_str();
}

// The parser and the builder. `tensors` has the inputs, and takes the output after them.
const char* driver_build(const char* op, const PluginField* fields, int field_count,
                         PluginTensorDesc* tensors, int count, size_t* workspace_bytes,
                         const char** serialized, size_t* serialized_bytes) {
  return logged([&] {
    // The parser's copies of the attributes do not outlive the call.
    std::vector<PluginField> copies(fields, fields + field_count);
    std::vector<std::vector<char>> values;
    for (PluginField& each : copies) {
      const char* first = static_cast<const char*>(each.data);
      const int width = each.type == PluginFieldType::kCHAR      ? 1
                        : each.type == PluginFieldType::kFLOAT16 ? 2
                                                                 : 4;
      each.data = values.emplace_back(first, first + width * each.length).data();
    }
    const PluginFieldCollection collection = {field_count, copies.data()};
    Plugin parsed = own(creator_of(op).createPlugin("layer", &collection));
    values.clear();
    const Plugin plugin = own(parsed->clone());
    parsed.reset();

    expect(plugin->getNbOutputs() == 1, "several outputs");
    std::vector<DataType> types;
    for (int i = 0; i < count; ++i) types.push_back(tensors[i].type);
    tensors[count] = {output_shape(*plugin, tensors, count),
                      plugin->getOutputDataType(0, types.data(), count), TensorFormat::kLINEAR};
    negotiate(*plugin, tensors, count);
    std::vector<DynamicPluginTensorDesc> ranges;
    for (int i = 0; i <= count; ++i) {
      ranges.push_back({tensors[i], tensors[i].dims, tensors[i].dims});
      std::fill_n(ranges[i].desc.dims.d, ranges[i].desc.dims.nbDims, -1);
    }
    plugin->configurePlugin(ranges.data(), count, &ranges[count], 1);
    *workspace_bytes = plugin->getWorkspaceSize(tensors, count, tensors + count, 1);
    expect(plugin->initialize() == 0, "not initialized");

    // An engine finds the creator again by what the plugin calls itself.
    expect(&creator_of(plugin->getPluginType(), plugin->getPluginVersion(),
                       plugin->getPluginNamespace()) == &creator_of(op),
           "another creator");
    plan = std::vector<char>(plugin->getSerializationSize());
    plugin->serialize(plan.data());
    plugin->terminate();
    *serialized = plan.data(), *serialized_bytes = plan.size();
  });
}

// The runtime: an engine, and an execution context with its own clone.
const char* driver_run(const char* op, const char* serialized, size_t bytes,
                       const PluginTensorDesc* tensors, int count, void* const* data,
                       void* workspace, cudaStream_t stream) {
  return logged([&] {
    // At an odd address, and gone once the engine is loaded.
    std::vector<char> file(bytes + 1);
    std::copy_n(serialized, bytes, file.begin() + 1);
    const Plugin engine = own(creator_of(op).deserializePlugin("layer", file.data() + 1, bytes));
    file = std::vector<char>();
    expect(engine->initialize() == 0, "not initialized");
    own(engine->clone())->terminate();  // Another context's end must not disturb this one.
    const Plugin context = own(engine->clone());
    const int status =
        context->enqueue(tensors, tensors + count, data, data + count, workspace, stream);
    expect(cudaDeviceSynchronize() == cudaSuccess, "a kernel failed");
    engine->terminate();
    expect(status == 0, "not enqueued");
  });
}
}
#pragma GCC visibility pop
