// LayerNorm over channels, bound by memory.
#include "cpu/gemm/standardize.h"

namespace pano::cpu::PANO_ISA {

// The affine has a scale and a shift for each channel.
Index layer_norm(const DeformGeometry& g, const View& input, float epsilon, const Affine& affine,
                 const Epilogue& epilogue, Resources resources) {
  const float *scale = static_cast<float*>(affine.scale.data),
              *shift = static_cast<float*>(affine.shift.data);
  return run_elementwise(g.batch, g.height, g.width, g.channels, epilogue, resources,
                         [&](Block target, Pixels pixels) {
                           standardize(target, pixels.of(input, {0, g.channels}), pixels.count,
                                       g.channels, epsilon, [=](Vec x, int c, int lanes) {
                                         return x * load_some(scale + c, lanes) +
                                                load_some(shift + c, lanes);
                                       });
                           return target;
                         });
}

}  // namespace pano::cpu::PANO_ISA
