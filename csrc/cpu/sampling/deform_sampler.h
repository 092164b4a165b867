// Locates and samples the slots of a tile, for the forward and the backward pass.
#pragma once

#include "common/bilinear.h"
#include "cpu/core/math.h"
#include "cpu/sampling/deform_window.h"

namespace pano::cpu::PANO_ISA {

class Sampler {
 public:
  Sampler(const DeformPlan& plan, const DeformTensors& tensors, const Window& window, Arena& arena)
      : plan_(plan), tensors_(tensors), window_(window), prefetcher_(arena.take<Prefetcher>(1)) {
    const int room = plan.tile_room;
    y_ = arena.take<int32_t>(room);
    x_ = arena.take<int32_t>(room);
    offsets_ = {arena.take(Index(2) * plan.chunk_slots * room), room, 1};
    scales_ = {arena.take(Index(plan.chunk_slots) * room), room, 1};
    for (auto& each : places) each = arena.take<int32_t>(room);
    for (auto& each : weights) each = arena.take(room);
    fraction_y = arena.take(room);
    fraction_x = arena.take(room);
  }

  void begin(const Tile& tile) {
    tile_ = tile;
    pixels = tile.pixels();
    for (int row = 0; row < tile.height; ++row) {
      std::fill_n(y_ + row * tile.width, tile.width, tile.y + row);
      std::iota(x_ + row * tile.width, x_ + (row + 1) * tile.width, tile.x);
    }
    const int spare = round_up(pixels, kLanes) - pixels;
    std::fill_n(y_ + pixels, spare, 0);
    std::fill_n(x_ + pixels, spare, 0);
  }

  // This tile's offsets and gates come from a predictor's [channels, pixels], not from the tensors.
  void use_predicted(Block predicted, float limit) { predicted_ = predicted, limit_ = limit; }

  void read_offsets(const Chunk& chunk) {
    // Lanes past the tile's end get an offset that samples nothing.
    for (int row = 0; pixels % kLanes && row < 2 * chunk.slots; ++row) {
      store(offsets_.at(row, pixels / kLanes * kLanes), splat(1e30f));
      store(scales_.at(row / 2, pixels / kLanes * kLanes), Vec{});
    }
    if (predicted_.data) return read_predicted(chunk);
    tile_.read(offsets_, tensors_.offset, 2 * Index(chunk.mask_channel), 2 * chunk.slots);
    if (tensors_.mask.data) tile_.read(scales_, tensors_.mask, chunk.mask_channel, chunk.slots);
  }

  // What `read_offsets` will need after this chunk, and the next tile's input after its last.
  Prefetcher* prepare_after(const Chunk& chunk, const Tile& next_tile) {
    const int slot = (chunk.first_slot + chunk.slots) % (plan_.segments * plan_.taps());
    const Tile& tile = slot ? tile_ : next_tile;
    const Chunk next = plan_.chunk_at(slot);
    prefetcher_->clear();
    tile.prefetch(*prefetcher_, tensors_.offset, 2 * Index(next.mask_channel), 2 * next.slots);
    tile.prefetch(*prefetcher_, tensors_.mask, next.mask_channel, next.slots);
    if (!slot && !plan_.planar) window_.prefetch(*prefetcher_, tile, 0);
    return prefetcher_;
  }

  Prefetcher* prepare_plane_after(const Chunk& chunk, int slot) {
    const int next = (chunk.first_slot + slot + 1) / plan_.taps();
    prefetcher_->clear();
    if (next < plan_.segments) window_.prefetch(*prefetcher_, tile_, next);
    return prefetcher_;
  }

  PANO_INLINE Vec scale(int slot, int pixel) const {
    return tensors_.mask.data || predicted_.data ? load(scales_.at(slot, pixel)) : splat(1);
  }

  // Fills the public arrays for the chunk's slot `slot`. Planar windows use places 0 and 2 only.
  template <bool Planar, bool Backward>
  void locate(const Chunk& chunk, int slot) {
    const DeformGeometry g = plan_;
    const Window window = window_;
    const int tap = (chunk.first_slot + slot) % g.taps();
    const int first_row = int(window.first_row_of(tile_.entry));
    IntVec missed = {}, lowest = IntVec{} + g.height, highest = IntVec{} - 1;
    for (int p = 0, end = pixels; p < end; p += kLanes) {
      const auto [rows, columns] = neighbours_at(g, tap, slot, p);
      const IntVec top = rows.low - window.first_y;
      const IntVec upper = rows.low_inside & Lanes::in_range(top, window.height);
      const IntVec lower = rows.high_inside & Lanes::in_range(top + 1, window.height);
      missed |= (rows.low_inside ^ upper) | (rows.high_inside ^ lower);
      // Unsigned, since the places of corners outside may overflow before they are dropped.
      const auto put = [&](int corner, IntVec x, IntVec inside) {
        const BitsVec row = BitsVec(top) + (first_row + corner / 2);
        store(places[corner] + p, IntVec(window.place(row, BitsVec(x))) & inside);
      };
      if constexpr (Planar) {
        const IntVec either = columns.low_inside | columns.high_inside;
        put(0, columns.low, upper & either);
        put(2, columns.low, lower & either);
      } else {
        put(0, columns.low, upper & columns.low_inside);
        put(1, columns.high, upper & columns.high_inside);
        put(2, columns.low, lower & columns.low_inside);
        put(3, columns.high, lower & columns.high_inside);
      }
      Vec shares[4];
      corner_weights(rows.fraction, columns.fraction, scale(slot, p), shares);
      for (int corner = 0; corner < 4; ++corner) store(weights[corner] + p, shares[corner]);
      if constexpr (Backward) {
        store(fraction_y + p, rows.fraction);
        store(fraction_x + p, columns.fraction);
        lowest = ((upper | lower) & (top < lowest)) ? top : lowest;
        highest = ((upper | lower) & (top >= highest)) ? top + 1 : highest;
      }
    }
    any_missed_ = any(missed);
    if constexpr (Backward) {
      int low = g.height, high = -1;
      for (int lane = 0; lane < kLanes; ++lane) {
        low = std::min(low, lowest[lane]), high = std::max(high, highest[lane]);
      }
      reached = {first_row + std::max(low, 0), first_row + std::min(high + 1, g.height)};
    }
  }

  // Fills `samples`, [the chunk's depth, pixels], with the masked samples.
  void sample(const Chunk& chunk, Block samples) {
    read_offsets(chunk);
    for (int slot = 0; slot < chunk.slots; ++slot) {
      const float* source = window_.segment((chunk.first_slot + slot) / plan_.taps());
      const Block target = samples.from(slot * plan_.segment, 0);
      if (plan_.planar) {
        prepare_plane_after(chunk, slot);
        locate<true, false>(chunk, slot);
        sample_pixels(source, target.data);
      } else {
        locate<false, false>(chunk, slot);
        plan_.lanes == 4 ? sample_channels<4>(source, target)
                         : sample_channels<kLanes>(source, target);
      }
      if (any_missed_) sample_beyond_window(chunk, slot, target);
    }
  }

  PANO_INLINE void gather_corners(const float* plane, int pixel, Vec* corners) const {
    gather_pairs(plane, places[0] + pixel, corners[0], corners[1]);
    gather_pairs(plane, places[2] + pixel, corners[2], corners[3]);
  }

  int pixels = 0;
  int32_t* places[4];
  float *weights[4], *fraction_y, *fraction_x;
  Window::Touched reached;  // the window's rows that the slot reads, if first < last

 private:
  using Axis = Neighbours<Lanes>;

  // As `_moves` in nn/deform.py.
  void read_predicted(const Chunk& chunk) const {
    const int first_gate = 2 * plan_.offset_groups * plan_.taps(), count = pixels;
    copy(offsets_, predicted_.from(2 * chunk.mask_channel, 0), 2 * chunk.slots, count);
    copy(scales_, predicted_.from(first_gate + chunk.mask_channel, 0), chunk.slots, count);
    const Vec limit = splat(limit_);
    for (int slot = 0; slot < chunk.slots; ++slot) {
      float *dy = offsets_.at(2 * slot, 0), *dx = offsets_.at(2 * slot + 1, 0),
            *gate = scales_.at(slot, 0);
      for (int p = 0; p < count; p += kLanes) {
        for (float* offset : {dy + p, dx + p}) {
          const Vec value = load(offset), capped = value > limit ? limit : value;
          store(offset, capped < -limit ? -limit : capped);
        }
        store(gate + p, 2 * sigmoid(load(gate + p)));
      }
    }
  }

  PANO_INLINE std::pair<Axis, Axis> neighbours_at(const DeformGeometry& g, int tap, int slot,
                                                  int p) const {
    const Vec dy = load(offsets_.at(2 * slot, p)), dx = load(offsets_.at(2 * slot + 1, p));
    return {neighbours<Lanes>(g.tap_row(load<IntVec>(y_ + p), tap), dy, g.height, false),
            neighbours<Lanes>(g.tap_column(load<IntVec>(x_ + p), tap), dx, g.width, g.wrap)};
  }

  void sample_pixels(const float* plane, float* target) const {
    const Sampler self = *this;  // A copy, which stores through `target` cannot alias.
    const int lines = prefetcher_->share(blocks_of(pixels, kLanes));
    for (int p = 0; p < self.pixels; p += kLanes) {
      self.prefetcher_->advance(lines);
      Vec corners[4], total = {};
      self.gather_corners(plane, p, corners);
      for (int c = 0; c < 4; ++c) total += corners[c] * load(self.weights[c] + p);
      store(target + p, total);
    }
  }

  // A last vector may run past the segment, into what the next slot overwrites.
  template <int N>
  void sample_channels(const float* source, Block target) const {
    const Sampler self = *this;
    const Index step = window_.place_step;
    const auto run = [&](auto channels, auto step) {
#pragma GCC unroll 4
      for (int p = 0; p < self.pixels; ++p) {
        const float* corners[4];
        float shares[4];
        for (int c = 0; c < 4; ++c) {
          corners[c] = source + self.places[c][p] * Index(step), shares[c] = self.weights[c][p];
        }
        for (int lane = 0; lane < channels; lane += N) {
          Floats<N> total = load<Floats<N>>(corners[0] + lane) * shares[0];
          for (int c = 1; c < 4; ++c) total += load<Floats<N>>(corners[c] + lane) * shares[c];
          store(target.data + p * target.column + lane, total);
        }
      }
    };
    const std::integral_constant<int, N> one_vector;
    if (step == N) return run(one_vector, one_vector);
    plan_.padded_segment == N ? run(one_vector, step) : run(plan_.padded_segment, step);
  }

  // Redoes, from the caller's tensor, the samples that reach past a band of a very large image.
  void sample_beyond_window(const Chunk& chunk, int slot, Block target) const {
    const int tap = (chunk.first_slot + slot) % plan_.taps();
    const Index channel = Index(chunk.first_slot + slot) / plan_.taps() * plan_.segment;
    for (int p = 0; p < pixels; p += kLanes) {
      const auto [rows, columns] = neighbours_at(plan_, tap, slot, p);
      for (int corner = 0; corner < 4; ++corner) {
        const IntVec y = corner / 2 ? rows.high : rows.low;
        const IntVec x = corner % 2 ? columns.high : columns.low;
        const IntVec missed = (corner / 2 ? rows.high_inside : rows.low_inside) &
                              (corner % 2 ? columns.high_inside : columns.low_inside) &
                              ~Lanes::in_range(y - window_.first_y, window_.height);
        for (int lane = 0; lane < std::min(kLanes, pixels - p); ++lane) {
          for (int first = 0; missed[lane] && first < plan_.segment; first += kLanes) {
            const int count = std::min(kLanes, plan_.segment - first);
            float values[kLanes];
            map_row(tensors_.input, tile_.entry, channel + first, y[lane], x[lane])
                .read({values, 1, 0}, count, 1);
            for (int c = 0; c < count; ++c) {
              *target.at(first + c, p + lane) += values[c] * weights[corner][p + lane];
            }
          }
        }
      }
    }
  }

  const DeformPlan& plan_;
  const DeformTensors& tensors_;
  const Window& window_;
  Prefetcher* prefetcher_;
  Tile tile_ = {};
  int32_t *y_, *x_;
  Block offsets_, scales_, predicted_ = {};
  float limit_ = 0;
  bool any_missed_ = false;
};

}  // namespace pano::cpu::PANO_ISA
