// The working block of remap and stitching, and its way into a tensor of any type and packing.
#pragma once

#include "common/resample.h"
#include "cpu/core/copy.h"
#include "cpu/core/runtime.h"

namespace pano::cpu::PANO_ISA {

// Pixels that go through each stage of the work together.
constexpr int kBatch = 8 * kRun;

// How many channels lie side by side in a pixel: 1 for planes, or kWide for any number.
constexpr int kWide = 0;

inline int packing_of(const View& view, int channels) {
  if (channels == 1 || view.stride[1] != 1 || view.stride[3] != channels) return 1;
  return channels == 3 || channels == 4 ? channels : kWide;
}

// Calls visit(std::integral_constant) with the packing.
template <class Visit>
void with_packing(int packing, Visit visit) {
  if (packing == 1) return visit(std::integral_constant<int, 1>());
  if (packing == 3) return visit(std::integral_constant<int, 3>());
  if (packing == 4) return visit(std::integral_constant<int, 4>());
  visit(std::integral_constant<int, kWide>());
}

// Calls visit(T()) with a type that can be interpolated.
template <class Visit>
void with_type(DType dtype, Visit visit) {
  if (dtype == kUInt8) return visit(uint8_t());
  if (dtype == kFloat32) return visit(float());
  if (dtype == kFloat16) return visit(Float16());
  visit(BFloat16());
}

template <class T>
PANO_INLINE float widen_one(const T* source) {
  if constexpr (std::is_arithmetic_v<T>) {
    return *source;
  } else {
    const T lanes[kLanes] = {*source};
    return widen(lanes)[0];
  }
}

template <class To>
void narrow_all(To* target, const float* source, int count) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) narrow(target + i, load(source + i));
  if (i == count) return;
  To last[kLanes];
  narrow(last, load(source + i));
  std::copy_n(last, count - i, target + i);
}

// The float32 values of a batch of pixels, in every channel.
template <int Packing>
class Sums {
 public:
  static Index floats(int channels) {
    return 2 * Index(kBatch) * round_up(channels, kLanes) + kLanes;
  }

  Sums(float* buffer, int channels) : data_(buffer), channels_(channels) {}

  PANO_INLINE int channels() const { return Packing > 1 ? Packing : channels_; }
  PANO_INLINE float* at(int channel, int lane) const {
    return data_ +
           (Packing == kWide ? Index(lane) * padded() + channel : Index(channel) * kBatch + lane);
  }

  PANO_INLINE void clear(int count) const {
    for (int c = 0; c < (Packing == kWide ? 1 : channels()); ++c) {
      const Index floats = Index(round_up(count, kLanes)) * (Packing == kWide ? padded() : 1);
      for (Index i = 0; i < floats; i += kLanes) {
        store(at(c, 0) + i, Vec{});
        compiler_barrier();  // A call of memset would cost more than these few stores.
      }
    }
  }

  // To every channel of kLanes pixels.
  PANO_INLINE void add(int lane, Vec values) const {
    if constexpr (Packing == kWide) {
      for (int i = 0; any(values != 0.0f) && i < kLanes; ++i) {
        for (int c = 0; c < channels(); c += kLanes)
          store(at(c, lane + i), load(at(c, lane + i)) + values[i]);
      }
    } else {
      for (int c = 0; c < channels(); ++c) store(at(c, lane), load(at(c, lane)) + values);
    }
  }

  PANO_INLINE void transform(const float* affine) const {
    for (int c = 0; c < channels(); ++c) {
      const float factor = affine[c], term = affine[channels() + c];
      for (int lane = 0; lane < kBatch; ++lane) *at(c, lane) = *at(c, lane) * factor + term;
    }
  }

  // `target` has the image's packing.
  template <class To>
  PANO_INLINE void write(To* __restrict target, Index channel_step, int count) const {
    if constexpr (Packing == 1) {
      for (int c = 0; c < channels(); ++c) narrow_all(target + c * channel_step, at(c, 0), count);
      return;
    }
    float* line = data_ + Index(kBatch) * padded();
    if constexpr (Packing == kWide) {
      for (int lane = 0; lane < count; ++lane) {
        for (int c = 0; c < channels(); c += kLanes)
          store(line + Index(lane) * channels() + c, load(at(c, lane)));
      }
      narrow_all(target, line, count * channels());
    } else if constexpr (Packing > 1) {
      for (int lane = 0; lane < count; lane += kLanes, target += kLanes * Packing) {
        Vec planes[Packing];
        float woven[kLanes * Packing];
        for (int c = 0; c < Packing; ++c) planes[c] = load(at(c, lane));
        interleave(planes, woven);
        if (lane + kLanes > count) {
          std::copy_n(woven, kLanes * Packing, line);
          return narrow_all(target, line, (count - lane) * Packing);
        }
        for (int i = 0; i < Packing; ++i) narrow(target + i * kLanes, load(woven + i * kLanes));
      }
    }
  }

  // The sum over channels of the products with `other`, for kLanes pixels.
  PANO_INLINE Vec dot(const Sums& other, int lane) const {
    Vec total = {};
    if constexpr (Packing == kWide) {
      for (int i = 0; i < kLanes; ++i) {
        Vec products = {};
        for (int c = 0; c < channels(); c += kLanes) {
          const Vec product = load(at(c, lane + i)) * load(other.at(c, lane + i));
          products += lane_numbers() < channels() - c ? product : Vec{};
        }
        total[i] = sum_lanes(products);
      }
    } else {
      for (int c = 0; c < channels(); ++c) total += load(at(c, lane)) * load(other.at(c, lane));
    }
    return total;
  }

  void read(const View& map, Index entry, Index pixel, int count) const {
    const Block block = Packing == kWide ? Block{data_, 1, padded()} : Block{data_, kBatch, 1};
    map_pixels(map, entry, 0, pixel).read(block, channels(), count);
  }

 private:
  PANO_INLINE int padded() const { return round_up(channels(), kLanes); }

  float* data_;
  int channels_;
};

}  // namespace pano::cpu::PANO_ISA
