// The largest layers that the C API takes.
#pragma once

namespace pano {

const int kMaxChannels = 1 << 14, kMaxKernelSize = 31;

// Of a deformable convolution's stride, padding and dilation, so that a tap's place fits an int.
const int kMaxSpacing = 1 << 12;

// Kernels number an image's pixels in 32 bits, and locate its rows and columns in float32.
const int kMaxImageSide = 1 << 22, kMaxImagePixels = 1 << 28;

}  // namespace pano
