// What ends a fused kernel, while its results are in the cache: activations and the residual.
// Blocks are [pixels, channels], with adjacent channels.
#pragma once

#include <cmath>

#include "cpu/core/runtime.h"
#include "cpu/gemm/gemm.h"

namespace pano::cpu::PANO_ISA {

// Pixels of a row of a feature map, `step` apart.
struct Pixels {
  Index entry;
  int y, x, count, step = 1;

  template <class T = float>
  Strided<T> of(const View& map, Range channels) const {
    const Strided<T> row = pixels_of<T>(map, entry, y, x);
    return {row.at(0, channels.first), row.row * step, row.column};
  }
};

// In place.
void activate(const Activation&, Block values, int pixels, Range channels);

void apply_affine(const Affine&, Block target, Block source, Pixels, Range channels);

// Writes the output. It may spoil `results`.
void finish(const Epilogue&, Pixels, Range channels, Block results);

inline bool has_bytes(const Epilogue& epilogue) {
  return epilogue.output.dtype == kUInt8 || epilogue.residual.dtype == kUInt8;
}

inline bool spoils_results(const Epilogue& epilogue) {
  return (epilogue.residual.data && epilogue.before.kind > kPrelu) ||
         epilogue.output.stride[1] != 1 ||
         (has_bytes(epilogue) && (epilogue.before.kind > kPrelu || epilogue.after.kind));
}

inline bool only_writes(const Epilogue& epilogue) {
  return !epilogue.residual.data && !epilogue.before.kind && !epilogue.after.kind &&
         !has_bytes(epilogue);
}

// Of an activation that only clamps, and else null.
inline const float* bounds_of(const Activation& activation) {
  static constexpr float kRectified[] = {0, INFINITY};
  return activation.kind == kRelu    ? kRectified
         : activation.kind == kClamp ? activation.parameters
                                     : nullptr;
}

// What takes the place of `finish` for a GEMM's tiles. It has no output where they cannot.
inline TileEpilogue in_registers(const Epilogue& epilogue, Pixels pixels, Range channels) {
  const bool sums = epilogue.residual.data;
  const Activation &last = sums ? epilogue.after : epilogue.before,
                   &other = sums ? epilogue.before : epilogue.after;
  if (other.kind || (last.kind && !bounds_of(last)) || epilogue.output.stride[1] != 1 ||
      channels.count % kLanes || has_bytes(epilogue))
    return {};
  return {pixels.of(epilogue.output, channels),
          sums ? pixels.of(epilogue.residual, channels) : Block{}, bounds_of(last)};
}

// Asks for what `finish` will read and write.
inline void prefetch(Prefetcher& prefetcher, const Epilogue& epilogue, Pixels pixels,
                     Range channels) {
  for (const View* map : {&epilogue.residual, &epilogue.output}) {
    if (map == &epilogue.output && map->data == epilogue.residual.data) break;
    prefetcher.add(*map, map->at(pixels.entry, channels.first, pixels.y, pixels.x), channels.count,
                   1, pixels.count);
  }
}

// A kernel that has no GEMM, and so is bound by memory. fill(target, pixels) computes a few
// pixels and gives the block that holds them. Planar tensors need longer runs of pixels.
template <class Fill>
Index run_elementwise(Index batch, int height, int width, int channels, const Epilogue& epilogue,
                      Resources resources, Fill fill, bool reads_planes = false,
                      double inputs_each = 1) {
  const bool planar = epilogue.output.stride[1] != 1 && channels > 1;
  const int workers =
      workers_for(32.0 * inputs_each * batch * height * width * channels, resources.threads);
  const int row = round_up(channels, kLanes), longest = std::max(planar         ? 128
                                                                 : reads_planes ? 64
                                                                                : 4,
                                                                 2048 / row);
  const Index room = round_up(Index(longest) * row, kCacheLine);
  Arena arena(resources.workspace);
  float* const scratch = arena.take(workers * room);
  if (!resources.workspace) return arena.used();
  const bool direct = only_writes(epilogue) && !planar;
  for_each_span(batch * height, width, longest, workers,
                [&](int worker, Index line, int x, int end) {
                  const Pixels pixels = {line / height, int(line % height), x, end - x};
                  float* const own = scratch + worker * room;
                  const Block target =
                      direct ? pixels.of(epilogue.output, {0, channels}) : Block{own, row, 1};
                  const Block results = fill(target, pixels);
                  if (!direct || results.data != target.data)
                    finish(epilogue, pixels, {0, channels}, results);
                });
  return arena.used();
}

// Calls visit(first channel, lanes) for each vector, in a loop of their own for the whole ones.
template <class Visit>
PANO_INLINE void for_each_vector(int channels, Visit visit) {
  int c = 0;
  for (; c + kLanes <= channels; c += kLanes) visit(c, kLanes);
  if (c < channels) visit(c, channels - c);
}

}  // namespace pano::cpu::PANO_ISA
