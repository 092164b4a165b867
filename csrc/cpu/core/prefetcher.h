// Fetches the memory that a thread needs next into its L2 cache, a little at a time, while it is
// busy multiplying. Short runs far apart are what the hardware's own prefetcher misses.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/view.h"

namespace pano::cpu::PANO_ISA {

// It lives in a workspace, so `clear` stands for its constructor.
class Prefetcher {
 public:
  void clear() { count_ = next_ = 0, lines_left_ = 0; }

  // Addresses are only hints, and may lie outside any tensor.
  void add(const void* data, Index first_byte, Index bytes, int runs, Index step_bytes) {
    if (step_bytes == bytes) bytes *= runs, runs = 1;
    uintptr_t start = reinterpret_cast<uintptr_t>(data) + first_byte;
    for (; runs > 0 && count_ < kMostRuns && lines_left_ < kMostLines;
         --runs, start += step_bytes) {
      const int lines =
          int(std::min<Index>((start % kLine + bytes + kLine - 1) / kLine, kMostLines));
      runs_[count_++] = {start, lines};
      lines_left_ += lines;
    }
  }

  // A box of a map, from the element at `first`.
  void add(const View& map, Index first, int channels, int height, int width) {
    if (!map.data) return;
    const Index size = bytes_of(map.dtype), *stride = map.stride;
    if (stride[3] == 1) {
      for (int c = 0; c < channels; ++c)
        add(map.data, (first + c * stride[1]) * size, width * size, height, stride[2] * size);
    } else if (stride[1] == 1) {
      for (int y = 0; y < height; ++y)
        add(map.data, (first + y * stride[2]) * size, channels * size, width, stride[3] * size);
    }
  }

  // How many lines each of `calls` calls to `advance` must fetch.
  int share(int calls) const { return (lines_left_ + calls - 1) / calls; }

  PANO_INLINE void advance(int lines) {
    lines = std::min(lines, lines_left_);
    for (lines_left_ -= lines; lines > 0;) {
      Run& run = runs_[next_];
      const int taken = std::min(lines, run.lines);
      for (int i = 0; i < taken; ++i)
        __builtin_prefetch(reinterpret_cast<const void*>(run.start + i * kLine), 0, 2);
      run.start += taken * kLine, run.lines -= taken, lines -= taken;
      next_ += run.lines == 0;
    }
  }

 private:
  static constexpr int kLine = 64, kMostRuns = 2048, kMostLines = 6144;

  struct Run {
    uintptr_t start;
    int lines;
  };
  Run runs_[kMostRuns];
  int count_, next_, lines_left_;
};

}  // namespace pano::cpu::PANO_ISA
