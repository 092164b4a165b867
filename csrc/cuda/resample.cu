#include "cuda/launch.h"
#include "cuda/resample.cuh"

#define PANO_FOR_SIZE(kernel, dtype)               \
  (bytes_of(dtype) == 1   ? kernel<unsigned char>  \
   : bytes_of(dtype) == 2 ? kernel<unsigned short> \
   : bytes_of(dtype) == 4 ? kernel<unsigned>       \
                          : kernel<unsigned long long>)

namespace pano {
namespace cuda {
namespace {

PixelGrid grid_for(const View& output, Index pixels, int channels) {
  PixelGrid grid = {};
  while (output.stride[1] == 1 && grid.spread_bits < 5 &&
         kChannelsPerThread << grid.spread_bits < channels) {
    ++grid.spread_bits;
  }
  grid.strips = unsigned(ceil_div(pixels << grid.spread_bits, kThreads));
  return grid;
}

typedef void (*StitchKernel)(StitchParams);

void launch_stitch(const char* name, StitchKernel kernel, const Stitch& stitch, const View& output,
                   Index unseen, Queue queue) {
  const StitchParams params = {stitch, grid_for(output, stitch.lut.pixels, stitch.channels), output,
                               unseen};
  launch(name, kernel, stitch.batch * params.grid.strips, params, queue);
}

// A bilinear sample is two pixels wide.
template <class Result>
StitchKernel for_bytes(const LookupTable& lut) {
  return lut.fields > kBoxWidth ? stitch_kernel<unsigned char, Result, 6>
                                : stitch_kernel<unsigned char, Result, 2>;
}

}  // namespace

void remap_forward(const Remap& r, const View& output, Queue queue) {
  const RemapParams params = {r, grid_for(output, r.pixels, r.channels), output, RemapGradients()};
  const DType dtype = output.dtype;
  launch("remap",
         r.nearest         ? PANO_FOR_SIZE(remap_nearest_kernel, dtype)
         : dtype == kUInt8 ? remap_bilinear_kernel<unsigned char>
                           : PANO_FOR_DTYPE(remap_bilinear_kernel, dtype),
         r.batch * params.grid.strips, params, queue);
}

void remap_backward(const Remap& r, const View& grad_output, const RemapGradients& gradients,
                    Queue queue) {
  const RemapParams params = {r, grid_for(grad_output, r.pixels, r.channels), grad_output,
                              gradients};
  if (gradients.image.data)
    launch("remap_scatter", remap_scatter_kernel, r.batch * params.grid.strips, params, queue);
  if (gradients.coords) {
    launch("remap_coords_gradient", remap_coords_gradient_kernel,
           (r.coords_step ? r.batch : 1) * params.grid.strips, params, queue);
  }
}

void stitch_forward(const Stitch& stitch, const View& output, Queue queue) {
  launch_stitch("stitch",
                stitch.affine              ? for_bytes<float>(stitch.lut)
                : output.dtype == kUInt8   ? for_bytes<unsigned char>(stitch.lut)
                : output.dtype == kFloat32 ? stitch_kernel<float, float>
                : output.dtype == kFloat16 ? stitch_kernel<Float16, Float16>
                                           : stitch_kernel<BFloat16, BFloat16>,
                stitch, output, 0, queue);
}

void stitch_backward(const Stitch& stitch, const View& grad_output, Queue queue) {
  launch_stitch("stitch_scatter", stitch_scatter_kernel, stitch, grad_output, 0, queue);
}

void stitch_labels(const Stitch& stitch, Index unseen, const View& output, Queue queue) {
  launch_stitch("stitch_labels", PANO_FOR_SIZE(stitch_labels_kernel, output.dtype), stitch, output,
                unseen, queue);
}

}  // namespace cuda
}  // namespace pano
