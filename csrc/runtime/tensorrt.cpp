// The only file that knows TensorRT: the DRIVE PX2's, with its implicit batch, or 8.6 to 11.
#include "runtime/tensorrt.h"

#include "c_api/errors.h"

#ifdef PANO_TENSORRT
#include <NvInfer.h>
#include <dlfcn.h>

#include <iostream>
#include <mutex>

#define PANO_IMPLICIT_BATCH (NV_TENSORRT_MAJOR < 6)
#if !PANO_IMPLICIT_BATCH && NV_TENSORRT_MAJOR * 100 + NV_TENSORRT_MINOR < 806
#error "The runtime needs TensorRT 8.6 or later, or the DRIVE PX2's."
#endif

namespace pano {
namespace runtime {
namespace {

// Keeps errors for pano_error. TensorRT may call it from its own threads.
class Logger : public nvinfer1::ILogger {
 public:
  // TensorRT holds on to the first logger that it is given, so there is one, which is never freed.
  static Logger& instance() {
    static Logger* logger = new Logger;
    return *logger;
  }

  void log(Severity severity, const char* message) noexcept override {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (severity < Severity::kWARNING) errors_ += std::string(" ") + message;
    if (severity == Severity::kWARNING) std::cerr << "TensorRT: " << message << '\n';
  }

  std::string take_errors() {
    const std::lock_guard<std::mutex> lock(mutex_);
    std::string errors;
    errors.swap(errors_);
    return errors;
  }

 private:
  std::mutex mutex_;
  std::string errors_;
};

void require_success(bool succeeded, const char* error) {
  if (succeeded) return;
  const std::string said = Logger::instance().take_errors();
  refuse(error + (said.empty() ? "" : ". TensorRT says:" + said));
}

struct Destroy {
  template <class T>
  void operator()(T* object) const {
#if PANO_IMPLICIT_BATCH
    object->destroy();
#else
    delete object;
#endif
  }
};

std::string type_of(nvinfer1::DataType dtype, const nvinfer1::Dims& dims) {
  std::vector<long long> shape(dims.d, dims.d + dims.nbDims);
  const char* name = dtype == nvinfer1::DataType::kFLOAT ? "float32" : "another type";
#if PANO_IMPLICIT_BATCH
  shape.insert(shape.begin(), 1);
#else
  if (dtype == nvinfer1::DataType::kINT32) name = "int32";
  if (dtype == nvinfer1::DataType::kUINT8) name = "uint8";
#endif
  return tensor_type(name, shape);
}

class Engine : public TensorRt {
 public:
  explicit Engine(const std::vector<char>& plan) {
    Logger::instance().take_errors();
    runtime_.reset(nvinfer1::createInferRuntime(Logger::instance()));
    require_success(bool(runtime_), "TensorRT cannot start");
#if PANO_IMPLICIT_BATCH
    engine_.reset(runtime_->deserializeCudaEngine(plan.data(), plan.size(), nullptr));
#else
    engine_.reset(runtime_->deserializeCudaEngine(plan.data(), plan.size()));
#endif
    require_success(bool(engine_),
                    "it is neither an .enet file nor an engine that loads here. An engine needs "
                    "the TensorRT release and the kind of GPU that built it, and the library of "
                    "any plugins in it");
    context_.reset(engine_->createExecutionContext());
    require_success(bool(context_), "the engine cannot start");
    describe_bindings();
  }

#if PANO_IMPLICIT_BATCH
  void enqueue(void** addresses, void* stream) override {
    require_success(context_->enqueue(1, addresses, static_cast<cudaStream_t>(stream), nullptr),
                    "the engine did not run");
  }

 private:
  void describe_bindings() {
    for (int i = 0; i < engine_->getNbBindings(); ++i) {
      bindings.push_back(
          {engine_->getBindingName(i), engine_->bindingIsInput(i),
           type_of(engine_->getBindingDataType(i), engine_->getBindingDimensions(i))});
    }
  }
#else
  void enqueue(void** addresses, void* stream) override {
    bool bound = true;
    for (const Binding& each : bindings)
      bound &= context_->setTensorAddress(each.name.c_str(), *addresses++);
    require_success(bound && context_->enqueueV3(static_cast<cudaStream_t>(stream)),
                    "the engine did not run");
  }

 private:
  void describe_bindings() {
    for (int i = 0; i < engine_->getNbIOTensors(); ++i) {
      const char* name = engine_->getIOTensorName(i);
      if (engine_->getTensorFormat(name) != nvinfer1::TensorFormat::kLINEAR)
        refuse(std::string(name) + " is not dense; build the engine with the default I/O formats");
      bindings.push_back(
          {name, engine_->getTensorIOMode(name) == nvinfer1::TensorIOMode::kINPUT,
           type_of(engine_->getTensorDataType(name), engine_->getTensorShape(name))});
    }
  }
#endif

  std::unique_ptr<nvinfer1::IRuntime, Destroy> runtime_;
  std::unique_ptr<nvinfer1::ICudaEngine, Destroy> engine_;
  std::unique_ptr<nvinfer1::IExecutionContext, Destroy> context_;
};

}  // namespace

// Plugins register themselves as their library loads.
void load_plugins(const char* path) {
  if (!dlopen(path, RTLD_NOW | RTLD_LOCAL))
    refuse(std::string("the plugin library does not load: ") + dlerror());
}

std::unique_ptr<TensorRt> deserialize(const std::vector<char>& plan) {
  return std::unique_ptr<TensorRt>(new Engine(plan));
}

}  // namespace runtime
}  // namespace pano

#else

void pano::runtime::load_plugins(const char*) {
  refuse("this runtime was built without TensorRT, so it loads no plugin library");
}

std::unique_ptr<pano::runtime::TensorRt> pano::runtime::deserialize(const std::vector<char>&) {
  refuse("it is not an .enet file, and this runtime was built without TensorRT");
}

#endif
