// Scales, gates, sums, activations and copies that no other kernel took in; bound by memory.
#include "cpu/gemm/epilogue.h"

namespace pano::cpu::PANO_ISA {

Index affine(const DeformGeometry& g, const View& input, const Affine& affine,
             const Epilogue& epilogue, Resources resources) {
  const Range channels = {0, g.channels};
  const bool scales = affine.scale.data || affine.shift.data;
  const bool spoils = spoils_results(epilogue);
  return run_elementwise(
      g.batch, g.height, g.width, g.channels, epilogue, resources,
      [&](Block target, Pixels pixels) {
        Block source = target;
        if (input.dtype == kUInt8) {
          copy(target, pixels.of<uint8_t>(input, channels), pixels.count, g.channels);
        } else if (input.stride[1] != 1 || (spoils && !scales)) {
          copy(target, pixels.of(input, channels), pixels.count, g.channels);
        } else {
          source = pixels.of(input, channels);
        }
        if (!scales) return source;
        apply_affine(affine, target, source, pixels, channels);
        return target;
      },
      input.stride[1] != 1);
}

}  // namespace pano::cpu::PANO_ISA
