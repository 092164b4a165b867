// What runs between the stitch and the labels.
#pragma once

#include <vector>

#include "c_api/stitch_file.h"
#include "runtime/labels.cuh"
#include "runtime/resources.h"

namespace pano {
namespace runtime {

class Network {
 public:
  virtual ~Network() {}

  // Whether its inputs are each camera's RGB frame, and not the one stitched image.
  virtual bool takes_frames() const = 0;

  // To which it pads each row of those frames, in bytes.
  virtual int row_alignment() const { return 1; }

  // Calls share the network's memory, so all go on one stream.
  virtual void enqueue(void* const* inputs, const LabelImage& labels, cuda::Queue queue) = 0;
};

// Null if the bytes are another kind of file.
std::unique_ptr<Network> open_enet(const std::vector<char>& bytes, const StitchFile& stitch);

std::unique_ptr<Network> open_engine(const std::vector<char>& bytes, const StitchFile& stitch,
                                     bool confidence);

}  // namespace runtime
}  // namespace pano
