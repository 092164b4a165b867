// Image sampling for remap and stitching; ops/remap and ops/stitch define them.
#pragma once

#include "common/bilinear.h"

namespace pano {

// [B, C, height, width], with either its columns or its channels next to each other.
struct Image {
  View view;
  int height, width;
};

// Outputs and their gradients are dense [B, C, pixels].
struct Remap {
  Image image;
  const float* coords;  // an (x, y) for each pixel
  Index coords_step;    // from one entry of the batch to the next; 0 if they share
  Index batch, pixels;
  int channels;
  bool wrap, nearest;
  float fill;
  Index fill_bits;  // the same in the image's own type
};

// Either may be absent. Like the image that a backward pass reads, both are float32.
struct RemapGradients {
  View image;
  float* coords;
};

const int kRun = 32, kMaxCameras = 32;

// The lookup table. The output is cut into runs of kRun pixels, and each run has an entry for each
// camera that it reads. An entry holds `fields` rows of kRun values; a pixel that skips the camera
// has weight 0.
enum Field { kCentreX, kCentreY, kWeight, kBoxWidth, kBoxHeight };

struct LookupTable {
  const int* starts;  // each run's first entry, then their number
  const int* cameras;
  const float* samples;
  int fields;  // 3 if every box is one pixel large, which makes it a bilinear sample
  Index pixels;
  bool wrap;

  PANO_INLINE const float* field(Index entry, Field which) const {
    return samples + (entry * fields + which) * kRun;
  }
};

struct Stitch {
  Image frames[kMaxCameras];
  LookupTable lut;
  Index batch;
  int cameras, channels;
  const float* gains;   // [batch, cameras], or null
  const float* affine;  // a scale for each channel, then a bias for each; or null

  PANO_INLINE float gain(Index entry, int camera) const {
    return gains ? gains[entry * cameras + camera] : 1;
  }
};

// The four pixels around a position.
template <class Lanes>
struct BilinearTaps {
  typedef typename Lanes::Float Float;
  Neighbours<Lanes> y, x;

  PANO_INLINE BilinearTaps(Float at_x, Float at_y, const Image& image, bool wrap)
      : y(neighbours<Lanes>(typename Lanes::Int(), at_y, image.height, false)),
        x(neighbours<Lanes>(typename Lanes::Int(), at_x, image.width, wrap)) {}

  PANO_INLINE typename Lanes::Int row(int corner) const { return corner / 2 ? y.high : y.low; }
  PANO_INLINE typename Lanes::Int column(int corner) const { return corner % 2 ? x.high : x.low; }
  PANO_INLINE typename Lanes::Mask inside(int corner) const {
    return (corner / 2 ? y.high_inside : y.low_inside) &
           (corner % 2 ? x.high_inside : x.low_inside);
  }

  // The weight of the corners that lie outside: exactly 0 or 1 where none or all do.
  PANO_INLINE Interpolated<Float> outside() const {
    Float corners[4];
    for (int i = 0; i < 4; ++i) corners[i] = inside(i) ? Float() : Float() + 1.0f;
    return interpolate(corners, y.fraction, x.fraction);
  }

  // What those corners add. With an integer output, a NaN position counts as outside.
  PANO_INLINE Float filling(float fill, bool integer_output) const {
    const Float share = outside().value;
    if (integer_output) return (share == share ? share : Float() + 1.0f) * fill;
    return share > 0.0f ? share * fill : share;
  }

  // Makes corner 0 the nearest pixel. Halves round up.
  PANO_INLINE void move_to_nearest() {
    y.low_inside = y.fraction >= 0.5f ? y.high_inside : y.low_inside;
    x.low_inside = x.fraction >= 0.5f ? x.high_inside : x.low_inside;
    y.low = y.fraction >= 0.5f ? y.high : y.low;
    x.low = x.fraction >= 0.5f ? x.high : x.low;
  }
};

// A fill that is not finite has no derivative.
PANO_INLINE float fill_for_slopes(float fill) { return fill - fill == 0 ? fill : 0; }

// The pixels that one side of a box covers: `count` of them, from `first`.
template <class Lanes>
struct Span {
  typedef typename Lanes::Float Float;
  typename Lanes::Int first, count;
  Float start, end;  // from the edge of the first

  PANO_INLINE Span(Float centre, Float size) {
    const Float low = centre + (0.5f - 0.5f * size), whole = Lanes::floor(low);
    start = low - whole;
    end = start + size;
    first = Lanes::to_int(whole);
    count = -Lanes::to_int(Lanes::floor(-end));
  }

  // How much of pixel first + step is covered.
  PANO_INLINE Float share(int step) const {
    const Float rest = end - float(step), capped = rest < 1.0f ? rest : Float() + 1.0f;
    return step == 0 ? capped - start : capped > 0.0f ? capped : Float();
  }
};

// One pixel's box filter in a lookup table entry. `Lane` is a Lanes of one float.
template <class Lane>
struct Box {
  float x, y, weight, width, height;

  PANO_INLINE Box(const LookupTable& lut, Index entry, int lane) {
    const float* values = lut.field(entry, kCentreX) + lane;
    x = values[kCentreX * kRun], y = values[kCentreY * kRun], weight = values[kWeight * kRun];
    width = lut.fields > kBoxWidth ? values[kBoxWidth * kRun] : 1;
    height = lut.fields > kBoxWidth ? values[kBoxHeight * kRun] : 1;
  }

  static PANO_INLINE int within(int index, int size) {
    return index < 0 ? 0 : index < size ? index : size - 1;
  }

  // The weight of a pixel that it covers whole.
  PANO_INLINE float density(float gain) const { return gain * weight / (width * height); }

  // Calls visit(row, column, weight) for each pixel under the box.
  template <class Visit>
  PANO_INLINE void for_each_pixel(const Image& image, bool wrap, float gain, Visit visit) const {
    const Span<Lane> down(y, height), across(x, width);
    const float scale = density(gain);
    for (int i = 0; i < down.count; ++i) {
      const int row = within(down.first + i, image.height);
      const float row_weight = scale * down.share(i);
      for (int j = 0; j < across.count; ++j) {
        const int column = across.first + j;
        visit(row, wrap ? Lane::modulo(column, image.width) : within(column, image.width),
              row_weight * across.share(j));
      }
    }
  }
};

}  // namespace pano
