// Bilinear and nearest-neighbour resizing, bound by memory.
#include "cpu/gemm/epilogue.h"

namespace pano::cpu::PANO_ISA {

namespace {

// As torch's mode "nearest" has it.
int nearest_of(const ResizeAxis& axis, int index) {
  return std::min(int(index * axis.step), axis.source - 1);
}

void resize_nearest(const Resize& r, Pixels pixels, Block target) {
  const Block row = pixels_of(r.logits, pixels.entry, nearest_of(r.y, pixels.y), 0);
  for (int p = 0; p < pixels.count; ++p) {
    const float* source = row.at(nearest_of(r.x, pixels.x + p), 0);
    for_each_vector(r.classes, [&](int c, int lanes) {
      store_some(target.at(p, 0) + c, load_some(source + c, lanes), lanes);
    });
  }
}

// The outputs between two source columns share their vertical blends.
void resize_bilinear(const Resize& r, Pixels pixels, Block target) {
  constexpr int kLongestRun = 16;
  const LerpIndex down = r.y.locate(pixels.y);
  const Block top = pixels_of(r.logits, pixels.entry, down.low, 0),
              bottom = pixels_of(r.logits, pixels.entry, r.y.next(down.low), 0);
  LerpIndex across = r.x.locate(pixels.x);
  for (int p = 0, run; p < pixels.count; p += run) {
    const int low = across.low, high = r.x.next(low);
    float fractions[kLongestRun];
    for (run = 0; run < std::min(kLongestRun, pixels.count - p) && across.low == low;) {
      fractions[run++] = across.fraction;
      across = r.x.locate(pixels.x + p + run);
    }
    for_each_vector(r.classes, [&](int c, int lanes) {
      const auto column = [&](int x) {
        return lerp(load_some(top.at(x, 0) + c, lanes), load_some(bottom.at(x, 0) + c, lanes),
                    down.fraction);
      };
      const Vec left = column(low), right = column(high);
      for (int i = 0; i < run; ++i)
        store_some(target.at(p + i, 0) + c, lerp(left, right, splat(fractions[i])), lanes);
    });
  }
}

}  // namespace

Index resize(const Resize& r, bool nearest, const Epilogue& epilogue, Resources resources) {
  return run_elementwise(r.batch, r.y.target, r.x.target, r.classes, epilogue, resources,
                         [&](Block target, Pixels pixels) {
                           (nearest ? resize_nearest : resize_bilinear)(r, pixels, target);
                           return target;
                         });
}

}  // namespace pano::cpu::PANO_ISA
