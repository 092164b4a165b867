// Reads binary PPM and PGM images, of which a file may hold several.
#pragma once

#include <fstream>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/pano_runtime.h"

namespace pano {

struct NetpbmImage {
  int height, width, channels;
  std::vector<unsigned char> pixels;

  // Of an RGB image, whose pixels are at `address`.
  pano_runtime_frame as_frame(const void* address) const {
    return {address, nullptr, height, width, 3 * size_t(width), PANO_RGB};
  }
};

inline std::vector<NetpbmImage> read_netpbm(const std::string& path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  if (!file) throw std::runtime_error(path + " cannot be opened");
  const std::streamoff length = file.tellg();
  const std::runtime_error incomplete(path + " is not a complete 8-bit binary PPM file");
  std::vector<NetpbmImage> images;
  file.seekg(0);
  do {
    NetpbmImage image = {};
    std::string magic;
    int max_value = 0;
    file >> magic;
    for (int* number : {&image.width, &image.height, &max_value}) {
      while ((file >> std::ws).peek() == '#') file.ignore(std::numeric_limits<int>::max(), '\n');
      file >> *number;
    }
    image.channels = magic == "P6" ? 3 : magic == "P5" ? 1 : 0;
    const double bytes = double(image.height) * image.width * image.channels;
    if (max_value != 255 || image.width < 1 || bytes < 1 || bytes > length) throw incomplete;
    image.pixels.resize(size_t(bytes));
    if (!file.ignore(1).read(reinterpret_cast<char*>(image.pixels.data()), image.pixels.size()))
      throw incomplete;
    images.push_back(std::move(image));
  } while (!(file >> std::ws).eof());
  return images;
}

}  // namespace pano
