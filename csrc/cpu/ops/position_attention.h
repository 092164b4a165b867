// The operands of position attention, as its forward and backward kernels pack them.
#pragma once

#include <cmath>
#include <numeric>

#include "cpu/core/math.h"
#include "cpu/core/runtime.h"
#include "cpu/gemm/gemm.h"

namespace pano::cpu::PANO_ISA {

constexpr int kStreamStep = 96;

struct Head {
  Index entry;
  int index;

  Head(const AttentionSizes& sizes, Index map)
      : entry(map / sizes.heads), index(map % sizes.heads) {}

  // This head's [channels, pixels] of a map, from `first_pixel` on.
  Slice of(const View& map, int channels, Index first_pixel) const {
    return map_pixels(map, entry, Index(index) * channels, first_pixel);
  }
};

// The streamed operand of several heads, as blocks of [rows, kStreamStep pixels].
class StreamedOperand {
 public:
  StreamedOperand(Arena& arena, Index maps, int rows, int pixels)
      : steps(blocks_of(pixels, kStreamStep)),
        pixels_(pixels),
        floats_(Index(rows) * kStreamStep),
        data_(arena.take(maps * steps * floats_)) {}

  Block block(Index map, int step) const {
    return {data_ + (map * steps + step) * floats_, kStreamStep, 1};
  }
  int count(int step) const { return std::min(kStreamStep, pixels_ - step * kStreamStep); }

  const int steps;

 private:
  int pixels_;
  Index floats_;
  float* data_;
};

// The resident operand of one head, as panels of [rows, kPanel pixels].
class Strip {
 public:
  Strip(Arena& arena, int rows, int panels)
      : rows_(rows), data_(arena.take(Index(panels) * rows * kPanel)) {}

  Block panel(int first_pixel) const { return {data_ + Index(first_pixel) * rows_, kPanel, 1}; }
  Panels operand(int first_pixel) const { return {panel(first_pixel).data, kPanel}; }

  void read(const Head& head, const View& map, int first_pixel, int pixels) const {
    if (pixels % kPanel)
      std::fill_n(panel(pixels / kPanel * kPanel).data, Index(rows_) * kPanel, 0.0f);
    for (int p = 0; p < pixels; p += kPanel) {
      head.of(map, rows_, first_pixel + p).read(panel(p), rows_, std::min(kPanel, pixels - p));
    }
  }
  void write(const Head& head, const View& map, int first_pixel, int pixels) const {
    for (int p = 0; map.data && p < pixels; p += kPanel) {
      head.of(map, rows_, first_pixel + p).write(panel(p), rows_, std::min(kPanel, pixels - p));
    }
  }
  void scale(int pixel, Vec factor) const {
    float* column = panel(pixel / kPanel * kPanel).data + pixel % kPanel;
    for (int row = 0; row < rows_; ++row, column += kPanel) store(column, load(column) * factor);
  }

 private:
  int rows_;
  float* data_;
};

// The pixels [first, first + count) of share `index` of `shares`, cut at whole panels.
struct Share {
  int first, count;

  Share(int pixels, Index index, Index shares) {
    const Index panels = blocks_of(pixels, kPanel);
    first = int(panels * index / shares * kPanel);
    count = int(std::min<Index>(pixels, panels * (index + 1) / shares * kPanel) - first);
  }
};

inline int position_workers(const AttentionSizes& s, int threads) {
  return workers_for(double(s.batch) * s.heads * s.queries * s.keys * (s.depth + s.channels + 16),
                     threads);
}

}  // namespace pano::cpu::PANO_ISA
