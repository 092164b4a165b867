// A thread owns the line between two pixels. The map is small, so loads come from the cache.
#pragma once

#include "common/lines.h"
#include "cuda/device.cuh"

namespace pano {
namespace cuda {

struct LineWork {
  Lines lines;
  unsigned strips;  // blocks for each pixel at which lines start
  float* map;       // or the sums of its gradient
};

struct LineThread {
  int pixels, start, end;
  Index entry, place;

  PANO_INLINE explicit LineThread(const LineWork& work)
      : pixels(work.lines.height * work.lines.width),
        start(blockIdx.x / work.strips % pixels),
        end(blockIdx.x % work.strips * kThreads + threadIdx.x),
        entry(blockIdx.x / work.strips / pixels),
        place((entry * pixels + start) * pixels + end) {}

  PANO_INLINE Line line(int width) const {
    return Line(end / width - start / width, end % width - start % width, width);
  }
};

__global__ void __launch_bounds__(kThreads) boundary_kernel(LineWork work) {
  const LineThread t(work);
  if (t.end >= t.pixels) return;
  const Line line = t.line(work.lines.width);
  const float* values = work.map + t.entry * t.pixels + t.start;
  float best = 0;
  int where = 0;
  for (int step = 1; step < line.length; ++step) {
    const LineSample sample = line.at(step);
    const float low = __ldg(values + sample.low);
    const float value = low + sample.fraction * (__ldg(values + sample.high) - low);
    if (value > best) best = value, where = step;
  }
  work.lines.table[t.place] = best;
  work.lines.steps[t.place] = short(where);
}

__global__ void __launch_bounds__(kThreads) boundary_scatter_kernel(LineWork work) {
  const LineThread t(work);
  if (t.end >= t.pixels) return;
  const float given = work.lines.table[t.place];
  const int step = work.lines.steps[t.place], width = work.lines.width;
  if (given == 0 || step == 0) return;
  const LineSample sample = t.line(width).at(step);
  float* start = work.map + (t.entry * work.lines.height + t.start / width) * t.pixels + t.start;
  atomicAdd(start + sample.low, given * (1 - sample.fraction));
  atomicAdd(start + sample.high, given * sample.fraction);
}

}  // namespace cuda
}  // namespace pano
