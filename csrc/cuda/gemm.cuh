// A block's float32 GEMM, whose left operand is computed as it goes: 64 pixels by 16 N columns.
//
// A thread accumulates 4 pixels by N columns in registers. Each step stages a depth of 16 in shared
// memory, to which a thread brings four depths of one pixel, and costs one barrier.
#pragma once

#include "cuda/device.cuh"

namespace pano {
namespace cuda {

const int kGemmPixels = 64, kGemmDepth = 16, kColumnGroups = 16;

// A thread's columns, in a block of 64 outputs or of 128.
const int kNarrowColumns = 4, kWideColumns = 8;

// What a thread stages.
PANO_INLINE int staged_pixel() { return threadIdx.x / 4; }
PANO_INLINE int staged_depth() { return threadIdx.x % 4 * 4; }

// What it accumulates. Lanes share operands in pairs, which halves the cycles of a 16-byte load
// from shared memory.
PANO_INLINE int first_own_pixel() { return threadIdx.x / 2 % 16 * 4; }
PANO_INLINE int column_group() { return threadIdx.x / 32 * 2 + threadIdx.x % 2; }

// A thread's share of one step of a row-major matrix of weights, on its way to shared memory.
template <int N>
struct WeightTile {
  static const int kQuadsAcross = kColumnGroups * N / 4, kQuads = kGemmDepth * kQuadsAcross;
  static const int kRounds = (kQuads + kThreads - 1) / kThreads;
  Quad quads[kRounds];

  static PANO_INLINE bool has(int round) {
    return (round + 1) * kThreads <= kQuads || round * kThreads + int(threadIdx.x) < kQuads;
  }

  // Plain loads, which on Pascal leave the read-only cache to the gathers.
  template <int Pitch>
  PANO_INLINE void fetch(const float* first) {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const unsigned quad = has(i) ? i * kThreads + threadIdx.x : 0;
      const unsigned skipped = quad / kQuadsAcross * (Pitch / 4 - kQuadsAcross);
      quads[i] = reinterpret_cast<const Quad*>(first)[quad + skipped];
    }
  }
};

template <int N>
struct alignas(16) GemmStage {
  float pixels[kGemmDepth][kGemmPixels + 8];
  float weights[kGemmDepth][kColumnGroups * N];

  // With the padding, this order keeps `put` free of bank conflicts.
  static PANO_INLINE int row(int depth) { return depth % 4 * 4 + depth / 4; }

  PANO_INLINE void put(const Quad& depths) {
#pragma unroll
    for (int i = 0; i < 4; ++i) pixels[4 * i + threadIdx.x % 4][staged_pixel()] = depths.lane[i];
  }

  // One depth of the thread's own four pixels.
  PANO_INLINE void put_own(int depth, const Quad& values) {
    *reinterpret_cast<Quad*>(&pixels[row(depth)][first_own_pixel()]) = values;
  }

  PANO_INLINE void put(const WeightTile<N>& tile) {
#pragma unroll
    for (int i = 0; i < tile.kRounds; ++i) {
      if (tile.has(i)) reinterpret_cast<Quad*>(weights)[i * kThreads + threadIdx.x] = tile.quads[i];
    }
  }
};

// The right operand, from packed weights. One step past the last must be readable.
template <int N, int Pitch>
struct PackedWeights {
  const float* next;
  WeightTile<N> tile;

  PANO_INLINE void fetch() {
    tile.template fetch<Pitch>(next);
    next += kGemmDepth * Pitch;
  }
  PANO_INLINE void put(GemmStage<N>& stage) const { stage.put(tile); }
};

PANO_INLINE int gemm_steps(int depth) { return (depth + kGemmDepth - 1) / kGemmDepth; }

// Results in shared memory, for threads other than their owners.
template <int N>
struct alignas(16) GemmResults {
  float values[kColumnGroups * N][kGemmPixels + 4];
};

template <int N>
struct Accumulator {
  // A thread's columns are runs of 4 that lie 64 apart, and then a run of the rest.
  static const int kQuads = N / 4, kRest = N % 4;
  Quad columns[N];  // over its four pixels

  static PANO_INLINE int column(int j) {
    return j / 4 * 4 * kColumnGroups + column_group() * (j / 4 < kQuads ? 4 : kRest) + j % 4;
  }

  static PANO_INLINE void read_own(const float* row, float* values) {
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const Quad quad = *reinterpret_cast<const Quad*>(row + column(4 * q));
#pragma unroll
      for (int j = 0; j < 4; ++j) values[4 * q + j] = quad.lane[j];
    }
    const int width = kRest == 2 ? 2 : 1;
#pragma unroll
    for (int j = 4 * kQuads; j < N; j += width) {
      const Pack<float, width> rest = *reinterpret_cast<const Pack<float, width>*>(row + column(j));
#pragma unroll
      for (int i = 0; i < width; ++i) values[j + i] = rest.lane[i];
    }
  }

  // With the same start for every column.
  PANO_INLINE explicit Accumulator(const Quad& start) {
#pragma unroll
    for (int j = 0; j < N; ++j) columns[j] = start;
  }

  // From an unpadded bias, which may be null, for the columns from `first` on.
  PANO_INLINE Accumulator(const float* bias, int first, int end) {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const float value = optional(bias, first + column(j), end, 0);
      columns[j] = {{value, value, value, value}};
    }
  }

  PANO_INLINE explicit Accumulator(const float* bias) {
    float values[N];
    read_own(bias, values);
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) columns[i / 4].lane[i % 4] = values[i / 4];
  }

  PANO_INLINE void add_outer_product(const Quad& left, const float* right) {
#pragma unroll
    for (int j = 0; j < N; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) columns[j].lane[i] += left.lane[i] * right[j];
    }
  }

  PANO_INLINE void add(const GemmStage<N>& stage) {
#pragma unroll
    for (int k = 0; k < kGemmDepth; ++k) {
      const Quad left =
          *reinterpret_cast<const Quad*>(&stage.pixels[stage.row(k)][first_own_pixel()]);
      float right[N];
      read_own(stage.weights[k], right);
      add_outer_product(left, right);
    }
  }

  // Adds `steps` steps. Each operand's fetch() starts the loads of the next, which the FMAs then
  // hide; left.staged() gives its values, and right.put() stages its own. One step past the last is
  // fetched. Ends with a barrier.
  template <class Left, class Right>
  PANO_INLINE void add_steps(Left left, Right right, int steps, GemmStage<N> (&stages)[2]) {
    left.fetch();
    right.fetch();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      GemmStage<N>& stage = stages[step % 2];
      stage.put(left.staged());
      right.put(stage);
      __syncthreads();
      left.fetch();
      right.fetch();
      add(stage);
    }
    __syncthreads();
  }

  template <int Pitch, class Source>
  PANO_INLINE void run(Source source, const float* weights, int steps, GemmStage<N> (&stages)[2]) {
    add_steps(source, PackedWeights<N, Pitch>{weights, {}}, steps, stages);
  }

  // Ends with a barrier.
  PANO_INLINE void share(GemmResults<N>& results) const {
#pragma unroll
    for (int j = 0; j < N; ++j)
      *reinterpret_cast<Quad*>(&results.values[column(j)][first_own_pixel()]) = columns[j];
    __syncthreads();
  }
};

}  // namespace cuda
}  // namespace pano
