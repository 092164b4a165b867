// A block's float32 GEMM, whose left operand is computed as it goes: 64 pixels by 16 N columns.
//
// A thread accumulates 4 pixels by N columns in registers. Each step stages a depth of 16 in shared
// memory, to which a thread brings four depths of one pixel, and costs one barrier.
#pragma once

#include "cuda/device.cuh"

namespace pano {
namespace cuda {

const int kGemmPixels = 64, kGemmDepth = 16, kColumnGroups = 16;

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
    if (kRest == 0) return;
    typedef Pack<float, kRest == 0 ? 1 : kRest> Rest;
    const Rest rest = *reinterpret_cast<const Rest*>(row + column(4 * kQuads));
#pragma unroll
    for (int j = 4 * kQuads; j < N; ++j) values[j] = rest.lane[j % 4];
  }

  PANO_INLINE explicit Accumulator(const float* bias) {
    float values[N];
    read_own(bias, values);
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) columns[i / 4].lane[i % 4] = values[i / 4];
  }

  PANO_INLINE void add(const GemmStage<N>& stage) {
#pragma unroll
    for (int k = 0; k < kGemmDepth; ++k) {
      const Quad left =
          *reinterpret_cast<const Quad*>(&stage.pixels[stage.row(k)][first_own_pixel()]);
      float right[N];
      read_own(stage.weights[k], right);
#pragma unroll
      for (int j = 0; j < N; ++j) {
#pragma unroll
        for (int i = 0; i < 4; ++i) columns[j].lane[i] += left.lane[i] * right[j];
      }
    }
  }

  // Adds `steps` steps. source.fetch() starts the loads of the next, which the FMAs then hide, and
  // source.staged() gives its values. One step past the last is fetched, and so must be readable.
  // Ends with a barrier.
  template <int Pitch, class Source>
  PANO_INLINE void run(Source source, const float* weights, int steps, GemmStage<N> (&stages)[2]) {
    WeightTile<N> tile;
    source.fetch();
    tile.template fetch<Pitch>(weights);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      GemmStage<N>& stage = stages[step % 2];
      stage.put(source.staged());
      stage.put(tile);
      __syncthreads();
      source.fetch();
      tile.template fetch<Pitch>(weights += kGemmDepth * Pitch);
      add(stage);
    }
    __syncthreads();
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
