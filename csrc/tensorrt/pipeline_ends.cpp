// The two ends of a pipeline: from frames to a network's input, and from its logits to labels.
#include <climits>

#include "c_api/bounds.h"
#include "c_api/stitch_file.h"
#include "cuda/api.h"
#include "tensorrt/op.h"

namespace pano::tensorrt {
namespace {

struct StitchOp : Op {
  std::vector<pano_frame> frames;  // without their pixels
  std::unique_ptr<pano_pipeline, void (*)(pano_pipeline*)> pipeline{nullptr, pano_close};

  StitchOp(const Attributes& a, DeviceMemory& memory) {
    const size_t bytes = a.integer("stitch_file_bytes", 1, INT_MAX);
    const void* content = a.get("stitch_file", Kind::kInt32, (bytes + 3) / 4).data;
    const StitchFile file = checked(content, bytes);
    for (int i = 0; i < file.header.cameras; ++i) {
      const int height = file.frame_side(i, 0), width = file.frame_side(i, 1);
      frames.push_back({nullptr, height, width, rgb_row_bytes(width, 4), PANO_RGB});
    }
    signature.least_inputs = signature.most_inputs = file.header.cameras;
    signature.out_channels = 3;
    signature.height.fixed = file.header.height, signature.width.fixed = file.input_width();
    signature.takes_frames = true;
    if (memory.dry) return;
    pano_pipeline* opened = nullptr;
    check(pano_open_memory(content, bytes, cuda::current_device(), &opened));
    pipeline.reset(opened);
  }

  static StitchFile checked(const void* content, size_t bytes) {
    try {
      return StitchFile(content, bytes);
    } catch (const std::invalid_argument& error) {
      refuse(std::string("stitch_file: ") + error.what());
    }
  }

  void check_frames(const Call& c) const {
    for (int i = 0; i < c.count; ++i) {
      const pano_tensor& given = c.inputs[i];
      const int words = frames[i].row_bytes / 4;
      if (given.height != frames[i].height || given.width != words) {
        refuse("frame " + std::to_string(i) + " was exported as " +
               size_text(frames[i].height, frames[i].width) + ", which is " +
               size_text(frames[i].height, words) + " words, got " +
               size_text(given.height, given.width));
      }
      require(given.batch == c.inputs[0].batch, "the frames differ in their batch size");
    }
  }

  size_t workspace_bytes(const Call& c) const override { return check_frames(c), 0; }

  void enqueue(const Call& c) const override {
    const size_t image = size_t(3) * signature.height.fixed * signature.width.fixed;
    pano_frame entry[kMaxCameras];
    for (int b = 0; b < c.inputs[0].batch; ++b) {
      for (int i = 0; i < c.count; ++i) {
        entry[i] = frames[i];
        entry[i].pixels =
            static_cast<const char*>(c.inputs[i].data) + entry[i].row_bytes * entry[i].height * b;
      }
      check(pano_stitch(pipeline.get(), entry, c.count,
                        static_cast<float*>(c.output.data) + b * image, c.stream));
    }
  }
};

struct LabelsOp : Op {
  pano_tail tail = {};
  pano_label_map map = {};

  LabelsOp(const Attributes& a, DeviceMemory& memory) {
    const auto size = a.pair("size", 1, kMaxImageSide);
    tail.height = size[0], tail.width = size[1];
    tail.align_corners_sum = a.flag("align_corners_sum");
    tail.align_corners = a.flag("align_corners");
    map.margin = a.integer("margin", 0, (tail.width - 1) / 2, 0);
    signature.most_inputs = cuda::ResizedSum::kMaxTerms;
    signature.height.fixed = tail.height, signature.width.fixed = tail.width - 2 * map.margin;
    signature.takes_half = signature.gives_labels = true;
    if (a.has("labels")) {
      const std::vector<int> labels = a.integers("labels", 0, 255);
      signature.channels = labels.size();
      map.of_class = as_bytes(labels, memory);
    }
    if (a.has("seen"))
      map.seen =
          as_bytes(a.integers("seen", 0, 1, size_t(tail.height) * signature.width.fixed), memory);
  }

  static const unsigned char* as_bytes(const std::vector<int>& values, DeviceMemory& memory) {
    const std::vector<unsigned char> bytes(values.begin(), values.end());
    return memory.upload<unsigned char>(bytes.data(), bytes.size());
  }

  pano_tail tail_of(const Call& c) const {
    pano_tail result = tail;
    result.logits = c.inputs.data(), result.count = c.count;
    return result;
  }

  size_t workspace_bytes(const Call& c) const override {
    const pano_tail described = tail_of(c);
    return bytes_from(pano_tail_workspace_bytes, &described);
  }

  void enqueue(const Call& c) const override {
    const pano_tail described = tail_of(c);
    check(pano_tail_labels_int32(&described, &map, static_cast<int*>(c.output.data), c.workspace,
                                 c.workspace_bytes, c.stream));
  }
};

}  // namespace

const OpKind kStitch = {"PanoStitch",   "stitch_file stitch_file_bytes", "", "", false,
                        build<StitchOp>};

const OpKind kLabels = {"PanoLabels", "size align_corners_sum align_corners margin labels seen",
                        "",           "",
                        false,        build<LabelsOp>};

}  // namespace pano::tensorrt
