// Labels one instant of a rig through the runtime, with an .enet file or a TensorRT engine:
//
//     ./segment model.stitch model.enet front.ppm left.ppm right.ppm > labels.pgm
#include <iostream>
#include <memory>

#include "runtime/pano_runtime.h"
#include "runtime/programs/netpbm.h"

namespace {

void require(bool condition, const std::string& error) {
  if (!condition) throw std::runtime_error(error);
}

void check(int status) { require(status == 0, status ? pano_error() : ""); }

void segment(const char* stitch, const char* network, const std::vector<std::string>& paths) {
  pano_runtime_options options = {};
  options.stitch = stitch, options.network = network;
  options.device = 0;       // The discrete GPU; the integrated one is 1.
  options.host_frames = 1;  // A camera's driver would hand over frames that are on the GPU already.
  pano_runtime* runtime = nullptr;
  check(pano_runtime_open(&options, &runtime));
  const std::shared_ptr<pano_runtime> owner(runtime, pano_runtime_close);

  std::vector<pano::NetpbmImage> images;
  for (const std::string& path : paths) {
    images.push_back(pano::read_netpbm(path).front());
    require(images.back().channels == 3, path + " is not an RGB image");
  }
  std::vector<pano_runtime_frame> frames;
  for (const pano::NetpbmImage& image : images) frames.push_back(image.as_frame(&image.pixels[0]));

  // A vehicle repeats these two calls, and submits the next instant before it waits for this one.
  pano_runtime_result result;
  check(pano_runtime_submit(runtime, frames.data(), int(frames.size()), /* stream */ nullptr));
  check(pano_runtime_wait(runtime, &result));

  const pano_sizes sizes = pano_runtime_sizes(runtime);
  std::cout << "P5\n" << sizes.width << ' ' << sizes.height << "\n255\n";
  std::cout.write(reinterpret_cast<const char*>(result.labels), size_t(sizes.height) * sizes.width);
  require(bool(std::cout.flush()), "the labels cannot be written");
}

}  // namespace

int main(int count, char** arguments) {
  try {
    require(count > 3,
            "usage: segment MODEL.stitch MODEL.enet|MODEL.engine FRAME.ppm... > LABELS.pgm");
    segment(arguments[1], arguments[2], std::vector<std::string>(arguments + 3, arguments + count));
  } catch (const std::exception& error) {
    std::cerr << "segment: " << error.what() << '\n';
    return 1;
  }
}
