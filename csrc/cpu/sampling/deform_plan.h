// How a deformable convolution is cut up for the caches.
//
// A segment is a run of channels that share a weight group and an offset group, and a slot is one
// tap of one segment. For a tile of pixels, a chunk of slots is sampled into cache and multiplied
// at once. Vectors run along a segment's channels or, where it has only one ("planar"), along the
// tile's pixels.
#pragma once

#include <numeric>

#include "cpu/core/runtime.h"
#include "cpu/gemm/gemm.h"

namespace pano::cpu::PANO_ISA {

struct Tile {
  Index entry;
  int y, x, height, width;

  int pixels() const { return height * width; }

  void prefetch(Prefetcher& prefetcher, const View& map, Index channel, int channels) const {
    prefetcher.add(map, map.at(entry, channel, y, x), channels, height, width);
  }

  // LerpIndex a map and a block of [channels, the tile's pixels].
  void read(Block to, const View& map, Index channel, int channels) const {
    for (int row = 0; row < height; ++row) {
      map_row(map, entry, channel, y + row, x).read(to.from(0, row * width), channels, width);
    }
  }
  void write(const View& map, Block from, Index channel, int channels) const {
    for (int row = 0; row < height; ++row) {
      map_row(map, entry, channel, y + row, x).write(from.from(0, row * width), channels, width);
    }
  }
};

// Output rows of some batch entries, whose input is packed together.
struct Round {
  Index first_entry, entries;
  int first_y, height;
};

// Slots of one weight group whose offsets are consecutive channels.
struct Chunk {
  int group, first_slot, slots;
  int first_depth, depth;  // its rows in the group's weights
  int mask_channel;
};

struct DeformPlan : DeformGeometry {
  int segment, segments, segments_per_offset;
  bool planar;
  int lanes, padded_segment;  // the vector length that samples a segment, which it is padded to
  int outputs, padded_outputs, group_depth;  // of a weight group
  int tile_height, tile_width, tile_room, chunk_slots;
  int workers;

  // A tile that also holds its `predicted` offsets is smaller.
  DeformPlan(const DeformGeometry& g, int threads, bool predicted = false) : DeformGeometry(g) {
    segment = std::gcd(channels / groups, channels / offset_groups);
    segments = channels / segment;
    segments_per_offset = segments / offset_groups;
    planar = segment == 1;
    lanes = planar ? 1 : segment <= kLanes / 2 ? 4 : kLanes;
    padded_segment = round_up(segment, lanes);
    outputs = out_channels / groups;
    padded_outputs = round_up(outputs, kLanes);
    group_depth = channels / groups * taps();

    const int slots = segments_per_offset == 1 ? group_depth / segment : taps();
    const int most_slots = std::max(1, (planar ? 64 : 256) / segment);
    chunk_slots = blocks_of(slots, blocks_of(slots, most_slots));

    const double work =
        double(batch) * out_height * out_width * groups * group_depth * (outputs + 32);
    workers = workers_for(work, threads);
    const int widest = planar && !predicted ? 128 : 64;
    tile_width =
        std::min(out_width, round_up(blocks_of(out_width, blocks_of(out_width, widest)), kLanes));
    tile_height = std::clamp((planar && !predicted ? 512 : 192) / tile_width, 1, out_height);
    while (tile_height > 1 && tiles({0, batch, 0, out_height}) < 4 * (workers - 1)) --tile_height;
    tile_room = int(spread_row(tile_height * tile_width));
  }

  Index tiles(const Round& round) const {
    return round.entries * blocks_of(round.height, tile_height) * blocks_of(out_width, tile_width);
  }

  Tile tile(const Round& round, Index index) const {
    const int across = blocks_of(out_width, tile_width),
              down = blocks_of(round.height, tile_height);
    const int x = int(index % across) * tile_width, y = int(index / across % down) * tile_height;
    return {round.first_entry + index / across / down, round.first_y + y, x,
            std::min(tile_height, round.height - y), std::min(tile_width, out_width - x)};
  }

  // The chunk that starts at a slot, counted over all groups.
  Chunk chunk_at(int slot) const {
    const int group_slots = group_depth / segment, done = slot % group_slots, tap = slot % taps();
    const int slots =
        std::min(chunk_slots, segments_per_offset == 1 ? group_slots - done : taps() - tap);
    return {slot / group_slots,
            slot,
            slots,
            done * segment,
            slots * segment,
            slot / taps() / segments_per_offset * taps() + tap};
  }

  template <class Visit>
  void for_each_chunk(int group, Visit visit) const {
    const int group_slots = group_depth / segment;
    for (int slot = group * group_slots; slot < (group + 1) * group_slots;) {
      const Chunk chunk = chunk_at(slot);
      visit(chunk);
      slot += chunk.slots;
    }
  }

  // Room for [rows, the tile's pixels], contiguous along the axis that vectors run along.
  Block take_block(Arena& arena, int rows) const {
    if (planar) return {arena.take(Index(rows) * tile_room), tile_room, 1};
    const Index row = spread_row(round_up(rows, kLanes) + (segment % lanes ? lanes : 0));
    return {arena.take(row * tile_room), 1, row};
  }

  // Where element `index` of a row of the caller's weight, [channel, tap], comes in slot order.
  int depth_of(int index) const {
    const int channel = index / taps(), tap = index % taps();
    return (channel / segment * taps() + tap) * segment + channel % segment;
  }
};

// The weights in float32, each group as [depth, outputs] in panels of columns.
class PackedWeights {
 public:
  PackedWeights(const DeformPlan& plan, Arena& arena)
      : plan_(plan),
        panel_(plan.planar ? plan.padded_outputs : std::min(plan.padded_outputs, kPanel)),
        panels_(blocks_of(plan.outputs, panel_)),
        data_(arena.take(Index(plan.groups) * panels_ * plan.group_depth * panel_)) {}

  void pack(const View& weight) {
    constexpr int kStep = 4 * kLanes;
    const int depth = plan_.group_depth, steps = blocks_of(depth, kStep);
    for_each_item(Index(plan_.groups) * panels_ * steps, plan_.workers, [&](Index item, int) {
      const int first = int(item % steps) * kStep, count = std::min(kStep, depth - first);
      const int panel = int(item / steps % panels_), group = int(item / steps / panels_);
      for (int column = 0; column < panel_; column += kLanes) {
        const int output = panel * panel_ + column;
        if (output >= plan_.outputs) break;
        float block[kStep][kLanes] = {};
        Slice{weight, (Index(group) * plan_.outputs + output) * depth + first, 1, depth}.read(
            {block[0], kLanes, 1}, count, std::min(kLanes, plan_.outputs - output));
        for (int k = 0; k < count; ++k) {
          store(rows(group, plan_.depth_of(first + k), panel).data + column, load(block[k]));
        }
      }
    });
  }

  // [depth, outputs] from `first_depth` on; planar layers have a single panel.
  Block rows(int group, int first_depth, int panel = 0) const {
    const Index row = (Index(group) * panels_ + panel) * plan_.group_depth + first_depth;
    return {data_ + row * panel_, panel_, 1};
  }

  Panels panels(const Chunk& chunk) const {
    return {rows(chunk.group, chunk.first_depth).data, panel_,
            plan_.planar ? kPanel : Index(plan_.group_depth) * panel_};
  }

 private:
  const DeformPlan& plan_;
  int panel_, panels_;
  float* data_;
};

}  // namespace pano::cpu::PANO_ISA
