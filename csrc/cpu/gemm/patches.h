// im2col, for as many pixels as stay in the cache.
#pragma once

#include "common/bilinear.h"
#include "cpu/core/copy.h"
#include "cpu/core/runtime.h"

namespace pano::cpu::PANO_ISA {

// Copies `count` floats, and may spoil up to a vector past them in `target`.
PANO_INLINE void copy_run(float* target, const float* source, int count) {
  int c = 0;
  for (; c + kLanes <= count; c += kLanes) store(target + c, load(source + c));
  if (c < count) store(target + c, load_some(source + c, count - c));
}

template <int Vectors>
void copy_vectors(float* target, Index target_step, const float* source, Index step, int runs) {
  for (; runs > 0; --runs, target += target_step, source += step) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) store(target + j * kLanes, load(source + j * kLanes));
  }
}

constexpr int kMostVectors = 4;

// Copies whole vectors of each run.
inline void copy_runs(int vectors, float* target, Index target_step, const float* source,
                      Index step, int runs) {
  constexpr decltype(&copy_vectors<1>) kCopies[kMostVectors] = {copy_vectors<1>, copy_vectors<2>,
                                                                copy_vectors<3>, copy_vectors<4>};
  kCopies[vectors - 1](target, target_step, source, step, runs);
}

// `count` channels of every `stride`th pixel from `column` on, of a row that is null for padding.
inline void gather_tap(Block target, const float* line, Index step, int column, int stride,
                       int width, int pixels, int count, Vec padding) {
  // Short runs are copied in whole vectors, while those end before the row's last pixel does.
  const int vectors = blocks_of(count, kLanes);
  const int end =
      step && vectors <= kMostVectors ? width - blocks_of(vectors * kLanes - count, step) : 0;
  for (int p = 0; p < pixels; ++p, column += stride, target.data += target.row) {
    if (line && column >= 0 && column < end) {
      const int more = std::min(pixels - p - 1, (end - 1 - column) / stride);
      copy_runs(vectors, target.data, target.row, line + column * step, stride * step, more + 1);
      p += more, column += more * stride, target.data += more * target.row;
    } else if (line && ScalarLanes::in_range(column, width)) {
      copy_run(target.data, line + column * step, count);
    } else {
      for (int k = 0; k < count; k += kLanes) store(target.data + k, padding);
    }
  }
}

// Gathers `depths` of the patches of `pixels` outputs from (y, x) on. Depth runs over kernel rows,
// then columns, then channels.
inline void gather_patches(const DeformGeometry& g, const View& input, Index entry, int y, int x,
                           int pixels, Range depths, Block left, Vec padding) {
  const int row_depth = g.kernel_w * g.channels;
  const Index step = input.stride[3];
  const bool adjoining = g.dilation_w == 1 && step == g.channels;
  for (int i = depths.first / row_depth; i * row_depth < depths.end(); ++i) {
    const int from = std::max(depths.first - i * row_depth, 0);
    const int to = std::min(depths.end() - i * row_depth, row_depth);
    const int row = y * g.stride_h + i * g.dilation_h - g.padding_h;
    const float* line =
        ScalarLanes::in_range(row, g.height) ? pixels_of(input, entry, row, 0).data : nullptr;
    const int first_tap = from / g.channels, last_tap = (to - 1) / g.channels;
    if (!adjoining && !g.wrap) {
      for (int j = first_tap, c = from - j * g.channels; j <= last_tap; ++j, c = 0) {
        const int count = std::min(g.channels, to - j * g.channels) - c;
        const int column = x * g.stride_w - g.padding_w + j * g.dilation_w;
        const Block target = left.from(0, i * row_depth + j * g.channels + c - depths.first);
        gather_tap(target, line ? line + c : nullptr, step, column, g.stride_w, g.width, pixels,
                   count, padding);
      }
      continue;
    }
    // A short run, as in a stem, is copied in whole vectors while those stay inside the row.
    const int vectors = blocks_of(to - from, kLanes),
              spanned = blocks_of(from + vectors * kLanes, g.channels);
    for (int p = 0; p < pixels; ++p) {
      float* target = left.at(p, i * row_depth + from - depths.first);
      const int column = (x + p) * g.stride_w - g.padding_w;
      if (line && adjoining && vectors <= kMostVectors && column >= 0 &&
          column + spanned <= g.width) {
        const int count = std::min(pixels - p, (g.width - spanned - column) / g.stride_w + 1);
        copy_runs(vectors, target, left.row, line + column * step + from, g.stride_w * step, count);
        p += count - 1;
        continue;
      }
      if (line && adjoining && column + first_tap >= 0 && column + last_tap < g.width) {
        copy_run(target, line + column * step + from, to - from);
        continue;
      }
      for (int j = first_tap, c = from - j * g.channels; j <= last_tap; ++j, c = 0) {
        const int count = std::min(g.channels, to - j * g.channels) - c;
        const int place = column + j * g.dilation_w,
                  at = g.wrap ? ScalarLanes::modulo(place, g.width) : place;
        if (line && ScalarLanes::in_range(at, g.width)) {
          copy_run(target, line + at * step + c, count);
        } else {
          for (int k = 0; k < count; k += kLanes) store(target + k, padding);
        }
        target += count;
      }
    }
  }
}

}  // namespace pano::cpu::PANO_ISA
