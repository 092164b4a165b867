// The upsampling ops. They are bound by loads from the cache and by exponentials, not by memory.
//
// Going forward, a thread owns one output column between two source rows, so that each class is
// blended along x once for several pixels. Going back, four threads own a source pixel and gather
// from one adjoining cell each: no atomics, so it is deterministic.
#pragma once

#include "cuda/api.h"
#include "cuda/device.cuh"

namespace pano {
namespace cuda {

const int kRowsPerThread = 4, kClassesPerThread = 4;

struct UpsampleParams {
  Resize resize;
  LossTensors loss;
  unsigned strips;  // blocks across a row
  Index* classes;
  ByteLabels bytes;  // where `classes` is null
  float* partials;   // (loss, weight) for each block
  const float* scale;
  View gradient;
};

// The four source pixels around a cell, in every class.
template <class T>
struct Cell {
  const T* first;
  Index class_step, right, down;

  PANO_INLINE Cell(const Resize& r, Index entry, int y, int x)
      : first(static_cast<const T*>(r.logits.data) + r.logits.at(entry, 0, y, x)),
        class_step(r.logits.stride[1]),
        right((r.x.next(x) - x) * r.logits.stride[3]),
        down((r.y.next(y) - y) * r.logits.stride[2]) {}

  PANO_INLINE float corner(int c, Index index) const {
    const float value = gather<1>(first + c * class_step + index, true).lane[0];
    return value < kLowestLogit ? kLowestLogit : value;
  }

  // Blends along x, in the top row or at `down`.
  PANO_INLINE float along(int c, Index row, float fraction) const {
    return lerp(corner(c, row), corner(c, row + right), fraction);
  }
};

template <class T>
struct Column {
  Index entry;
  int source_y, x, first_y, end_y;
  LerpIndex across;

  PANO_INLINE explicit Column(const UpsampleParams& params) {
    const Resize& r = params.resize;
    const unsigned row = blockIdx.x / params.strips;
    entry = row / r.y.source;
    source_y = row % r.y.source;
    x = blockIdx.x % params.strips * kThreads + threadIdx.x;
    across = r.x.locate(x);
    first_y = r.y.first_from(source_y);
    end_y = x < r.x.target ? r.y.first_from(source_y + 1) : 0;
  }

  // Calls visit(class, i, logit) for rows y + i, which may run past end_y.
  template <class Visit>
  PANO_INLINE void for_each_logit(const Resize& r, int y, Visit visit) const {
    const Cell<T> cell(r, entry, source_y, across.low);
    float fractions[kRowsPerThread];
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) fractions[i] = r.y.locate(y + i).fraction;
#pragma unroll 4
    for (int c = 0; c < r.classes; ++c) {
      const float top = cell.along(c, 0, across.fraction);
      const float bottom = cell.along(c, cell.down, across.fraction);
#pragma unroll
      for (int i = 0; i < kRowsPerThread; ++i) visit(c, i, lerp(top, bottom, fractions[i]));
    }
  }
};

PANO_INLINE void store_label(const UpsampleParams& params, Index entry, int y, int x, int best) {
  const ByteLabels& bytes = params.bytes;
  const int width = params.resize.x.target - 2 * bytes.margin;
  if (x < bytes.margin || x - bytes.margin >= width) return;
  const Index pixel = Index(y) * width + x - bytes.margin;
  const Index index = entry * params.resize.y.target * width + pixel;
  const int label = bytes.seen && !bytes.seen[pixel] ? 255
                    : bytes.of_class                 ? bytes.of_class[best]
                                                     : best;
  if (bytes.labels) {
    bytes.labels[index] = label;
  } else {
    bytes.widened[index] = label;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) upsample_argmax_kernel(UpsampleParams params) {
  const Column<T> column(params);
  for (int y = column.first_y; y < column.end_y; y += kRowsPerThread) {
    float best[kRowsPerThread] = {};
    int best_class[kRowsPerThread] = {};
    column.for_each_logit(params.resize, y, [&](int c, int i, float logit) {
      if (c == 0 || (!(logit <= best[i]) && best[i] == best[i])) best[i] = logit, best_class[i] = c;
    });
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      if (y + i >= column.end_y) break;
      if (params.classes) {
        params.classes[params.resize.output_at(column.entry, y + i, column.x)] = best_class[i];
      } else {
        store_label(params, column.entry, y + i, column.x, best_class[i]);
      }
    }
  }
}

struct ResizedSumParams {
  ResizedSum sum;
  unsigned strips;  // blocks across a row
  float* output;
};

// A thread locates its pixel in each term once for kClassesPerSum classes.
const int kClassesPerSum = 10;

template <class T>
__global__ void __launch_bounds__(kThreads) resized_sum_kernel(ResizedSumParams params) {
  const Resize& first = params.sum.terms[0];
  const unsigned class_blocks = (first.classes + kClassesPerSum - 1) / kClassesPerSum;
  const unsigned strip = blockIdx.x / class_blocks, row = strip / params.strips;
  const int first_class = blockIdx.x % class_blocks * kClassesPerSum;
  const int y = row % first.y.target, x = strip % params.strips * kThreads + threadIdx.x;
  const Index entry = row / first.y.target;
  if (x >= first.x.target) return;
  float acc[kClassesPerSum] = {};
  for (int term = 0; term < params.sum.count; ++term) {
    const Resize& r = params.sum.terms[term];
    const LerpIndex down = r.y.locate(y), across = r.x.locate(x);
    const Cell<T> cell(r, entry, down.low, across.low);
#pragma unroll
    for (int i = 0; i < kClassesPerSum; ++i) {
      const int c = min(first_class + i, r.classes - 1);
      acc[i] += lerp(cell.along(c, 0, across.fraction), cell.along(c, cell.down, across.fraction),
                     down.fraction);
    }
  }
#pragma unroll
  for (int i = 0; i < kClassesPerSum; ++i) {
    if (first_class + i < first.classes)
      params.output[first.output_at(entry * first.classes + first_class + i, y, x)] = acc[i];
  }
}

PANO_INLINE float label_weight(const UpsampleParams& params, Index label) {
  if (label == params.loss.ignored) return 0;
  assert(label >= 0 && label < params.resize.classes &&
         "upsample_cross_entropy: target has a label out of range");
  return params.loss.weights ? params.loss.weights[label] : 1;
}

template <class T>
__global__ void __launch_bounds__(kThreads) upsample_loss_kernel(UpsampleParams params) {
  const Column<T> column(params);
  float acc[2] = {};
  for (int y = column.first_y; y < column.end_y; y += kRowsPerThread) {
    Index labels[kRowsPerThread];
    float running_max[kRowsPerThread], exp_sum[kRowsPerThread] = {}, chosen[kRowsPerThread] = {};
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      const Index index = params.resize.output_at(column.entry, y + i, column.x);
      labels[i] = y + i < column.end_y ? params.loss.labels[index] : params.loss.ignored;
      running_max[i] = 2 * kLowestLogit;
    }
    column.for_each_logit(params.resize, y, [&](int c, int i, float logit) {
      // Online softmax: one exponential serves whether the logit is the new maximum or not.
      const float ratio = __expf(-fabsf(logit - running_max[i]));
      exp_sum[i] = logit > running_max[i] ? exp_sum[i] * ratio + 1 : exp_sum[i] + ratio;
      running_max[i] = fmaxf(running_max[i], logit);
      if (c == int(labels[i])) chosen[i] = logit;
    });
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      if (y + i >= column.end_y) break;
      const float logarithm = logf(exp_sum[i]), weight = label_weight(params, labels[i]);
      params.loss.logsumexp[params.resize.output_at(column.entry, y + i, column.x)] =
          running_max[i] + logarithm;
      if (labels[i] != params.loss.ignored)
        acc[0] += weight * (running_max[i] - chosen[i] + logarithm);
      acc[1] += weight;
    }
  }

  __shared__ float warp_acc[2][kThreads / 32];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    acc[i] = warp_reduce_sum(acc[i], 32);
    if (threadIdx.x % 32 == 0) warp_acc[i][threadIdx.x / 32] = acc[i];
  }
  __syncthreads();
  if (threadIdx.x < 2) {
    float total = 0;
    for (int warp = 0; warp < kThreads / 32; ++warp) total += warp_acc[threadIdx.x][warp];
    params.partials[2 * Index(blockIdx.x) + threadIdx.x] = total;
  }
}

// How much of an output pixel in the cell at `low` goes to source pixel `own`.
PANO_INLINE float bilinear_weight(const ResizeAxis& axis, int own, int low, float fraction) {
  return own != low ? fraction : axis.next(low) == low ? 1 : 1 - fraction;
}

template <class T>
__global__ void __launch_bounds__(kThreads) upsample_loss_backward_kernel(UpsampleParams params) {
  const Resize& r = params.resize;
  const unsigned class_blocks = (r.classes + kClassesPerThread - 1) / kClassesPerThread;
  const unsigned strip = blockIdx.x / class_blocks, row = strip / params.strips;
  const int first_class = blockIdx.x % class_blocks * kClassesPerThread;
  const int own_y = row % r.y.source, own_x = (strip % params.strips * kThreads + threadIdx.x) / 4;
  const int low_y = own_y - threadIdx.x / 2 % 2, low_x = own_x - threadIdx.x % 2;
  const Index entry = row / r.y.source;

  float acc[kClassesPerThread] = {};
  if (own_x < r.x.source && low_y >= 0 && low_x >= 0) {
    const Cell<T> cell(r, entry, low_y, low_x);
    float corners[kClassesPerThread][4];
#pragma unroll
    for (int i = 0; i < 4 * kClassesPerThread; ++i) {
      const int c = min(first_class + i / 4, r.classes - 1);
      corners[i / 4][i % 4] = cell.corner(c, i % 2 * cell.right + i / 2 % 2 * cell.down);
    }
    const int first_x = r.x.first_from(low_x), end_x = r.x.first_from(low_x + 1);
    for (int y = r.y.first_from(low_y), end_y = r.y.first_from(low_y + 1); y < end_y; ++y) {
      const float down = r.y.locate(y).fraction,
                  row_weight = bilinear_weight(r.y, own_y, low_y, down);
      float left[kClassesPerThread], right[kClassesPerThread];
#pragma unroll
      for (int i = 0; i < kClassesPerThread; ++i) {
        left[i] = lerp(corners[i][0], corners[i][2], down);
        right[i] = lerp(corners[i][1], corners[i][3], down);
      }
      for (int x = first_x; x < end_x; ++x) {
        const Index index = r.output_at(entry, y, x), label = params.loss.labels[index];
        const float log_sum = params.loss.logsumexp[index], across = r.x.locate(x).fraction;
        if (label == params.loss.ignored) continue;
        const float weight =
            label_weight(params, label) * row_weight * bilinear_weight(r.x, own_x, low_x, across);
#pragma unroll
        for (int i = 0; i < kClassesPerThread; ++i) {
          const float excess = lerp(left[i], right[i], across) - log_sum;
          acc[i] += weight * (__expf(excess > 0 ? 0 : excess) - (first_class + i == int(label)));
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kClassesPerThread; ++i) {
    const float total = warp_reduce_sum(acc[i], 4);
    if (int(threadIdx.x % 4) == i && own_x < r.x.source && first_class + i < r.classes) {
      store(params.gradient, params.gradient.at(entry, first_class + i, own_y, own_x),
            total * *params.scale);
    }
  }
}

}  // namespace cuda
}  // namespace pano
