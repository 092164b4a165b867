// Adds output gradients to an image's. Each worker owns a band of the image's rows and skips
// what falls outside it, so sums need no atomics or copies, and keep their order.
#pragma once

#include "cpu/sampling/resample_sums.h"

namespace pano::cpu::PANO_ISA {

// Enough bands to give each worker one.
inline int bands_for(Index images, int workers) { return int(blocks_of<Index>(workers, images)); }

class Band {
 public:
  // Clears its part of the dense float32 `gradient`, whose packing `upstream` has too. `buffer` has
  // room for some Sums.
  Band(const Image& gradient, const View& upstream, Index entry, int channels, int band, int bands,
       float* buffer)
      : top_(int(Index(gradient.height) * band / bands)),
        bottom_(int(Index(gradient.height) * (band + 1) / bands)),
        width_(gradient.width),
        channels_(channels),
        packing_(packing_of(gradient.view, channels)),
        plane_(packing_ == 1 ? Index(gradient.height) * width_ : 1),
        step_(packing_ == 1 ? 1 : channels),
        target_(static_cast<float*>(gradient.view.data) + entry * gradient.view.stride[0]),
        upstream_(upstream),
        entry_(entry),
        given_(buffer, channels) {
    const Index row = width_ * step_;
    for (int c = 0; c < (packing_ == 1 ? channels : 1); ++c)
      std::fill_n(target_ + c * plane_ + top_ * row, (bottom_ - top_) * row, 0.0f);
  }

  // Finishes the batch before, and turns to `count` output pixels from `first`.
  void start(Index first, int count) {
    finish();
    first_ = first, pixels_ = count, is_read_ = false;
  }

  PANO_INLINE IntVec meets(IntVec first_row, IntVec rows) const {
    return (first_row + rows > top_) & (first_row < bottom_);
  }

  // Lanes without weight add zero somewhere near, which is cheaper than branching around them.
  PANO_INLINE void add(IntVec row, IntVec column, Vec weight, int lane) {
    weight = (row >= top_) & (row < bottom_) ? weight : Vec{};
    if (!any(weight != 0.0f)) return;
    if (count_ == kMostTerms) finish();
    row = row < top_ ? top_ : row >= bottom_ ? bottom_ - 1 : row;
    column = column < 0 ? 0 : column >= width_ ? width_ - 1 : column;
    const IndexVec places = (__builtin_convertvector(row, IndexVec) * Index(width_) +
                             __builtin_convertvector(column, IndexVec)) *
                            step_;
    std::memcpy(places_ + count_ * kLanes, &places, sizeof places);
    store(weights_ + count_ * kLanes, weight);
    lanes_[count_++] = lane;
  }

  __attribute__((noinline)) void finish() {
    if (count_) packing_ == kWide ? add_by_pixel() : add_by_channel();
    count_ = 0;
  }

 private:
  static constexpr int kMostTerms = 512 / kLanes;

  void add_by_channel() {
    if (!is_read_) given_.read(upstream_, entry_, first_, pixels_);
    is_read_ = true;
    float products[kMostTerms * kLanes];
    for (int c = 0; c < channels_; ++c) {
      for (int term = 0; term < count_; ++term) {
        const Vec weight = load(weights_ + term * kLanes);
        store(products + term * kLanes,
              weight != 0.0f ? weight * load(given_.at(c, lanes_[term])) : Vec{});
      }
      float* target = target_ + c * plane_;
#pragma GCC unroll 8
      for (int i = 0; i < count_ * kLanes; ++i) target[places_[i]] += products[i];
    }
  }

  void add_by_pixel() {
    const float* upstream =
        static_cast<const float*>(upstream_.data) + upstream_.at(entry_, 0, first_, 0);
    for (int i = 0; i < count_ * kLanes; ++i) {
      const float weight = weights_[i];
      if (weight == 0) continue;
      const float* source = upstream + (lanes_[i / kLanes] + i % kLanes) * step_;
      float* target = target_ + places_[i];
      int c = 0;
      for (; c + kLanes <= channels_; c += kLanes)
        store(target + c, load(target + c) + weight * load(source + c));
      for (; c < channels_; ++c) target[c] += weight * source[c];
    }
  }

  const int top_, bottom_, width_, channels_, packing_;
  const Index plane_, step_;
  float* const target_;
  const View upstream_;
  const Index entry_;
  const Sums<1> given_;
  Index first_ = 0;
  int pixels_ = 0, count_ = 0;
  bool is_read_ = false;
  alignas(64) Index places_[kMostTerms * kLanes];
  alignas(64) float weights_[kMostTerms * kLanes];
  int lanes_[kMostTerms];
};

}  // namespace pano::cpu::PANO_ISA
