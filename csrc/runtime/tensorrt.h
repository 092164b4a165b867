// An engine in any TensorRT, without that release's headers.
#pragma once

#include <memory>
#include <string>
#include <vector>

namespace pano {
namespace runtime {

struct Binding {
  std::string name;
  bool is_input;
  std::string type;  // with its shape, such as "float32 [1, 3, 400, 2048]"
};

inline std::string tensor_type(const char* dtype, const std::vector<long long>& shape) {
  std::string sides;
  for (long long side : shape) sides += (sides.empty() ? "" : ", ") + std::to_string(side);
  return std::string(dtype) + " [" + sides + "]";
}

class TensorRt {
 public:
  virtual ~TensorRt() {}

  std::vector<Binding> bindings;

  // Takes an address for each binding.
  virtual void enqueue(void** addresses, void* stream) = 0;
};

// The library stays loaded, since TensorRT's registry points into it.
void load_plugins(const char* path);

std::unique_ptr<TensorRt> deserialize(const std::vector<char>& plan);

}  // namespace runtime
}  // namespace pano
