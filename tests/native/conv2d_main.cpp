// One int8 3×3 convolution of a uint8 feature map, for an emulator to run. It reads the files
// that test_arm.py writes to its folder.
#include <cstdlib>
#include <fstream>
#include <iterator>

#include "cpu/api.h"

using namespace pano::cpu;

static std::vector<char> contents(const char* name) {
  std::ifstream file(name, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

static const float* floats(const std::vector<char>& bytes) {
  return reinterpret_cast<const float*>(bytes.data());
}

int main(int, char** arguments) {
  const auto next = [&] { return std::atoi(*++arguments); };
  const int words = next(), outputs = next(), height = next(), width = next(), operands = next();
  const int zero_point = next(), skips_padding = next();
  if (has_dot_product("baseline") != (operands == kInt8ByDotProduct)) return 2;
  auto input = contents("input");
  const auto weights = contents("weights"), bias = contents("bias"), scales = contents("scales");
  std::vector<char> output(height * width * outputs);

  Convolution layer = {};
  layer.geometry = {1, words, height, width, outputs, height, width, 3, 3, 1, 1, 1, 1, 1, 1, 1, 1};
  layer.input = {input.data(), pano::kFloat32, {0, 1, width * words, words}};
  layer.weights = {floats(weights), floats(bias),   9 * words,       outputs,           16, 1,
                   operands,        floats(scales), {0, zero_point}, skips_padding != 0};
  Epilogue epilogue = {};
  epilogue.output = {output.data(), pano::kUInt8, {0, 1, width * outputs, outputs}};
  epilogue.output_qparams = {1, 128};
  const auto conv2d = kernels("baseline").conv2d;
  std::vector<float> workspace(conv2d(layer, epilogue, {1, nullptr}));
  conv2d(layer, epilogue, {1, workspace.data()});
  std::ofstream("output", std::ios::binary).write(output.data(), output.size());
}
