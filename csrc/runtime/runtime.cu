// The double buffering. An instant goes through three streams: the caller's for its frames, one for
// the network, and one for the copy to the host.
#include "runtime/frames.h"
#include "runtime/network.h"
#include "runtime/tensorrt.h"

using namespace pano;
using namespace pano::runtime;

namespace {

std::vector<char> read_file(const char* path) {
  std::ifstream file(path, std::ios::binary);
  require(file.is_open(), "it cannot be opened");
  std::vector<char> bytes, chunk(1 << 16);
  while (file.read(chunk.data(), chunk.size()).gcount())
    bytes.insert(bytes.end(), chunk.begin(), chunk.begin() + file.gcount());
  require(file.eof(), "it cannot be read");
  require(!bytes.empty(), "it is empty; copy it again");
  return bytes;
}

// An image on the device, and its copy on the host.
template <class T>
struct Mirrored {
  size_t count = 0;
  DeviceArray<T> device;
  PinnedArray<T> host;

  void allocate(size_t pixels) {
    count = pixels, device = device_array<T>(count), host = pinned_array<T>(count);
  }

  void download(cudaStream_t stream) const {
    if (!count) return;
    cuda::check(cudaMemcpyAsync(host.get(), device.get(), count * sizeof(T), cudaMemcpyDeviceToHost,
                                stream),
                "copying the result");
  }
};

// What one instant in flight has to itself.
struct Slot {
  std::vector<DeviceArray<unsigned char>> memory;
  unsigned char* staging[kMaxCameras];
  void* inputs[kMaxCameras];
  Mirrored<unsigned char> labels;
  Mirrored<float> confidence;
  Event inputs_ready = new_event(), labelled = new_event(), downloaded = new_event();

  unsigned char* allocate(size_t bytes) {
    memory.push_back(device_array<unsigned char>(bytes));
    return memory.back().get();
  }
};

void record(const Event& event, cudaStream_t stream) {
  cuda::check(cudaEventRecord(event.get(), stream), "recording an event");
}

void hand_over(cudaStream_t from, const Event& event, const Stream& to) {
  record(event, from);
  cuda::check(cudaStreamWaitEvent(to.get(), event.get(), 0), "ordering the streams");
}

}  // namespace

struct pano_runtime {
  std::unique_ptr<pano_pipeline> pipeline;  // First, since it chooses the GPU.
  Stream network_stream = new_stream(), copy_stream = new_stream();
  std::unique_ptr<Network> network;
  Slot slots[2];
  bool host_frames;
  int oldest = 0, in_flight = 0;

  explicit pano_runtime(const pano_runtime_options& options)
      : pipeline(new pano_pipeline(StitchFile(options.stitch), options.device)),
        host_frames(options.host_frames != 0) {}

  void open_network(const char* path, bool confidence) {
    const std::vector<char> bytes = read_file(path);
    network = open_enet(bytes, pipeline->file);
    if (!network) network = open_engine(bytes, pipeline->file, confidence);
    for (Slot& slot : slots) allocate(slot, confidence);
  }

  void allocate(Slot& slot, bool confidence) const {
    const StitchFile& file = pipeline->file;
    for (int i = 0; i < file.header.cameras; ++i) {
      const size_t height = file.frame_side(i, 0), width = file.frame_side(i, 1);
      if (host_frames) slot.staging[i] = slot.allocate(kMaxPixelBytes * height * width);
      if (network->takes_frames())
        slot.inputs[i] = slot.allocate(height * rgb_row_bytes(width, network->row_alignment()));
    }
    if (!network->takes_frames()) slot.inputs[0] = slot.allocate(3 * sizeof(float) * file.pixels());
    slot.labels.allocate(size_t(file.header.height) * file.header.width);
    if (confidence) slot.confidence.allocate(slot.labels.count);
  }

  void submit(const pano_runtime_frame* frames, int count, void* stream) {
    require(in_flight < 2, "two instants are in flight; wait for one first");
    check_frames(*pipeline, frames, count);
    cuda::check(cudaSetDevice(pipeline->device), "choosing the GPU");
    Slot& slot = slots[(oldest + in_flight) % 2];
    fill_inputs(slot, frames, {pipeline->device, stream});
    hand_over(static_cast<cudaStream_t>(stream), slot.inputs_ready, network_stream);
    const LabelImage labels = {pipeline->byte_labels(slot.labels.device.get()),
                               slot.confidence.device.get(), pipeline->file.header.width};
    network->enqueue(slot.inputs, labels, {pipeline->device, network_stream.get()});
    hand_over(network_stream.get(), slot.labelled, copy_stream);
    slot.labels.download(copy_stream.get());
    slot.confidence.download(copy_stream.get());
    record(slot.downloaded, copy_stream.get());
    ++in_flight;
  }

  void fill_inputs(const Slot& slot, const pano_runtime_frame* frames, cuda::Queue queue) const {
    pano_runtime_frame on_device[kMaxCameras];
    for (int i = 0; i < pipeline->file.header.cameras; ++i)
      on_device[i] = host_frames ? upload_frame(frames[i], slot.staging[i], queue) : frames[i];
    if (network->takes_frames()) {
      copy_frames_as_rgb(*pipeline, on_device, slot.inputs, network->row_alignment(), queue);
    } else {
      stitch_frames(*pipeline, on_device, static_cast<float*>(slot.inputs[0]), queue);
    }
  }

  pano_runtime_result wait() {
    require(in_flight, "no instant is in flight");
    const Slot& slot = slots[oldest];
    oldest = 1 - oldest, --in_flight;
    cuda::check(cudaEventSynchronize(slot.downloaded.get()), "waiting for the GPU");
    return {slot.labels.host.get(), slot.confidence.host.get(), slot.labels.device.get(),
            slot.confidence.device.get()};
  }
};

int pano_runtime_open(const pano_runtime_options* options, pano_runtime** runtime) {
  std::unique_ptr<pano_runtime> opened;
  const auto check_arguments = [&] {
    if (runtime) *runtime = nullptr;
    require(options && runtime && options->stitch && options->network, "an argument is null");
  };
  // Each step's error starts with the name of its file.
  if (guarded("pano_runtime_open", check_arguments) ||
      guarded(options->stitch, [&] { opened.reset(new pano_runtime(*options)); }) ||
      (options->plugins && guarded(options->plugins, [&] { load_plugins(options->plugins); })) ||
      guarded(options->network,
              [&] { opened->open_network(options->network, options->confidence != 0); })) {
    return 1;
  }
  *runtime = opened.release();
  return 0;
}

void pano_runtime_close(pano_runtime* runtime) {
  if (runtime && cudaSetDevice(runtime->pipeline->device) == cudaSuccess) cudaDeviceSynchronize();
  delete runtime;
}

pano_sizes pano_runtime_sizes(const pano_runtime* runtime) {
  return pano_get_sizes(runtime ? runtime->pipeline.get() : nullptr);
}

int pano_runtime_submit(pano_runtime* runtime, const pano_runtime_frame* frames, int count,
                        void* stream) {
  return guarded("pano_runtime_submit", [&] {
    require(runtime && frames, "an argument is null");
    runtime->submit(frames, count, stream);
  });
}

int pano_runtime_wait(pano_runtime* runtime, pano_runtime_result* result) {
  return guarded("pano_runtime_wait", [&] {
    require(runtime && result, "an argument is null");
    *result = runtime->wait();
  });
}
