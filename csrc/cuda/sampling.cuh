// Bilinear samples at deformable offsets: from global memory, or from a window in shared memory.
#pragma once

#include "common/bilinear.h"
#include "common/deform.h"
#include "cuda/device.cuh"

namespace pano {
namespace cuda {

// Where a sample at an offset from (row, column) reads.
struct Located {
  Pack<int, 4> corners;  // pixel indices, or -1 outside the image
  float fraction_y, fraction_x;

  PANO_INLINE Located(const DeformGeometry& g, int row, int column, float offset_y,
                      float offset_x) {
    const Neighbours<ScalarLanes> y = neighbours<ScalarLanes>(row, offset_y, g.height, false);
    const Neighbours<ScalarLanes> x = neighbours<ScalarLanes>(column, offset_x, g.width, g.wrap);
    corners.lane[0] = y.low_inside && x.low_inside ? y.low * g.width + x.low : -1;
    corners.lane[1] = y.low_inside && x.high_inside ? y.low * g.width + x.high : -1;
    corners.lane[2] = y.high_inside && x.low_inside ? y.high * g.width + x.low : -1;
    corners.lane[3] = y.high_inside && x.high_inside ? y.high * g.width + x.high : -1;
    fraction_y = y.fraction, fraction_x = x.fraction;
  }
};

// The column that stands at `x`, across the seam if the image wraps, or -1 in the padding.
PANO_INLINE int column_at(const DeformGeometry& g, int x) {
  return g.wrap ? ScalarLanes::modulo(x, g.width) : ScalarLanes::in_range(x, g.width) ? x : -1;
}

// A pixel's index, or -1 in the padding. `column` is from column_at.
PANO_INLINE int pixel_at(const DeformGeometry& g, int y, int column) {
  return ScalarLanes::in_range(y, g.height) && column >= 0 ? y * g.width + column : -1;
}

// Zeros for pixel -1.
template <int N, class T>
PANO_INLINE Pack<T, N> load_pixel(const T* first, int pixel_step, int pixel) {
  return load_pack<N>(first + Index(pixel) * pixel_step, pixel >= 0);
}

template <int N, class T>
PANO_INLINE void gather_corners(const T* first, int pixel_step, const Pack<int, 4>& corners,
                                Pack<T, N>* values) {
#pragma unroll
  for (int c = 0; c < 4; ++c) values[c] = load_pixel<N>(first, pixel_step, corners.lane[c]);
}

template <int N, class T>
PANO_INLINE Pack<float, N> blend(const Pack<T, N>* corners, const float* weights) {
  Pack<float, N> result = {};
#pragma unroll
  for (int c = 0; c < 4; ++c) {
#pragma unroll
    for (int i = 0; i < N; ++i) result.lane[i] += to_float(corners[c].lane[i]) * weights[c];
  }
  return result;
}

// Planes of the input under a tile of Height x Width pixels and its halo, for shared memory.
//
// In DMLP every channel has its own offset, so no two threads' gathers need share a sector. Whole
// rows of a window coalesce, and only a sample that leaves it goes to global memory.
template <int Planes, int Height, int Width, int HaloY, int HaloX>
struct Window {
  static const int kPlanes = Planes, kHeight = Height, kWidth = Width;
  static const int kHaloY = HaloY, kHaloX = HaloX;
  static const int kRows = Height + 2 * HaloY, kColumns = Width + 2 * HaloX;
  float cells[Planes][kRows * kColumns + 2];  // Planes that lie 4 apart start 8 banks apart.

  // The masked sample for pixel (y, x) of the tile that starts at (top, left) in the input.
  // `source` is the plane's first value in global memory.
  template <class T>
  PANO_INLINE float sample(const DeformGeometry& g, int plane, const T* source, int pixel_step,
                           int top, int left, int y, int x, float offset_y, float offset_x,
                           float mask) const {
    const float whole_y = floorf(offset_y), whole_x = floorf(offset_x);
    const float row = whole_y + (y + HaloY), column = whole_x + (x + HaloX);
    float weights[4];
    if (row >= 0 && row < kRows - 1 && column >= 0 && column < kColumns - 1) {
      const float* cell = cells[plane] + int(row * kColumns + column);
      const Pack<float, 1> corners[] = {
          {{cell[0]}}, {{cell[1]}}, {{cell[kColumns]}}, {{cell[kColumns + 1]}}};
      corner_weights(offset_y - whole_y, offset_x - whole_x, mask, weights);
      return blend(corners, weights).lane[0];
    }
    const Located at(g, top + y, left + x, offset_y, offset_x);
    Pack<T, 1> corners[4];
    gather_corners(source, pixel_step, at.corners, corners);
    corner_weights(at.fraction_y, at.fraction_x, mask, weights);
    return blend(corners, weights).lane[0];
  }
};

// One plane of a planar input. A warp loads 32 columns of a row, aligned even in half precision.
struct PlanarWindow : Window<1, 16, 64, 8, 16> {
  template <class T>
  PANO_INLINE void fill(const DeformGeometry& g, const T* plane, int top, int left) {
#pragma unroll
    for (int first = 0; first < kColumns; first += 32) {
      const int x = first + threadIdx.x % 32, column = column_at(g, left - kHaloX + x);
#pragma unroll
      for (int above = 0; above < kRows; above += kThreads / 32) {
        const int y = above + threadIdx.x / 32, pixel = pixel_at(g, top - kHaloY + y, column);
        cells[0][y * kColumns + x] = to_float(load_pixel<1>(plane, 1, pixel).lane[0]);
      }
    }
  }
};

// Sixteen planes of a channels-last input, which fill a sector even in half precision.
struct InterleavedWindow : Window<16, 8, 8, 4, 4> {
  // `planes` is how many channels lie from `first` on: a multiple of 4. The others become zero.
  template <class T>
  PANO_INLINE void fill(const DeformGeometry& g, const T* first, int pixel_step, int planes,
                        int top, int left) {
    const int plane = threadIdx.x % 4 * 4, x = threadIdx.x / 4 % kColumns;
    const int column = plane < planes ? column_at(g, left - kHaloX + x) : -1;
#pragma unroll
    for (int above = 0; above < kRows; above += kThreads / 4 / kColumns) {
      const int y = above + threadIdx.x / 4 / kColumns;
      const Quad values = to_floats(
          load_pixel<4>(first + plane, pixel_step, pixel_at(g, top - kHaloY + y, column)));
#pragma unroll
      for (int i = 0; i < 4; ++i) cells[plane + i][y * kColumns + x] = values.lane[i];
    }
  }
};

}  // namespace cuda
}  // namespace pano
