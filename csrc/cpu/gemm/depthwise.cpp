// A register tile is kOutputs pixels of one vector of channels, and each input is loaded once for
// all the taps that read it.
#include "cpu/gemm/depthwise.h"

#include "common/bilinear.h"

namespace pano::cpu::PANO_ISA {

namespace {

constexpr int kOutputs = 8;

// `count` outputs from column x on, a dilation apart. A Width of 0 serves any kernel and stride,
// with adjacent outputs.
template <int Width, int Stride>
void tile(const DeformGeometry& g, const Depthwise& filter, const InputRows& source, int x,
          int count, Range channels, Block target) {
  constexpr int kInputs = Width ? (kOutputs - 1) * Stride + Width : kOutputs;
  const int left = x * g.stride_w - g.padding_w, spacing = Width ? g.dilation_w : g.stride_w;
  const int height = g.kernel_h, columns = Width ? 1 : g.kernel_w;
  const int needed = Width ? (count - 1) * Stride + Width : count;
  const Index step = source.step * spacing, row = filter.row;
  const float* const bounds = bounds_of(filter.activation);
  const auto run = [&](int c, auto read) __attribute__((always_inline)) {
    const float* weights = filter.weights + channels.first + c;
    Vec sums[kOutputs];
#pragma GCC unroll 8
    for (int p = 0; p < kOutputs; ++p) sums[p] = load(weights + g.taps() * row);
    for (int i = 0; i < height; ++i) {
      for (int column = 0; source.rows[i] && column < columns; ++column) {
        constexpr int kTaps = Width ? Width : 1;
        Vec taps[kTaps];
#pragma GCC unroll 7
        for (int j = 0; j < kTaps; ++j)
          taps[j] = load(weights + (i * g.kernel_w + column + j) * row);
        const float* line = source.rows[i] + c;
#pragma GCC unroll 21
        for (int k = 0; k < kInputs; ++k) {
          Vec value = read(line, left + column * g.dilation_w, k);
          keep_in_register(value);
#pragma GCC unroll 7
          for (int j = 0; j < kTaps; ++j) {
            if (k >= j && (k - j) % Stride == 0 && (k - j) / Stride < kOutputs)
              sums[(k - j) / Stride] += taps[j] * value;
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int p = 0; p < kOutputs; ++p) {
      if (bounds) sums[p] = clamp(sums[p], splat(bounds[0]), splat(bounds[1]));
      if (p < count) store(target.data + p * target.row + c, sums[p]);
    }
  };
  const int right = left + (kInputs - 1) * spacing + (columns - 1) * g.dilation_w;
  int c = 0;
  if (count == kOutputs && left >= 0 && right < g.width) {
    for (; c + kLanes <= channels.count; c += kLanes) {
      run(c, [&](const float* line, int first, int k) {
        return load(line + (first - source.first_x) * source.step + k * step);
      });
    }
  } else if (Width && !g.wrap && Single::in_range(left + Width / 2 * spacing, g.width)) {
    // At an edge, what lies outside reads a pixel inside, and is masked.
    Index offsets[kInputs];
    IntVec masks[kInputs];
    for (int k = 0; k < kInputs; ++k) {
      const bool inside = k < needed && Single::in_range(left + k * spacing, g.width);
      offsets[k] = (left + (inside ? k : Width / 2) * spacing - source.first_x) * source.step;
      masks[k] = IntVec{} - inside;
    }
    for (; c + kLanes <= channels.count; c += kLanes)
      run(c, [&](const float* line, int, int k) { return Vec(load<IntVec>(line + offsets[k]) & masks[k]); });
  }
  for (; c < channels.count; c += kLanes) {
    const int lanes = channels.count - c;
    run(c, [&](const float* line, int first, int k) {
      int at = first + k * spacing;
      if (__builtin_expect(!Single::in_range(at, g.width) || k >= needed, 0)) {
        if (!g.wrap) return Vec{};
        at = Single::modulo(at, g.width);
      }
      return load_some(line + (at - source.first_x) * source.step, lanes);
    });
  }
}

}  // namespace

void depthwise_row(const DeformGeometry& g, const Depthwise& filter, const InputRows& source,
                   Range columns, Range channels, Block target) {
  const int width = g.kernel_w, stride = g.stride_w, dilation = g.dilation_w;
  const bool odd = width == 3 || width == 5 || width == 7;
  const bool spaced = dilation == 1 ? stride <= 2 : stride == 1 && columns.count >= 6 * dilation;
  constexpr decltype(&tile<0, 1>) kTiles[3][2] = {
      {tile<3, 1>, tile<3, 2>}, {tile<5, 1>, tile<5, 2>}, {tile<7, 1>, tile<7, 2>}};
  const auto run = odd && spaced ? kTiles[width / 2 - 1][stride - 1] : tile<0, 1>;
  const int spacing = odd && spaced ? dilation : 1;
  for (int first = 0; first < columns.count; first += kOutputs * spacing) {
    for (int p = first; p < std::min(first + spacing, columns.count); ++p) {
      run(g, filter, source, columns.first + p,
          std::min(kOutputs, blocks_of(columns.count - p, spacing)), channels,
          {target.at(p, 0), target.row * spacing, 1});
    }
  }
  if (!bounds_of(filter.activation)) activate(filter.activation, target, columns.count, channels);
}

}  // namespace pano::cpu::PANO_ISA
