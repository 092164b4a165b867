// Puts ENet's weights in the order in which its kernels read them.
#pragma once

#include "runtime/enet/weights_file.h"

namespace pano {
namespace runtime {
namespace enet {

class PackedWeights {
 public:
  std::vector<float> values;

  // [taps, 3, 16], where the last three outputs are max pooling's; their scales; biases and slopes.
  void add_stem(WeightsFile& file) {
    const float* weight = file.take(13 * 27);
    for (int row = 0; row < 27; ++row) {
      for (int output = 0; output < 16; ++output)
        values.push_back(output < 13 ? weight[output * 27 + row % 3 * 9 + row / 3] : 0);
    }
    append(file.take(3), 3);
    values.push_back(0);
    append(file.take(2 * 16), 2 * 16);
  }

  // [inputs / 4, taps, 4, outputs], and then the biases and the slopes.
  void add_convolution(const Filter& filter) {
    for (int input = 0; input < filter.inputs; input += 4) add_group(filter, input);
    append(filter.bias, 2 * filter.outputs);
  }

  // For each group of the block's outputs: the expansion's [inputs, 4], bias and slope; the slope
  // after the skip connection; and the projection's [taps, 4, outputs]. Last, the projection's
  // biases and slopes.
  void add_expansion(const Filter& expansion, const float* slope, const Filter& projection) {
    for (int first = 0; first < expansion.outputs; first += 4) {
      for (int i = 0; i < 4 * expansion.inputs; ++i)
        values.push_back(expansion.weight[(first + i % 4) * expansion.inputs + i / 4]);
      for (const float* each : {expansion.bias, expansion.slope, slope}) append(each + first, 4);
      add_group(projection, first);
    }
    append(projection.bias, 2 * projection.outputs);
  }

  // [classes, 4 groups, taps, 4]
  void add_classifier(WeightsFile& file) {
    for (int group = 0; group < 4 * file.classes(); ++group) {
      const float* weight = file.take(4 * 9);
      for (int i = 0; i < 4 * 9; ++i) values.push_back(weight[i % 4 * 9 + i / 4]);
    }
  }

 private:
  void append(const float* first, int count) { values.insert(values.end(), first, first + count); }

  void add_group(const Filter& filter, int first) {
    for (int tap = 0; tap < filter.taps; ++tap) {
      for (int input = first; input < first + 4; ++input) {
        for (int output = 0; output < filter.outputs; ++output)
          values.push_back(filter.weight[(output * filter.inputs + input) * filter.taps + tap]);
      }
    }
  }
};

}  // namespace enet
}  // namespace runtime
}  // namespace pano
