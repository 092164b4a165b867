// Reads and checks what pano_kernels/export/stitch_file.py writes, on a little-endian machine.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "c_api/stored.h"
#include "common/resample.h"

namespace pano {

// Of an engine's RGB frame. The stitch plugin's rows are whole words, so their alignment is 4.
inline size_t rgb_row_bytes(int width, int alignment) {
  return (3 * size_t(width) + alignment - 1) / alignment * alignment;
}

class StitchFile {
 public:
  struct Header {
    char magic[8];
    int32_t version, cameras, height, width, margin, classes, entries, fields, wrap;
  } header;
  // Where each section starts in `bytes`.
  size_t sizes, affine, starts, cameras, samples, labels, seen;
  std::vector<char> bytes;

  explicit StitchFile(const char* path) : StitchFile(std::ifstream(path, std::ios::binary)) {}

  StitchFile(const void* content, size_t length)
      : StitchFile(std::istringstream(std::string(static_cast<const char*>(content), length))) {}

  explicit StitchFile(std::istream&& file) {
    require(bool(file), "it cannot be opened");
    file.read(reinterpret_cast<char*>(&header), sizeof header);
    require(file && !std::memcmp(header.magic, "PANOSTCH", 8), "it is not a .stitch file");
    require_version(header.version, 1);
    const size_t length = lay_out();
    require(size_t(file.seekg(0, std::ios::end).tellg()) == length + 4,
            "it has the wrong length; copy it again");
    bytes.resize(length + 4);
    file.seekg(0).read(bytes.data(), bytes.size());
    require(bool(file), "it cannot be read");
    require_checksum(bytes);
    check_lookup_table();
  }

  int input_width() const { return header.width + 2 * header.margin; }
  Index pixels() const { return Index(header.height) * input_width(); }
  int frame_side(int camera, int axis) const { return at<int32_t>(sizes, 2 * camera + axis); }

 private:
  static const int kMaxSide = 1 << 23;

  static bool within(Index value, Index low, Index high) { return low <= value && value <= high; }
  Index runs() const { return (pixels() + kRun - 1) / kRun; }

  template <class T>
  T at(size_t section, Index index = 0) const {
    T value;
    std::memcpy(&value, &bytes[section + index * sizeof(T)], sizeof(T));
    return value;
  }

  size_t lay_out() {
    const Header& h = header;
    require(within(h.cameras, 1, kMaxCameras) && within(h.height, 1, kMaxSide) &&
                within(h.width, 1, kMaxSide) && within(h.margin, 0, h.width) &&
                within(h.classes, 1, 256) && h.entries >= 0 && (h.fields == 3 || h.fields == 5),
            "its header is damaged");
    sizes = sizeof header;
    affine = sizes + 4 * 2 * h.cameras;
    starts = affine + 4 * 2 * 3;
    cameras = starts + 4 * (runs() + 1);
    samples = cameras + 4 * size_t(h.entries);
    labels = samples + 4 * size_t(h.entries) * h.fields * kRun;
    seen = labels + h.classes;
    return seen + size_t(h.height) * h.width;
  }

  // The kernels trust these.
  void check_lookup_table() const {
    bool valid = at<int32_t>(starts) == 0 && at<int32_t>(starts, runs()) == header.entries;
    for (Index run = 0; run < runs(); ++run)
      valid &= at<int32_t>(starts, run) <= at<int32_t>(starts, run + 1);
    for (Index entry = 0; entry < header.entries; ++entry)
      valid &= within(at<int32_t>(cameras, entry), 0, header.cameras - 1);
    for (int i = 0; i < 2 * header.cameras; ++i)
      valid &= within(at<int32_t>(sizes, i), 1, kMaxSide);
    for (Index i = 0; i < Index(header.entries) * header.fields * kRun; ++i)
      valid &= std::fabs(at<float>(samples, i)) <= kMaxSide;
    require(valid, "its lookup table points outside the images");
  }
};

}  // namespace pano
