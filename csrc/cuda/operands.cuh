// Operands of gemm.cuh that are read in place: unpacked weights, and feature maps of either format.
//
// Either can take either side. With weights on the left, a block has 64 channels of 16 N pixels.
#pragma once

#include "cuda/gemm.cuh"

namespace pano {
namespace cuda {

// A thread's part of one vector along the GEMM's depth, with zeros past its end.
struct DepthStream {
  const float* next;
  int stride, remaining;
  bool in_quads;

  // Starts at `first` of `depth` values.
  PANO_INLINE DepthStream(const float* values, int step, int first, int depth, bool exists)
      : next(values + Index(first) * step),
        stride(step),
        remaining(exists ? depth - first : 0),
        in_quads(step == 1 && depth % 4 == 0 && address_of(values) % sizeof(Quad) == 0) {}

  // Loads the first quads of this step, and moves to the next.
  template <int Quads>
  PANO_INLINE void fetch(Quad (&quads)[Quads]) {
    if (in_quads) {
#pragma unroll
      for (int q = 0; q < Quads; ++q) quads[q] = load_pack<4>(next + 4 * q, 4 * q < remaining);
    } else {
      const float* value = next;
#pragma unroll
      for (int i = 0; i < 4 * Quads; ++i, value += stride)
        quads[i / 4].lane[i % 4] = load_pack<1>(value, i < remaining).lane[0];
    }
    next += Index(stride) * kGemmDepth;
    remaining -= kGemmDepth;
  }
};

// The left operand, from a row-major matrix.
struct MatrixRows {
  DepthStream stream;
  Quad loaded[1];

  // The thread stages `row`, or zeros if that is not before `end`.
  PANO_INLINE MatrixRows(const float* matrix, int row, int end, int depth)
      : stream(matrix + Index(row) * depth, 1, staged_depth(), depth, row < end) {}

  PANO_INLINE void fetch() { stream.fetch(loaded); }
  PANO_INLINE Quad staged() const { return loaded[0]; }
};

// The right operand. A thread stages one or two quads of one column.
template <int N>
struct Columns {
  static const int kQuads = (N + 3) / 4, kSlots = 4 * kQuads * kColumnGroups;
  DepthStream stream;
  Quad loaded[kQuads];

  static PANO_INLINE int column() { return threadIdx.x % kSlots; }
  static PANO_INLINE int first_depth() { return threadIdx.x / kSlots * 4 * kQuads; }

  // `values` is the start of the thread's column.
  PANO_INLINE Columns(const float* values, Index step, int depth, bool exists)
      : stream(values, int(step), first_depth(), depth, exists), loaded() {}

  PANO_INLINE void fetch() { stream.fetch(loaded); }
  PANO_INLINE float value(int i) const { return loaded[i / 4].lane[i % 4]; }

  PANO_INLINE void put(GemmStage<N>& stage, float mean = 0, float scale = 1) const {
    if (kSlots > kColumnGroups * N && column() >= kColumnGroups * N) return;
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i)
      stage.weights[first_depth() + i][column()] = (value(i) - mean) * scale;
  }

  // The mean of term(value) over the whole column. All threads call it, and it has two barriers.
  template <class Term>
  PANO_INLINE float average(int depth, float (&partials)[kThreads], Term term) const {
    Columns ahead = *this;
    float sum = 0;
#pragma unroll 2
    while (ahead.stream.remaining > 0) {
      const int count = ahead.stream.remaining;
      ahead.fetch();
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i) sum += i < count ? term(ahead.value(i)) : 0;
    }
    partials[threadIdx.x] = sum;
    __syncthreads();
    sum = 0;
#pragma unroll
    for (int i = 0; i < kThreads; i += kSlots) sum += partials[i + column()];
    __syncthreads();
    return sum / depth;
  }
};

// Pixels as the right operand, after a LayerNorm without weights.
template <int N>
struct StandardizedColumns {
  Columns<N> columns;
  float mean, scale;

  // A negative epsilon leaves them as they are. The variance takes a second pass, since a mean of
  // squares would cancel.
  PANO_INLINE StandardizedColumns(const Columns<N>& pixels, int channels, float epsilon,
                                  float (&partials)[kThreads])
      : columns(pixels), mean(0), scale(1) {
    if (epsilon < 0) return;
    const float centre = mean = pixels.average(channels, partials, [](float x) { return x; });
    const float variance =
        pixels.average(channels, partials, [=](float x) { return (x - centre) * (x - centre); });
    scale = 1 / sqrtf(variance + epsilon);
  }

  PANO_INLINE void fetch() { columns.fetch(); }
  PANO_INLINE float value(int i) const { return (columns.value(i) - mean) * scale; }
  PANO_INLINE void put(GemmStage<N>& stage) const { columns.put(stage, mean, scale); }
};

PANO_INLINE const float* floats_at(const View& view, Index entry, int channel, int y, int x) {
  return static_cast<const float*>(view.data) + view.at(entry, channel, y, x);
}

}  // namespace cuda
}  // namespace pano
