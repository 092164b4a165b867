// Sums short rows of an image, one row for each lane.
//
// A lane fetches its row with one or two plain loads, which are then turned so that each vector
// holds one element of every lane's row. That takes half the time of gather instructions.
#pragma once

#include "cpu/core/runtime.h"
#include "cpu/core/simd.h"

namespace pano::cpu::PANO_ISA {

// Weighted sums of rows of `Count` elements, for each lane.
template <class T, int Count>
class Elements {
 public:
  static constexpr int kPerWord = 4 / sizeof(T), kNeeded = blocks_of(Count, kPerWord);
  static constexpr int kWords = kNeeded <= 2 ? kNeeded : round_up(kNeeded, 4);
  static constexpr int kReach = kWords * kPerWord;  // the elements that are touched

  static constexpr float kUnit = 1;  // of `total`

  // If `Sparing`, a NaN under a weight of zero does no harm.
  template <bool Sparing>
  PANO_INLINE void add(const T* base, const int32_t* places, Vec weight) {
    BitsVec words[kWords];
    gather_words(base, places, words);
#pragma GCC unroll 32
    for (int i = 0; i < Count; ++i) {
      const Vec term = weight * element(words[i / kPerWord], i % kPerWord);
      totals_[i] += Sparing ? (weight > 0.0f ? term : Vec{}) : term;
    }
  }

  PANO_INLINE Vec total(int i) const {
    return sizeof(T) == 1 && i % 4 == 1   ? totals_[i] * 0x1p-8f
           : sizeof(T) == 1 && i % 4 == 2 ? totals_[i] * 0x1p-16f
                                          : totals_[i];
  }

 private:
  // The middle bytes stay where they are, which saves a shift; `total` scales them back.
  static PANO_INLINE Vec element(BitsVec word, int part) {
    if constexpr (std::is_same_v<T, uint8_t>) {
      return to_floats(part == 3 ? word >> 24 : word & (255u << 8 * part));
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return Vec(part ? word & 0xffff0000 : word << 16);
    } else if constexpr (std::is_same_v<T, Float16>) {
      Float16 halves[kLanes];
      store_bits(halves, part ? word >> 16 : word);
      return widen(halves);
    } else {
      return Vec(word);
    }
  }

  Vec totals_[Count] = {};
};

// The same at half the cost, in 16-bit sums, for up to `Rows` rows of bytes with weights up to 1.
// Each row's sum is cut by less than Rows / 256.
template <int Count, int Rows>
class Bytes {
 public:
  template <bool>
  PANO_INLINE void add(const uint8_t* base, const int32_t* places, Vec weight) {
    BitsVec words[kWords];
    gather_words(base, places, words);
    const BitsVec fixed = BitsVec(Lanes::to_int(weight * (65536.0f / Rows) + 0.5f));
    const ShortVec factor = ShortVec(fixed | fixed << 16);
#pragma GCC unroll 8
    for (int k = 0; k < kUsed; ++k) {
      totals_[k][0] += multiply_high(ShortVec(words[k]) << 8, factor);
      totals_[k][1] += multiply_high(ShortVec(words[k]) & 0xff00, factor);
    }
  }

  PANO_INLINE Vec total(int i) const {
    const BitsVec pair = BitsVec(totals_[i / 4][i % 2]);
    return to_floats(i % 4 < 2 ? pair & 0xffff : pair >> 16);
  }
  static constexpr float kUnit = Rows / 256.0f;  // of `total`

 private:
  static constexpr int kWords = Elements<uint8_t, Count>::kWords, kUsed = blocks_of(Count, 4);
  ShortVec totals_[kUsed][2] = {};
};

}  // namespace pano::cpu::PANO_ISA
