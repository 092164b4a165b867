// A TensorRT engine as a Network: its inputs and output are matched against the .stitch file.
#include "runtime/engine.cuh"
#include "runtime/network.h"
#include "runtime/tensorrt.h"

namespace pano {
namespace runtime {
namespace {

[[noreturn]] void refuse_binding(const Binding& binding, const std::string& expected) {
  refuse(binding.name + " is " + binding.type + ", but the .stitch file calls for " + expected +
         "; they come from different exports");
}

class EngineNetwork : public Network {
 public:
  EngineNetwork(const std::vector<char>& plan, const StitchFile& stitch, bool confidence)
      : engine_(deserialize(plan)), addresses_(engine_->bindings.size()) {
    std::vector<Binding> inputs, outputs;
    for (const Binding& each : engine_->bindings)
      (each.is_input ? inputs : outputs).push_back(each);
    if (inputs.empty() || outputs.size() != 1) {
      refuse("the engine has " + std::to_string(inputs.size()) + " inputs and " +
             std::to_string(outputs.size()) + " outputs; it needs an input, and one output");
    }
    match_inputs(inputs, stitch);
    match_output(outputs[0], stitch);
    require(output_.classes || !confidence, "the engine gives labels, which have no confidence");
    memory_ = device_array<float>(std::max(output_.classes, 1) * output_pixels());
    output_.data = memory_.get();
  }

  bool takes_frames() const override { return takes_frames_; }
  int row_alignment() const override { return takes_words_ ? 4 : 1; }

  void enqueue(void* const* inputs, const LabelImage& labels, cuda::Queue queue) override {
    for (size_t i = 0; i < addresses_.size(); ++i)
      addresses_[i] = engine_->bindings[i].is_input ? *inputs++ : memory_.get();
    engine_->enqueue(addresses_.data(), queue.stream);
    output_.labels = labels;
    output_.labels.bytes.margin = (output_.width - labels.width) / 2;
    cuda::launch("labels",
                 output_.classes ? engine_labels_kernel<true> : engine_labels_kernel<false>,
                 cuda::ceil_div(output_pixels(), cuda::kThreads), output_, queue);
  }

 private:
  Index output_pixels() const { return Index(output_.height) * output_.width; }

  void match_inputs(const std::vector<Binding>& inputs, const StitchFile& stitch) {
    takes_words_ = inputs[0].type.find("int32") == 0;  // TensorRT gives a plugin no bytes.
    takes_frames_ = takes_words_ || inputs.size() > 1 || inputs[0].type.find("uint8") == 0;
    if (takes_frames_ && int(inputs.size()) != stitch.header.cameras) {
      refuse("the engine takes " + std::to_string(inputs.size()) +
             " frames, but the .stitch file has " + std::to_string(stitch.header.cameras) +
             " cameras; they come from different exports");
    }
    for (int i = 0; i < int(inputs.size()); ++i) {
      const int height = stitch.frame_side(i, 0), width = stitch.frame_side(i, 1);
      const std::string expected =
          takes_words_ ? tensor_type("int32", {1, height, Index(rgb_row_bytes(width, 4) / 4)})
          : takes_frames_
              ? tensor_type("uint8", {1, height, width, 3})
              : tensor_type("float32", {1, 3, stitch.header.height, stitch.input_width()});
      if (inputs[i].type != expected) refuse_binding(inputs[i], expected);
    }
  }

  void match_output(const Binding& output, const StitchFile& stitch) {
    const int classes = stitch.header.classes, height = stitch.header.height;
    std::string logits, labels;
    for (int width : {stitch.header.width, stitch.input_width()}) {
      logits = tensor_type("float32", {1, classes, height, width});
      labels = tensor_type("int32", {1, height, width});
      output_ = {nullptr, output.type == logits ? classes : 0, height, width, LabelImage()};
      if (output.type == logits || output.type == labels) return;
    }
    refuse_binding(output, logits + " or " + labels);
  }

  std::unique_ptr<TensorRt> engine_;
  std::vector<void*> addresses_;
  bool takes_frames_, takes_words_;
  EngineOutput output_;  // with no classes if it is labels
  DeviceArray<float> memory_;
};

}  // namespace

std::unique_ptr<Network> open_engine(const std::vector<char>& bytes, const StitchFile& stitch,
                                     bool confidence) {
  return std::unique_ptr<Network>(new EngineNetwork(bytes, stitch, confidence));
}

}  // namespace runtime
}  // namespace pano
