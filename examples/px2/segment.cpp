// Labels one instant of a rig on a DRIVE PX2, through the C API and TensorRT 4:
//
//     ./segment model.stitch model.engine front.ppm left.ppm right.ppm > labels.pgm
#include <NvInfer.h>
#include <cuda_runtime.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <limits>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "c_api/pano.h"

namespace {

const int kDevice = 0;  // The discrete GPU; the integrated one is 1.

void require(bool condition, const std::string& error) {
  if (!condition) throw std::runtime_error(error);
}

void check(int status) { require(status == 0, status ? pano_error() : ""); }
void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

std::shared_ptr<void> on_device(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return std::shared_ptr<void>(memory, cudaFree);
}

template <class T>
std::shared_ptr<T> owned(T* object, const std::string& error) {
  require(object, error);
  return std::shared_ptr<T>(object, [](T* each) { each->destroy(); });
}

struct Logger : nvinfer1::ILogger {
  void log(Severity severity, const char* message) override {
    if (severity <= Severity::kWARNING) std::cerr << message << '\n';
  }
};

std::string rest_of(std::istream& file) {
  return std::string(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
}

// A camera's driver would hand over a frame that is on the GPU already.
std::shared_ptr<void> upload_ppm(const std::string& path, pano_frame& frame) {
  std::ifstream file(path, std::ios::binary);
  std::string magic;
  int max_value = 0;
  file >> magic;
  for (int* number : {&frame.width, &frame.height, &max_value}) {
    while ((file >> std::ws).peek() == '#') file.ignore(std::numeric_limits<int>::max(), '\n');
    file >> *number;
  }
  const std::string pixels = rest_of(file.ignore(1));
  frame.row_bytes = 3 * size_t(frame.width);
  require(magic == "P6" && max_value == 255 && pixels.size() == frame.row_bytes * frame.height,
          path + " is not a complete 8-bit binary PPM file");
  const std::shared_ptr<void> memory = on_device(pixels.size());
  check(cudaMemcpy(memory.get(), pixels.data(), pixels.size(), cudaMemcpyHostToDevice));
  frame.pixels = memory.get();
  frame.format = PANO_RGB;
  return memory;
}

void segment(const char* stitch_path, const std::string& plan_path,
             const std::vector<std::string>& paths) {
  pano_pipeline* opened = nullptr;
  check(pano_open(stitch_path, kDevice, &opened));
  const std::shared_ptr<pano_pipeline> pipeline(opened, pano_close);
  const pano_sizes sizes = pano_get_sizes(opened);

  Logger logger;
  std::ifstream plan_file(plan_path, std::ios::binary);
  const std::string plan = rest_of(plan_file);
  require(!plan.empty(), plan_path + " cannot be read");
  const auto runtime = owned(nvinfer1::createInferRuntime(logger), "TensorRT cannot start");
  const auto engine = owned(runtime->deserializeCudaEngine(plan.data(), plan.size(), nullptr),
                            plan_path + " was not built by this TensorRT on this GPU");
  const auto context = owned(engine->createExecutionContext(), "the engine cannot start");

  void* bindings[2];
  const auto bind = [&](const char* name, int channels) -> std::shared_ptr<void> {
    const int index = engine->getBindingIndex(name);
    require(engine->getNbBindings() == 2 && index >= 0, plan_path + " is not from pano export");
    const nvinfer1::Dims shape = engine->getBindingDimensions(index);
    require(shape.d[0] == channels && shape.d[1] == sizes.height && shape.d[2] == sizes.input_width,
            plan_path + " and " + stitch_path + " come from different exports");
    const auto memory = on_device(sizeof(float) * channels * sizes.height * sizes.input_width);
    bindings[index] = memory.get();
    return memory;
  };
  const auto input = bind("input", 3), logits = bind("output", sizes.classes);
  std::string result(size_t(sizes.height) * sizes.width, 0);
  const auto labels = on_device(result.size());

  std::vector<pano_frame> frames(paths.size());
  std::vector<std::shared_ptr<void>> images;
  for (size_t i = 0; i < paths.size(); ++i) images.push_back(upload_ppm(paths[i], frames[i]));

  // A vehicle repeats these three steps, on one stream, for each instant.
  const cudaStream_t stream = nullptr;
  check(pano_stitch(opened, frames.data(), int(frames.size()), static_cast<float*>(input.get()),
                    stream));
  require(context->enqueue(1, bindings, stream, nullptr), "the engine did not run");
  check(pano_labels(opened, static_cast<float*>(logits.get()),
                    static_cast<unsigned char*>(labels.get()), stream));

  check(cudaMemcpy(&result[0], labels.get(), result.size(), cudaMemcpyDeviceToHost));
  std::cout << "P5\n" << sizes.width << ' ' << sizes.height << "\n255\n" << result << std::flush;
  require(bool(std::cout), "the labels cannot be written");
}

}  // namespace

int main(int count, char** arguments) {
  try {
    require(count > 3, "usage: segment MODEL.stitch MODEL.engine FRAME.ppm... > LABELS.pgm");
    segment(arguments[1], arguments[2], std::vector<std::string>(arguments + 3, arguments + count));
  } catch (const std::exception& error) {
    std::cerr << "segment: " << error.what() << '\n';
    return 1;
  }
}
