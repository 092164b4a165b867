// The calls that csrc/runtime makes, of TensorRT 4 or 10, over a stand-in engine on the host.
//
// Its plan is text: "plain" or "plugins"; the number of tensors; for each its name, whether it is
// an input, its DataType, rank and shape; and then weights [classes, 3]. From a float32 image it
// gives that 1×1 convolution, or its argmax. From frames it gives every eleventh of their bytes.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

namespace nvinfer1 {

struct ILogger {
  enum class Severity { kINTERNAL_ERROR, kERROR, kWARNING, kINFO };
  virtual void log(Severity severity, const char* message) = 0;
  virtual ~ILogger() {}
};
struct IPluginFactory;
struct Dims {
  int nbDims, d[8];
};
enum class DataType { kFLOAT, kHALF, kINT8, kINT32, kBOOL, kUINT8 };
enum class TensorFormat { kLINEAR };
enum class TensorIOMode { kNONE, kINPUT, kOUTPUT };

struct StandInTensor {
  std::string name;
  bool is_input;
  DataType type;
  Dims shape;  // without the batch
  std::vector<unsigned char> bytes;
  void* address;

  template <class T>
  T& at(size_t index) {
    return reinterpret_cast<T*>(bytes.data())[index];
  }
};

// The output comes first, so that the runtime cannot rely on the usual order.
struct StandIn {
  std::vector<StandInTensor> tensors;
  std::vector<float> weights;
  std::vector<unsigned char> frames;

  int index_of(const char* name) const {
    int index = 0;
    while (tensors.at(index).name != name) ++index;
    return index;
  }

  bool run() {
    cudaDeviceSynchronize();
    frames.clear();
    for (auto each = tensors.begin() + 1; each != tensors.end(); ++each) {
      cudaMemcpy(each->bytes.data(), each->address, each->bytes.size(), cudaMemcpyDeviceToHost);
      frames.insert(frames.end(), each->bytes.begin(), each->bytes.end());
    }
    StandInTensor &output = tensors[0], &input = tensors[1];
    if (input.type == DataType::kFLOAT) {
      convolve(input, output);
    } else {
      for (size_t i = 0; i < output.bytes.size() / 4; ++i)
        output.at<int>(i) = frames[11 * i % frames.size()];
    }
    cudaMemcpy(output.address, output.bytes.data(), output.bytes.size(), cudaMemcpyHostToDevice);
    return cudaDeviceSynchronize() == cudaSuccess;
  }

  void convolve(StandInTensor& input, StandInTensor& output) {
    const size_t pixels = input.bytes.size() / 12, classes = weights.size() / 3;
    for (size_t i = 0; i < pixels; ++i) {
      float logits[256] = {};
      for (size_t j = 0; j < 3 * classes; ++j)
        logits[j / 3] += weights[j] * input.at<float>(j % 3 * pixels + i);
      if (output.type == DataType::kINT32) {
        output.at<int>(i) = std::max_element(logits, logits + classes) - logits;
      } else {
        for (size_t c = 0; c < classes; ++c) output.at<float>(c * pixels + i) = logits[c];
      }
    }
  }
};

struct IExecutionContext {
  StandIn net;

#if NV_TENSORRT_MAJOR == 4
  bool enqueue(int batch, void** bindings, cudaStream_t, void*) {
    for (StandInTensor& each : net.tensors) each.address = *bindings++;
    return batch == 1 && net.run();
  }
  void destroy() { delete this; }
#else
  bool setTensorAddress(const char* name, void* address) {
    net.tensors[net.index_of(name)].address = address;
    return address != nullptr;
  }
  bool enqueueV3(cudaStream_t) { return net.run(); }
#endif
};

struct ICudaEngine {
  StandIn net;

  IExecutionContext* createExecutionContext() { return new IExecutionContext{net}; }
#if NV_TENSORRT_MAJOR == 4
  int getNbBindings() const { return net.tensors.size(); }
  const char* getBindingName(int index) const { return net.tensors[index].name.c_str(); }
  bool bindingIsInput(int index) const { return net.tensors[index].is_input; }
  DataType getBindingDataType(int index) const { return net.tensors[index].type; }
  Dims getBindingDimensions(int index) const { return net.tensors[index].shape; }
  void destroy() { delete this; }
#else
  int getNbIOTensors() const { return net.tensors.size(); }
  const char* getIOTensorName(int index) const { return net.tensors[index].name.c_str(); }
  TensorFormat getTensorFormat(const char*) const { return TensorFormat::kLINEAR; }
  TensorIOMode getTensorIOMode(const char* name) const {
    return net.tensors[net.index_of(name)].is_input ? TensorIOMode::kINPUT : TensorIOMode::kOUTPUT;
  }
  DataType getTensorDataType(const char* name) const {
    return net.tensors[net.index_of(name)].type;
  }
  Dims getTensorShape(const char* name) const {
    const Dims shape = net.tensors[net.index_of(name)].shape;
    return {shape.nbDims + 1, {1, shape.d[0], shape.d[1], shape.d[2]}};
  }
#endif
};

struct IRuntime {
  ILogger& logger;

#if NV_TENSORRT_MAJOR == 4
  void destroy() { delete this; }
  ICudaEngine* deserializeCudaEngine(const void* plan, size_t bytes, IPluginFactory*){
#else
  ICudaEngine* deserializeCudaEngine(const void* plan, size_t bytes) {
#endif
      std::istringstream text(std::string(static_cast<const char*>(plan), bytes));
  std::string kind;
  int count = 0;
  text >> kind >> count;
  // A stand-in plugin library sets this as it loads.
  if (kind == "plugins" ? !std::getenv("STAND_IN_PLUGINS") : kind != "plain") {
    logger.log(ILogger::Severity::kERROR, kind == "plugins" ? "no such plugin" : "bad magic tag");
    return nullptr;
  }
  StandIn net;
  net.tensors.resize(count);
  for (StandInTensor& each : net.tensors) {
    int type = 0;
    text >> each.name >> each.is_input >> type >> each.shape.nbDims;
    each.type = DataType(type);
    size_t size = each.type == DataType::kUINT8 ? 1 : 4;
    for (int i = 0; i < each.shape.nbDims && text >> each.shape.d[i]; ++i) size *= each.shape.d[i];
    each.bytes.resize(size);
  }
  net.weights.assign(std::istream_iterator<float>(text), std::istream_iterator<float>());
  return new ICudaEngine{net};
}
};  // namespace nvinfer1

inline IRuntime* createInferRuntime(ILogger& logger) { return new IRuntime{logger}; }

}  // namespace nvinfer1
