// A thread owns the line between two pixels. The input is small, so loads come from the cache.
#pragma once

#include "common/lines.h"
#include "cuda/device.cuh"

namespace pano {
namespace cuda {

struct LineParams {
  Lines lines;
  unsigned strips;  // blocks for each pixel at which lines start
  float* boundary;  // or the accumulators of its gradient
};

struct LineThread {
  int pixels, start, end;
  Index entry, index;

  PANO_INLINE explicit LineThread(const LineParams& params)
      : pixels(params.lines.height * params.lines.width),
        start(blockIdx.x / params.strips % pixels),
        end(blockIdx.x % params.strips * kThreads + threadIdx.x),
        entry(blockIdx.x / params.strips / pixels),
        index((entry * pixels + start) * pixels + end) {}

  PANO_INLINE Line line(int width) const {
    return Line(end / width - start / width, end % width - start % width, width);
  }
};

__global__ void __launch_bounds__(kThreads) boundary_kernel(LineParams params) {
  const LineThread t(params);
  if (t.end >= t.pixels) return;
  const Line line = t.line(params.lines.width);
  const float* values = params.boundary + t.entry * t.pixels + t.start;
  float best = 0;
  int best_step = 0;
  for (int step = 1; step < line.length; ++step) {
    const LineSample sample = line.at(step);
    const float low = __ldg(values + sample.low);
    const float value = low + sample.fraction * (__ldg(values + sample.high) - low);
    if (value > best) best = value, best_step = step;
  }
  params.lines.samples[t.index] = best;
  params.lines.steps[t.index] = short(best_step);
}

__global__ void __launch_bounds__(kThreads) boundary_scatter_kernel(LineParams params) {
  const LineThread t(params);
  if (t.end >= t.pixels) return;
  const float grad = params.lines.samples[t.index];
  const int step = params.lines.steps[t.index], width = params.lines.width;
  if (grad == 0 || step == 0) return;
  const LineSample sample = t.line(width).at(step);
  float* start =
      params.boundary + (t.entry * params.lines.height + t.start / width) * t.pixels + t.start;
  atomicAdd(start + sample.low, grad * (1 - sample.fraction));
  atomicAdd(start + sample.high, grad * sample.fraction);
}

}  // namespace cuda
}  // namespace pano
