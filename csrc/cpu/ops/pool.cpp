// Pooling over windows, bound by memory.
#include <cmath>

#include "cpu/gemm/epilogue.h"

namespace pano::cpu::PANO_ISA {

namespace {

// A window along one axis: the inputs that it holds, and what its sum is divided by.
struct Extent {
  int first, end, divisor;

  Extent(int kind, Index index, int side, int outputs, int kernel, int stride, int padding) {
    const bool adaptive = kind == kAdaptiveAverage;
    const int start = int(adaptive ? index * side / outputs : index * stride - padding);
    const int stop = adaptive ? int(blocks_of((index + 1) * side, outputs))
                              : std::min(start + kernel, side + padding);
    first = std::max(start, 0), end = std::min(stop, side);
    divisor = kind == kAverageWithPadding ? stop - start : end - first;
  }
};

template <bool Max, class T>
void pool_pixels(const DeformGeometry& g, const View& input, int kind, Pixels pixels,
                 Block target) {
  const Extent down(kind, pixels.y, g.height, g.out_height, g.kernel_h, g.stride_h, g.padding_h);
  const Index row_step = input.stride[2], step = input.stride[3];
  for (int p = 0; p < pixels.count; ++p) {
    const Extent across(kind, pixels.x + p, g.width, g.out_width, g.kernel_w, g.stride_w,
                        g.padding_w);
    const T* corner = pixels_of<T>(input, pixels.entry, down.first, across.first).data;
    const float share = Max ? 1 : 1.0f / down.divisor / across.divisor;
    const auto join = [](Vec a, Vec b) {
      if (Max && std::is_integral_v<T>) return at_least_or_nan(a, b);
      return Max ? ((b > a) | (b != b) ? b : a) : a + b;
    };
    for_each_vector(g.channels, [&](int c, int lanes) {
      Vec result = splat(Max ? -INFINITY : 0);
      for (int i = 0; i < down.end - down.first; ++i) {
        const T* line = corner + i * row_step + c;
        Vec part = load_some(line, lanes);
        for (int j = 1; j < across.end - across.first; ++j)
          part = join(part, load_some(line + j * step, lanes));
        result = join(result, part);
      }
      store_some(target.at(p, 0) + c, Max ? result : result * share, lanes);
    });
  }
}

}  // namespace

// The affine comes after the pooling.
Index pool2d(const DeformGeometry& g, const View& input, int kind, const Affine& affine,
             const Epilogue& epilogue, Resources resources) {
  const auto pool = input.dtype == kUInt8
                        ? (kind == kMax ? pool_pixels<true, uint8_t> : pool_pixels<false, uint8_t>)
                        : (kind == kMax ? pool_pixels<true, float> : pool_pixels<false, float>);
  return run_elementwise(
      g.batch, g.out_height, g.out_width, g.channels, epilogue, resources,
      [&](Block target, Pixels pixels) {
        pool(g, input, kind, pixels, target);
        if (affine.scale.data || affine.shift.data)
          apply_affine(affine, target, target, pixels, {0, g.channels});
        return target;
      },
      false, double(g.height) * g.width / g.out_height / g.out_width);
}

}  // namespace pano::cpu::PANO_ISA
