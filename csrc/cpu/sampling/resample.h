// What remap and stitch share: their threads, and nearest-neighbour sampling.
#pragma once

#include "cpu/sampling/resample_sampler.h"
#include "cpu/sampling/resample_scatter.h"

namespace pano::cpu::PANO_ISA {

// The workers of a call, each with room for some Sums.
struct ThreadTeam {
  int workers;
  Index room;
  Arena arena;
  float* buffers;

  ThreadTeam(Index batch, Index pixels, int channels, int sums, Resources resources)
      : workers(workers_for(25.0 * batch * pixels * channels, resources.threads)),
        room(spread_row(sums * Sums<1>::floats(channels))),
        arena(resources.workspace),
        buffers(arena.take(workers * room)) {}

  // Calls work(entry, first, end, buffer) for each block of an output's pixels. Each block reads
  // its first source rows anew, so blocks are as large as a fair share allows.
  template <class Work>
  void for_each_block(Index batch, Index pixels, Work work) const {
    const Index size = round_up(blocks_of(pixels, blocks_of<Index>(8 * workers, batch)), kBatch);
    const Index blocks = blocks_of(pixels, size);
    for_each_item(batch * blocks, workers, [&](Index item, int worker) {
      const Index first = item % blocks * size;
      work(item / blocks, first, std::min(pixels, first + size), buffers + worker * room);
    });
  }
};

// Calls visit(T()) with an integer type as large as the dtype.
template <class Visit>
void with_bits(DType dtype, Visit visit) {
  const int bytes = bytes_of(dtype);
  if (bytes == 1) return visit(uint8_t());
  if (bytes == 2) return visit(uint16_t());
  if (bytes == 4) return visit(uint32_t());
  visit(uint64_t());
}

struct Places {
  Vec x, y;
};

// Stores where the nearest pixels are, and 0 for those outside. Returns the lanes inside.
PANO_INLINE IntVec find_nearest(Places at, const Image& image, Index step, bool wrap,
                                Index* places) {
  IntVec inside, row, column;
  if (wrap) {
    BilinearTaps<Lanes> around(at.x, at.y, image, wrap);
    around.move_to_nearest();
    inside = around.inside(0), row = around.y.low & inside, column = around.x.low & inside;
  } else {
    // The same in a third of the work. A whole half would round 0.49999997 up.
    inside = (at.x >= -0.5f) & (at.x < image.width - 0.5f) & (at.y >= -0.5f) &
             (at.y < image.height - 0.5f);
    row = Lanes::to_int(inside ? at.y + 0.49999997f : Vec{}),
    column = Lanes::to_int(inside ? at.x + 0.49999997f : Vec{});
  }
  const IndexVec found = __builtin_convertvector(row, IndexVec) * image.view.stride[2] +
                         __builtin_convertvector(column, IndexVec) * step;
  std::memcpy(places, &found, sizeof found);
  return inside;
}

}  // namespace pano::cpu::PANO_ISA
