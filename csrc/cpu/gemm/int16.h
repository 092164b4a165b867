// Rounds a GEMM's operands to int16 in place, by scales that are taken from their own values.
#pragma once

#include "cpu/core/copy.h"
#include "cpu/core/simd_integer.h"

namespace pano::cpu::PANO_ISA {

// Of the absolute values. It is never so small that a product of two scales would be 0.
inline Vec largest_by_lane(Block block, int rows, int columns) {
  Vec most = splat(1e-12f);
  for (int row = 0; row < rows; ++row) {
    for (int c = 0; c < columns; c += kLanes)
      most = at_least_or_nan(Lanes::abs(load_some(block.at(row, c), columns - c)), most);
  }
  return most;
}

inline float largest_of(Block block, int rows, int columns) {
  return bit_cast<float>(largest(IntVec(largest_by_lane(block, rows, columns))));
}

// Pairs each row with the next.
inline void round_rows_to_int16(Block block, int rows, int columns, Vec gain) {
  for (int row = 0; row < rows; row += 2) {
    for (int c = 0; c < columns; c += kLanes)
      store(block.at(row / 2, c),
            zip_to_shorts(load(block.at(row, c)) * gain, load(block.at(row + 1, c)) * gain));
  }
}

// Pairs each value with the next, or with zero.
inline void round_row_to_int16(float* row, int count, float gain) {
  for (int c = 0; c < count; c += 2 * kLanes) {
    const int rest = count - c - kLanes;
    const Vec low = load_some(row + c, count - c),
              high = rest > 0 ? load_some(row + c + kLanes, rest) : Vec{};
    store_shorts(row + c / 2, low * gain, row + (c + kLanes) / 2, high * gain);
  }
}

}  // namespace pano::cpu::PANO_ISA
