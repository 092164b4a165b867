// The stitch of NV12 frames, and the conversion of any frame to RGB. A thread owns an output pixel;
// both are bound by loads through the read-only cache.
#pragma once

#include "cuda/box_words.cuh"

namespace pano {
namespace runtime {

struct YCbCrToRgb {
  float black, luma_scale, red_cr, green_cb, green_cr, blue_cb;

  PANO_INLINE void convert(float luma, float cb, float cr, float (&rgb)[3]) const {
    luma = (luma - black) * luma_scale, cb -= 128, cr -= 128;
    rgb[0] = luma + red_cr * cr;
    rgb[1] = luma + green_cb * cb + green_cr * cr;
    rgb[2] = luma + blue_cb * cb;
#pragma unroll
    for (int c = 0; c < 3; ++c) rgb[c] = fminf(fmaxf(rgb[c], 0), 255);
  }
};

struct Frame {
  Image image;                  // RGB, or the luma
  const unsigned char* chroma;  // null unless it is NV12
  YCbCrToRgb colours;

  PANO_INLINE float value(int channel, int y, int x) const {
    return __ldg(static_cast<const unsigned char*>(image.view.data) +
                 image.view.at(0, channel, y, x));
  }

  // Cb and Cr, in the chroma plane's own coordinates.
  PANO_INLINE cuda::Pack<float, 2> chroma_at(int y, int x) const {
    return cuda::gather<2>(chroma + y * image.view.stride[2] + 2 * x, true);
  }
};

struct Nv12Stitch {
  Frame frames[kMaxCameras];
  LookupTable lut;
  const float* affine;
  float* output;  // [3, pixels]
};

// The conversion is affine but for its clamp, so it follows the box filter. `Pixels` is BoxWords'.
template <int Pixels>
__global__ void __launch_bounds__(cuda::kThreads) stitch_nv12_kernel(Nv12Stitch s) {
  const Index pixel = Index(blockIdx.x) * cuda::kThreads + threadIdx.x;
  if (pixel >= s.lut.pixels) return;
  float sums[3] = {};
  const int* starts = s.lut.starts + pixel / kRun;
  for (int entry = starts[0], end = starts[1]; entry < end; ++entry) {
    Box<ScalarLanes> box(s.lut, entry, int(pixel % kRun));
    const float weight = box.weight;
    if (weight == 0) continue;
    Frame frame = s.frames[s.lut.cameras[entry]];
    float luma[4] = {}, cb = 0, cr = 0, rgb[3];
    box.weight = 1;
    if (!cuda::BoxWords<Pixels>::add(box, frame.image, 1, 1, luma)) {
      box.for_each_pixel(frame.image, s.lut.wrap, 1, [&](int y, int x, float share) {
        luma[0] += share * frame.value(0, y, x);
      });
    }
    // The same area, in a plane of half the size.
    box.x = box.x / 2 - 0.25f, box.y = box.y / 2 - 0.25f, box.width /= 2, box.height /= 2;
    frame.image.height /= 2, frame.image.width /= 2;
    box.for_each_pixel(frame.image, s.lut.wrap, 1, [&](int y, int x, float share) {
      const cuda::Pack<float, 2> pair = frame.chroma_at(y, x);
      cb += share * pair.lane[0], cr += share * pair.lane[1];
    });
    frame.colours.convert(luma[0], cb, cr, rgb);
#pragma unroll
    for (int c = 0; c < 3; ++c) sums[c] += weight * rgb[c];
  }
#pragma unroll
  for (int c = 0; c < 3; ++c)
    s.output[c * s.lut.pixels + pixel] = sums[c] * s.affine[c] + s.affine[3 + c];
}

struct RgbCopy {
  Frame frame;
  unsigned strips;        // blocks across a row
  unsigned char* output;  // [height, width, 3]
  Index row_bytes;
};

template <bool Nv12>
__global__ void __launch_bounds__(cuda::kThreads) to_rgb_kernel(RgbCopy copy) {
  const Frame& frame = copy.frame;
  const int y = blockIdx.x / copy.strips;
  const int x = blockIdx.x % copy.strips * cuda::kThreads + threadIdx.x;
  if (x >= frame.image.width) return;
  float rgb[3];
  if (Nv12) {
    const cuda::Pack<float, 2> pair = frame.chroma_at(y / 2, x / 2);
    frame.colours.convert(frame.value(0, y, x), pair.lane[0], pair.lane[1], rgb);
  } else {
#pragma unroll
    for (int c = 0; c < 3; ++c) rgb[c] = frame.value(c, y, x);
  }
#pragma unroll
  for (int c = 0; c < 3; ++c)
    cuda::from_float(copy.output + y * copy.row_bytes + 3 * x + c, rgb[c]);
}

}  // namespace runtime
}  // namespace pano
