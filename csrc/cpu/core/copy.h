// Moves blocks between callers' tensors, of any type and strides, and float32 working buffers.
#pragma once

#include <algorithm>

#include "cpu/core/simd.h"

namespace pano::cpu::PANO_ISA {

template <class T>
struct Strided {
  T* data;
  Index row, column;

  T* at(Index i, Index j) const { return data + i * row + j * column; }
  Strided from(Index i, Index j) const { return {at(i, j), row, column}; }
  Strided transposed() const { return {data, column, row}; }
};
using Block = Strided<float>;

template <class To, class From>
void copy_singly(Strided<To> to, Strided<From> from, Index rows, Index columns) {
  if (rows > columns) return copy_singly(to.transposed(), from.transposed(), columns, rows);
  for (Index i = 0; i < rows; ++i) {
    if constexpr (std::is_same_v<To, From>) {
#pragma GCC unroll 4
      for (Index j = 0; j < columns; ++j) *to.at(i, j) = *from.at(i, j);
    } else {
      for (Index j = 0; j < columns; j += kLanes) {
        const int count = int(std::min<Index>(kLanes, columns - j));
        From source[kLanes] = {};
        To target[kLanes];
        for (int lane = 0; lane < count; ++lane) source[lane] = *from.at(i, j + lane);
        narrow(target, widen(source));
        for (int lane = 0; lane < count; ++lane) *to.at(i, j + lane) = target[lane];
      }
    }
  }
}

// A side that vectors do not divide ends with one that overlaps its neighbour.
template <class To, class From>
void copy(Strided<To> to, Strided<From> from, Index rows, Index columns) {
  if (to.column != 1 && to.row == 1) return copy(to.transposed(), from.transposed(), columns, rows);
  if (to.column != 1 || columns < kLanes) return copy_singly(to, from, rows, columns);
  if (from.column == 1) {
    for (Index i = 0; i < rows; ++i) {
      for (Index next = 0; next < columns; next += kLanes) {
        const Index j = std::min(next, columns - kLanes);
        narrow(to.data + i * to.row + j, widen(from.data + i * from.row + j));
      }
    }
  } else if (from.row == 1 && rows >= kLanes) {
    const auto transpose_block = [&](Index i, Index j) {
      i = std::min(i, rows - kLanes), j = std::min(j, columns - kLanes);
      Vec block[kLanes];
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k) block[k] = widen(from.data + i + (j + k) * from.column);
      transpose(block);
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k) narrow(to.data + (i + k) * to.row + j, block[k]);
    };
    // The side with the longer stride is the one far from the cache, so walk along its lines.
    if (to.row > from.column) {
      for (Index i = 0; i < rows; i += kLanes) {
        for (Index j = 0; j < columns; j += kLanes) transpose_block(i, j);
      }
    } else {
      for (Index j = 0; j < columns; j += kLanes) {
        for (Index i = 0; i < rows; i += kLanes) transpose_block(i, j);
      }
    }
  } else {
    copy_singly(to, from, rows, columns);
  }
}

// Part of a caller's tensor as a matrix.
struct Slice {
  const View& view;
  Index first, row, column;

  template <class Visit>
  void typed(Visit visit) const {
    const auto as = [&](auto* data) {
      visit(Strided<std::remove_pointer_t<decltype(data)>>{data + first, row, column});
    };
    if (view.dtype == kFloat32) return as(static_cast<float*>(view.data));
    if (view.dtype == kFloat16) return as(static_cast<Float16*>(view.data));
    as(static_cast<BFloat16*>(view.data));
  }
  // The caller's own memory, if it is float32.
  Block in_place() const {
    return {view.dtype == kFloat32 ? static_cast<float*>(view.data) + first : nullptr, row, column};
  }
  void read(Block to, Index rows, Index columns) const {
    typed([&](auto from) { copy(to, from, rows, columns); });
  }
  void write(Block from, Index rows, Index columns) const {
    typed([&](auto to) { copy(to, from, rows, columns); });
  }
};

// The [channels, pixels] of a map's row, from (channel, x) on.
inline Slice map_row(const View& view, Index entry, Index channel, Index y, Index x) {
  return {view, view.at(entry, channel, y, x), view.stride[1], view.stride[3]};
}

// The [pixels, channels] of a feature map's row, from x on.
template <class T = float>
Strided<T> pixels_of(const View& view, Index entry, Index y, Index x) {
  return {static_cast<T*>(view.data) + view.at(entry, 0, y, x), view.stride[3], view.stride[1]};
}

// The same as map_row, of a tensor with one axis of pixels.
inline Slice map_pixels(const View& view, Index entry, Index channel, Index pixel) {
  return {view, view.at(entry, channel, pixel, 0), view.stride[1], view.stride[2]};
}

}  // namespace pano::cpu::PANO_ISA
