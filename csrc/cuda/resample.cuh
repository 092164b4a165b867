// remap and stitching, which are bound by loads through the read-only cache.
//
// A thread owns four channels of an output pixel at a time. An image with many interleaved
// channels gives each pixel several threads, so that a warp reads whole cache lines. Otherwise a
// warp is one run of the lookup table: its reads of the table coalesce, and it does not diverge
// over cameras. Frames of bytes are read in whole words; see box_words.cuh.
#pragma once

#include "common/resample.h"
#include "cuda/box_words.cuh"
#include "cuda/device.cuh"

namespace pano {
namespace cuda {

const int kChannelsPerThread = 4;

struct PixelGrid {
  unsigned strips;  // blocks for each entry of the batch
  int spread_bits;  // a pixel has 1 << spread_bits threads
};

struct RemapParams {
  Remap remap;
  PixelGrid grid;
  View output;  // or its gradient
  RemapGradients gradients;
};

struct StitchParams {
  Stitch stitch;
  PixelGrid grid;
  View output;  // or its gradient
  Index unseen;
};

struct PixelThread {
  Index entry, pixel;
  int spread, first_channel, channel_step;

  PANO_INLINE explicit PixelThread(const PixelGrid& grid)
      : entry(blockIdx.x / grid.strips),
        pixel((Index(blockIdx.x % grid.strips) * kThreads + threadIdx.x) >> grid.spread_bits),
        spread(1 << grid.spread_bits),
        first_channel((threadIdx.x & (spread - 1)) * kChannelsPerThread),
        channel_step(spread * kChannelsPerThread) {}

  // Calls visit(i, channel) for the channels from `first` that exist.
  template <class Visit>
  static PANO_INLINE void for_each_from(int first, int channels, Visit visit) {
#pragma unroll
    for (int i = 0; i < kChannelsPerThread; ++i) {
      if (first + i < channels) visit(i, first + i);
    }
  }

  template <class Visit>
  PANO_INLINE void for_each_channel(int channels, Visit visit) const {
    for (int first = first_channel; first < channels; first += channel_step)
      for_each_from(first, channels, [&](int, int channel) { visit(channel); });
  }
};

// The corners of one output pixel in one entry of the batch.
struct RemapCorners : BilinearTaps<ScalarLanes> {
  PANO_INLINE RemapCorners(const Remap& r, Index entry, Index pixel)
      : BilinearTaps<ScalarLanes>(r.coords[entry * r.coords_step + 2 * pixel],
                                  r.coords[entry * r.coords_step + 2 * pixel + 1], r.image,
                                  r.wrap) {}

  PANO_INLINE Index index(const View& view, Index entry, int corner) const {
    return inside(corner) ? view.at(entry, 0, row(corner), column(corner)) : 0;
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) remap_bilinear_kernel(RemapParams params) {
  const Remap& r = params.remap;
  const PixelThread t(params.grid);
  if (t.pixel >= r.pixels) return;
  const RemapCorners at(r, t.entry, t.pixel);
  const float filling = at.filling(r.fill, sizeof(T) == 1);
  float weights[4];
  corner_weights(at.y.fraction, at.x.fraction, 1.0f, weights);
  const T* corners[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    corners[i] = static_cast<const T*>(r.image.view.data) + at.index(r.image.view, t.entry, i);
    if (!at.inside(i)) weights[i] = 0;
  }
  for (int first = t.first_channel; first < r.channels; first += t.channel_step) {
    // All loads come before the first store, which might alias them.
    float values[kChannelsPerThread];
    t.for_each_from(first, r.channels, [&](int k, int c) {
      values[k] = filling;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[k] +=
            weights[i] * gather<1>(corners[i] + c * r.image.view.stride[1], at.inside(i)).lane[0];
    });
    t.for_each_from(first, r.channels, [&](int k, int c) {
      from_float(static_cast<T*>(params.output.data) + params.output.at(t.entry, c, t.pixel, 0),
                 values[k]);
    });
  }
}

// T is any type of the right size.
template <class T>
__global__ void __launch_bounds__(kThreads) remap_nearest_kernel(RemapParams params) {
  const Remap& r = params.remap;
  const PixelThread t(params.grid);
  if (t.pixel >= r.pixels) return;
  RemapCorners at(r, t.entry, t.pixel);
  at.move_to_nearest();
  const T* source = static_cast<const T*>(r.image.view.data) + at.index(r.image.view, t.entry, 0);
  t.for_each_channel(r.channels, [&](int c) {
    static_cast<T*>(params.output.data)[params.output.at(t.entry, c, t.pixel, 0)] =
        at.inside(0) ? __ldg(source + c * r.image.view.stride[1]) : T(r.fill_bits);
  });
}

// Adds to the image's gradient, which starts at zero.
__global__ void __launch_bounds__(kThreads) remap_scatter_kernel(RemapParams params) {
  const Remap& r = params.remap;
  const PixelThread t(params.grid);
  if (t.pixel >= r.pixels) return;
  RemapCorners at(r, t.entry, t.pixel);
  float weights[4] = {1};
  if (r.nearest) {
    at.move_to_nearest();
  } else {
    corner_weights(at.y.fraction, at.x.fraction, 1.0f, weights);
  }
  const View& gradient = params.gradients.image;
  t.for_each_channel(r.channels, [&](int c) {
    const float grad = __ldg(static_cast<const float*>(params.output.data) +
                             params.output.at(t.entry, c, t.pixel, 0));
    float* plane = static_cast<float*>(gradient.data) + c * gradient.stride[1];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (at.inside(i) && !(r.nearest && i))
        atomicAdd(plane + at.index(gradient, t.entry, i), weights[i] * grad);
    }
  });
}

// Entries that share their coordinates add up in one thread.
__global__ void __launch_bounds__(kThreads) remap_coords_gradient_kernel(RemapParams params) {
  const Remap& r = params.remap;
  const PixelThread t(params.grid);
  const Index end = t.pixel >= r.pixels ? 0 : r.coords_step ? t.entry + 1 : r.batch;
  const float fill = fill_for_slopes(r.fill);
  float along_x = 0, along_y = 0;
  for (Index entry = t.entry; entry < end; ++entry) {
    const RemapCorners at(r, entry, t.pixel);
    t.for_each_channel(r.channels, [&](int c) {
      const float* plane =
          static_cast<const float*>(r.image.view.data) + c * r.image.view.stride[1];
      float corners[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        corners[i] = at.inside(i) ? __ldg(plane + at.index(r.image.view, entry, i)) : fill;
      const Interpolated<float> slopes = interpolate(corners, at.y.fraction, at.x.fraction);
      const float grad = __ldg(static_cast<const float*>(params.output.data) +
                               params.output.at(entry, c, t.pixel, 0));
      along_x += grad * slopes.along_x;
      along_y += grad * slopes.along_y;
    });
  }
  along_x = warp_reduce_sum(along_x, t.spread), along_y = warp_reduce_sum(along_y, t.spread);
  if (end && t.first_channel == 0) {
    float* target = params.gradients.coords + t.entry * r.coords_step + 2 * t.pixel;
    target[0] = along_x, target[1] = along_y;
  }
}

// Calls visit(box, frame, gain) for each camera that a pixel reads. The frame is the batch entry's.
template <class T, class Visit>
PANO_INLINE void for_each_box(const Stitch& s, const PixelThread& t, Visit visit) {
  const int* starts = s.lut.starts + t.pixel / kRun;
  for (int item = starts[0], end = starts[1]; item < end; ++item) {
    const Box<ScalarLanes> box(s.lut, item, int(t.pixel % kRun));
    const int camera = s.lut.cameras[item];
    Image frame = s.frames[camera];
    if (box.weight == 0 || !frame.view.data) continue;
    frame.view.data = static_cast<T*>(frame.view.data) + t.entry * frame.view.stride[0];
    visit(box, frame, s.gain(t.entry, camera));
  }
}

// For uint8 frames, `Pixels` is how many of a box's columns one round of word loads takes.
template <class T, class Result, int Pixels = 0>
__global__ void __launch_bounds__(kThreads) stitch_kernel(StitchParams params) {
  const Stitch& s = params.stitch;
  const PixelThread t(params.grid);
  if (t.pixel >= s.lut.pixels) return;
  for (int first = t.first_channel; first < s.channels; first += t.channel_step) {
    float acc[kChannelsPerThread] = {};
    for_each_box<T>(s, t, [&](const Box<ScalarLanes>& box, const Image& frame, float gain) {
      if (BoxWords<Pixels>::add(box, frame, s.channels, gain, acc)) return;
      box.for_each_pixel(frame, s.lut.wrap, gain, [&](int row, int column, float weight) {
        const T* pixel = static_cast<const T*>(frame.view.data) + frame.view.at(0, 0, row, column);
        t.for_each_from(first, s.channels, [&](int k, int c) {
          acc[k] += weight * gather<1>(pixel + c * frame.view.stride[1], true).lane[0];
        });
      });
    });
    t.for_each_from(first, s.channels, [&](int k, int c) {
      from_float(
          static_cast<Result*>(params.output.data) + params.output.at(t.entry, c, t.pixel, 0),
          s.affine ? acc[k] * s.affine[c] + s.affine[s.channels + c] : acc[k]);
    });
  }
}

// The frames are gradients that start at zero.
__global__ void __launch_bounds__(kThreads) stitch_scatter_kernel(StitchParams params) {
  const Stitch& s = params.stitch;
  const PixelThread t(params.grid);
  if (t.pixel >= s.lut.pixels) return;
  for (int first = t.first_channel; first < s.channels; first += t.channel_step) {
    float grad[kChannelsPerThread] = {};
    t.for_each_from(first, s.channels, [&](int k, int c) {
      grad[k] =
          static_cast<const float*>(params.output.data)[params.output.at(t.entry, c, t.pixel, 0)];
    });
    for_each_box<float>(s, t, [&](const Box<ScalarLanes>& box, const Image& frame, float gain) {
      box.for_each_pixel(frame, s.lut.wrap, gain, [&](int row, int column, float weight) {
        float* pixel = static_cast<float*>(frame.view.data) + frame.view.at(0, 0, row, column);
        t.for_each_from(first, s.channels, [&](int k, int c) {
          atomicAdd(pixel + c * frame.view.stride[1], weight * grad[k]);
        });
      });
    });
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) stitch_labels_kernel(StitchParams params) {
  const Stitch& s = params.stitch;
  const PixelThread t(params.grid);
  if (t.pixel >= s.lut.pixels) return;
  T label = T(params.unseen);
  float max_weight = 0;
  const int* starts = s.lut.starts + t.pixel / kRun;
  for (int item = starts[0], end = starts[1]; item < end; ++item) {
    const Box<ScalarLanes> box(s.lut, item, int(t.pixel % kRun));
    const Image labels = s.frames[s.lut.cameras[item]];
    BilinearTaps<ScalarLanes> at(box.x, box.y, labels, s.lut.wrap);
    at.move_to_nearest();
    if (box.weight <= max_weight || !at.inside(0)) continue;
    max_weight = box.weight;
    label = __ldg(static_cast<const T*>(labels.view.data) +
                  labels.view.at(t.entry, 0, at.y.low, at.x.low));
  }
  static_cast<T*>(params.output.data)[params.output.at(t.entry, 0, t.pixel, 0)] = label;
}

}  // namespace cuda
}  // namespace pano
