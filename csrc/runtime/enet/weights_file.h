// Reads and checks what pano_models/pipeline/export/enet_file.py writes, on a little-endian
// machine.
#pragma once

#include "c_api/stored.h"

namespace pano {
namespace runtime {
namespace enet {

// With its BatchNorm folded in. Its activation is a PReLU, whose slope may be 0 or 1.
struct Filter {
  int outputs, inputs, taps;
  const float *weight, *bias, *slope;  // [outputs, inputs, taps], and [outputs] twice
};

class WeightsFile {
 public:
  static bool is_one(const std::vector<char>& bytes) {
    return bytes.size() >= sizeof(Header::magic) &&
           !std::memcmp(bytes.data(), "pano-kernelsENET", sizeof(Header::magic));
  }

  explicit WeightsFile(const std::vector<char>& bytes) : taken_(0) {
    const char* wrong_length = "it has the wrong length; copy it again";
    require(bytes.size() >= sizeof header_, wrong_length);
    std::memcpy(&header_, bytes.data(), sizeof header_);
    require_version(header_.version, 1);
    const size_t length = sizeof header_ + sizeof(float) * header_.count;
    require(bytes.size() == length + 4, wrong_length);
    require_checksum(bytes);
    require(header_.count, kNotEnet);
    values_.resize(header_.count);
    std::memcpy(values_.data(), &bytes[sizeof header_], length - sizeof header_);
  }

  int classes() const { return header_.classes; }

  // The file holds no shapes: its reader takes the layers in the network's order.
  const float* take(int count) {
    require(size_t(count) <= values_.size() - taken_, kNotEnet);
    taken_ += count;
    return values_.data() + taken_ - count;
  }

  Filter take_filter(int outputs, int inputs, int taps) {
    const float* weight = take(outputs * inputs * taps);
    const float* bias = take(2 * outputs);
    return {outputs, inputs, taps, weight, bias, bias + outputs};
  }

  void require_end() const { require(taken_ == values_.size(), kNotEnet); }

 private:
  static constexpr const char* kNotEnet = "its number of weights is not ENet's";
  struct Header {
    char magic[16];
    int32_t version, classes;
    uint32_t count;
  } header_;
  std::vector<float> values_;
  size_t taken_;
};

}  // namespace enet
}  // namespace runtime
}  // namespace pano
