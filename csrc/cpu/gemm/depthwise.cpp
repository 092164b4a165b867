// A register tile is kOutputs pixels of one vector of channels, and each input is loaded once for
// all the taps that read it. Narrow groups repeat that for each of a group's input channels.
#include "cpu/gemm/depthwise.h"

#include "common/bilinear.h"

namespace pano::cpu::PANO_ISA {

namespace {

constexpr int kOutputs = 8;

template <int Group, int Member>
struct Spread {
  static constexpr int source(int lane) { return lane / Group * Group + Member; }
};

// Calls visit(fetch) for each input channel of a group. fetch(pixel) gives that channel to
// every lane of the vector that starts at channel `c`.
template <int Group, class Visit, int... Member>
PANO_INLINE void for_each_member(int c, Visit visit, std::integer_sequence<int, Member...>) {
  if constexpr (Group >= kLanes) {
    for (int member = 0; member < Group; ++member)
      visit([at = c / Group * Group + member](const float* pixel) { return splat(pixel[at]); });
  } else {
    (visit([c](const float* pixel) {
       return shuffle<Spread<Group, Member>>(load(pixel + c), Vec{});
     }),
     ...);
  }
}

// `count` outputs from column x on, a dilation apart. A Width of 0 serves any kernel and stride,
// with adjacent outputs.
template <int Group, int Width, int Stride>
__attribute__((flatten)) void tile(const DeformGeometry& g, const Depthwise& filter,
                                   const InputRows& source, int x, int count, Range channels,
                                   Block target) {
  constexpr int kInputs = Width ? (kOutputs - 1) * Stride + Width : kOutputs,
                kTaps = Width ? Width : 1;
  const int left = x * g.stride_w - g.padding_w, spacing = Width ? g.dilation_w : g.stride_w;
  const int height = g.kernel_h, columns = Width ? 1 : g.kernel_w;
  const int needed = Width ? (count - 1) * Stride + Width : count;
  const Index step = source.step * spacing, row = kNarrowestPanel,
              panel = (g.taps() * Group + 1) * row;
  const int width = Width ? Width : g.kernel_w, dilation = g.dilation_w, first_x = source.first_x;
  const Index pixel_step = source.step;
  const float* const bounds = bounds_of(filter.activation);
  const auto run = [&](int c, auto read) {
    const float* weights =
        filter.weights + (channels.first + c) / row * panel + (channels.first + c) % row;
    Vec sums[kOutputs];
#pragma GCC unroll 8
    for (int p = 0; p < kOutputs; ++p) sums[p] = load(weights + g.taps() * Group * row);
    for (int i = 0; i < height; ++i) {
      const float* const line = source.rows[i];
      for (int column = 0; line && column < columns; ++column) {
        const float* taps = weights + (i * Group * width + column) * row;
        const int first = left + column * dilation;
        const auto add = [&](auto fetch) {
          Vec tap[kTaps];
#pragma GCC unroll 7
          for (int j = 0; j < kTaps; ++j) tap[j] = load(taps + j * row);
#pragma GCC unroll 21
          for (int k = 0; k < kInputs; ++k) {
            Vec value = read(line, first, k, fetch);
            keep_in_register(value);
#pragma GCC unroll 7
            for (int j = 0; j < kTaps; ++j) {
              if (k >= j && (k - j) % Stride == 0 && (k - j) / Stride < kOutputs)
                sums[(k - j) / Stride] += tap[j] * value;
            }
          }
          taps += width * row;
          if (Group > 1) compiler_barrier();  // Sharing loads between members would spill the sums.
        };
        for_each_member<Group>(c, add, std::make_integer_sequence<int, Group>());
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
      run(c, [&](const float* line, int first, int k, auto fetch) {
        return fetch(line + (first - first_x) * pixel_step + k * step);
      });
    }
  } else if (Width && !g.wrap && ScalarLanes::in_range(left + Width / 2 * spacing, g.width)) {
    // At an edge, what lies outside reads a pixel inside, and is masked.
    Index offsets[kInputs];
    IntVec masks[kInputs];
    for (int k = 0; k < kInputs; ++k) {
      const bool inside = k < needed && ScalarLanes::in_range(left + k * spacing, g.width);
      offsets[k] = (left + (inside ? k : Width / 2) * spacing - source.first_x) * source.step;
      masks[k] = IntVec{} - inside;
    }
    for (; c + kLanes <= channels.count; c += kLanes) {
      run(c, [&](const float* line, int, int k, auto fetch) {
        return Vec(IntVec(fetch(line + offsets[k])) & masks[k]);
      });
    }
  }
  for (; c < channels.count; c += kLanes) {
    run(c, [&](const float* line, int first, int k, auto fetch) {
      int at = first + k * spacing;
      if (__builtin_expect(!ScalarLanes::in_range(at, g.width) || k >= needed, 0)) {
        if (!g.wrap) return Vec{};
        at = ScalarLanes::modulo(at, g.width);
      }
      const float* pixel = line + (at - source.first_x) * source.step;
      return Group > 1 ? fetch(pixel) : load_some(pixel + c, channels.count - c);
    });
  }
}

using TileKernel = decltype(&tile<1, 0, 1>);

// Null if none has this width.
template <int Group>
TileKernel tile_for(int width, int stride) {
  if (width == 3) return stride == 1 ? tile<Group, 3, 1> : tile<Group, 3, 2>;
  if constexpr (Group == 1) {
    if (width == 5) return stride == 1 ? tile<1, 5, 1> : tile<1, 5, 2>;
    if (width == 7) return stride == 1 ? tile<1, 7, 1> : tile<1, 7, 2>;
    return width ? nullptr : tile<1, 0, 1>;
  }
  return nullptr;
}

}  // namespace

void depthwise_row(const DeformGeometry& g, const Depthwise& filter, const InputRows& source,
                   Range columns, Range channels, Block target) {
  const int group = filter.group, dilation = g.dilation_w;
  const bool spaced =
      dilation == 1 ? g.stride_w <= 2 : g.stride_w == 1 && columns.count >= 6 * dilation;
  const auto choose = group == 1 ? tile_for<1> : group == 4 ? tile_for<4> : tile_for<8>;
  const TileKernel fitted = spaced ? choose(g.kernel_w, g.stride_w) : nullptr;
  const TileKernel run = fitted ? fitted : choose(0, 1);
  const int spacing = fitted ? dilation : 1;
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
