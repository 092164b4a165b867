// Activations, the residual and the store that end a fused layer.
#pragma once

#include "common/epilogue.h"
#include "cuda/gemm.cuh"

namespace pano {
namespace cuda {

// Unlike fminf and fmaxf, this keeps a NaN.
PANO_INLINE float clamp(float x, float low, float high) {
  const float raised = x < low ? low : x;
  return raised > high ? high : raised;
}

PANO_INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
PANO_INLINE float hardsigmoid(float x) { return clamp(x * (1 / 6.0f) + 0.5f, 0, 1); }

PANO_INLINE float mish(float x) {
  const float power = __expf(fminf(x, 20)), excess = power * (power + 2);
  return x * __fdividef(excess, excess + 2);
}

template <class Function>
PANO_INLINE void map_lanes(Quad& values, Function function) {
#pragma unroll
  for (int i = 0; i < 4; ++i) values.lane[i] = function(values.lane[i]);
}

// Lane i holds channel min(channel + i, last).
PANO_INLINE void activate(const Activation& activation, Quad& values, int channel, int last) {
  const float* parameters = activation.parameters;
  switch (activation.kind) {
    case kRelu:
      return map_lanes(values, [](float x) { return x < 0 ? 0 : x; });
    case kPrelu:
      return map_lanes(values, [&](float x) {
        const float slope = parameters[min(channel++, last)];
        return x < 0 ? x * slope : x;
      });
    case kClamp:
      return map_lanes(values, [&](float x) { return clamp(x, parameters[0], parameters[1]); });
    case kGelu:
      return map_lanes(values, [](float x) { return 0.5f * x * (1 + erff(x * 0.707106781f)); });
    case kGeluTanh:
      return map_lanes(
          values, [](float x) { return x * sigmoid(x * (1.595769122f + 0.07135481627f * x * x)); });
    case kSilu:
      return map_lanes(values, [](float x) { return x * sigmoid(x); });
    case kHardswish:
      return map_lanes(values, [](float x) { return x * hardsigmoid(x); });
    case kSigmoid:
      return map_lanes(values, [](float x) { return sigmoid(x); });
    case kHardsigmoid:
      return map_lanes(values, [](float x) { return hardsigmoid(x); });
    case kTanh:
      return map_lanes(values, [](float x) { return tanhf(x); });
    case kElu:
      return map_lanes(values, [&](float x) { return x < 0 ? parameters[0] * expm1f(x) : x; });
    case kMish:
      return map_lanes(values, [](float x) { return mish(x); });
  }
}

// Up to four values of a tensor, which move as one vector where they are adjacent and aligned.
template <class T>
struct StridedQuad {
  T* first;
  Index step;
  int count;

  PANO_INLINE bool is_vector() const {
    return step == 1 && count >= 4 && address_of(first) % sizeof(Pack<T, 4>) == 0;
  }

  PANO_INLINE Quad load() const {
    Pack<T, 4> pack = {};
    if (is_vector()) {
      pack = *reinterpret_cast<const Pack<T, 4>*>(first);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < count) pack.lane[i] = first[i * step];
      }
    }
    return to_floats(pack);
  }

  PANO_INLINE void store(const Quad& values) const {
    Pack<T, 4> pack;
#pragma unroll
    for (int i = 0; i < 4; ++i) from_float(&pack.lane[i], values.lane[i]);
    if (is_vector()) {
      *reinterpret_cast<Pack<T, 4>*>(first) = pack;
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < count) first[i * step] = pack.lane[i];
      }
    }
  }
};

// A block's part of the output: 64 pixels in rows of `Width`, and channels from `channel` on.
template <int Width>
struct OutputTile {
  static const int kWidth = Width, kHeight = kGemmPixels / Width;
  Index entry;
  int channel, y, x;

  // A thread takes four values along the output's inner axis, so either format coalesces.
  template <class T, int N>
  PANO_INLINE void finish(const Epilogue& e, const GemmResults<N>& results, int channels,
                          int height, int width) const {
    const bool planar = pixels_inner(e.output);
    const int pixel = planar ? threadIdx.x % 16 * 4 : staged_pixel();
    const int row = y + pixel / Width, column = x + pixel % Width;
    if (row >= height || column >= width) return;
    const int first = channel + (planar ? threadIdx.x / 16 : staged_depth());
    Index output = e.output.at(entry, first, row, column);
    Index residual = e.residual.at(entry, first, row, column);
#pragma unroll 1
    for (int c = first; c < min(channels, channel + kColumnGroups * N); c += 16) {
      const auto quad_of = [&](const View& view, Index index) {
        const StridedQuad<T> quad = {static_cast<T*>(view.data) + index,
                                     planar ? view.stride[3] : view.stride[1],
                                     planar ? width - column : channels - c};
        return quad;
      };
      Quad values, added = {};
      if (e.residual.data) added = quad_of(e.residual, residual).load();
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values.lane[i] = results.values[c - channel + i * !planar][pixel + i * planar];
      // A loop, so that the activations' code exists once.
#pragma unroll 1
      for (int pass = 0;; ++pass) {
        activate(pass ? e.after : e.before, values, c, planar ? c : channels - 1);
        if (pass) break;
#pragma unroll
        for (int i = 0; i < 4; ++i) values.lane[i] += added.lane[i];
      }
      quad_of(e.output, output).store(values);
      output += 16 * e.output.stride[1], residual += 16 * e.residual.stride[1];
    }
  }
};

// Of a dense feature map that is taken as one long row.
typedef OutputTile<kGemmPixels> FlatTile;

// Blocks that share a tile's pixels are neighbours, and so find them in the L2 cache.
struct TileGrid {
  unsigned output_blocks, tiles_across, tiles_down;

  // This block's, where a thread has N outputs.
  template <class Tile, int N>
  PANO_INLINE Tile tile() const {
    const unsigned index = blockIdx.x / output_blocks, row = index / tiles_across;
    const Tile result = {row / tiles_down, int(blockIdx.x % output_blocks) * kColumnGroups * N,
                         int(row % tiles_down) * Tile::kHeight,
                         int(index % tiles_across) * Tile::kWidth};
    return result;
  }
};

// With one block of outputs. For the host.
template <class Tile>
TileGrid tile_grid(int height, int width) {
  const TileGrid grid = {1, unsigned(width - 1) / Tile::kWidth + 1,
                         unsigned(height - 1) / Tile::kHeight + 1};
  return grid;
}

}  // namespace cuda
}  // namespace pano
