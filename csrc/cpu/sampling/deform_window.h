// Rows of the input in float32, laid out for sampling without a branch; or sums in that layout.
//
// A place is a pixel's number. The first places are zeros, where corners outside the image read.
// Pixels hold all padded segments, as in a channels-last map. Planar windows instead keep each
// channel's row together, with a border column on each side (zero, or the first column again if the
// image wraps), so that a row's two corners always adjoin.
#pragma once

#include "cpu/sampling/deform_plan.h"

namespace pano::cpu::PANO_ISA {

class Window {
 public:
  static Index row_bytes(const DeformPlan& plan) {
    return sizeof(float) * row_places(plan) * plan.segments * plan.padded_segment;
  }

  // One that is not `stored` only numbers the places, as any other of as many rows does.
  Window(const DeformPlan& plan, Arena& arena, Index rows, bool stored = true) : plan_(plan) {
    place_step = plan.planar ? 1 : plan.segments * plan.padded_segment;
    segment_step_ = plan.planar ? row_places(plan) : plan.padded_segment;
    pitch_ = row_places(plan), first_place_ = 2;
    Index floats = (first_place_ + rows * pitch_) * place_step;
    // With all channels of a row together, the rows that a worker never reaches take no memory.
    const Index joint_row = spread_row(segment_step_ * plan.segments);
    joint_ = !plan.planar || (rows + 1) * joint_row <= INT32_MAX;
    if (plan.planar && joint_) {
      pitch_ = first_place_ = joint_row;
      floats = (rows + 1) * joint_row;
    } else if (plan.planar) {
      segment_step_ = spread_row(floats);
      floats = segment_step_ * plan.segments;
    }
    data_ = stored ? arena.take(floats) : nullptr;
  }

  // Sets what the window holds: the same rows of several batch entries.
  void cover(const Round& round, int first_input_row, int input_rows) {
    first_entry_ = round.first_entry;
    entries_ = round.entries;
    first_y = first_input_row;
    height = input_rows;
    touched = {};
    if (data_) clear_places(0, first_place_);
  }

  Index rows() const { return entries_ * height; }
  Index first_row_of(Index entry) const { return (entry - first_entry_) * height; }
  float* segment(int index) const { return data_ + index * segment_step_; }

  template <class Int>
  PANO_INLINE Int place(Int row, Int x) const {
    return row * int(pitch_) + x + int(first_place_ + plan_.planar);
  }

  // What a tile's samples read of a segment, or of all if not planar, unless their offsets are
  // large.
  void prefetch(Prefetcher& prefetcher, const Tile& tile, int segment_index) const {
    const int margin = plan_.planar ? 6 : 4;
    const int last_tap = plan_.taps() - 1;
    const int top = std::max(plan_.tap_row(tile.y, 0) - margin - first_y, 0);
    const int bottom =
        std::min(plan_.tap_row(tile.y + tile.height - 1, last_tap) + margin + 2 - first_y, height);
    const int left = std::max(plan_.tap_column(tile.x, 0) - margin, 0);
    const int right =
        std::min(plan_.tap_column(tile.x + tile.width - 1, last_tap) + margin + 2, plan_.width);
    const Index bytes = place_step * sizeof(float);
    if (left >= right || !data_) return;
    const Index first = segment_index * segment_step_ +
                        place<Index>(first_row_of(tile.entry) + top, left) * place_step;
    prefetcher.add(data_, first * Index(sizeof(float)), (right - left) * bytes, bottom - top,
                   pitch_ * bytes);
  }

  void pack(const View& input) {
    for_each_part(plan_.workers, [&](const Part& part) {
      if (place_step == 4 && input.stride[3] == 1) return interleave(input, part);
      if (plan_.padded_segment != plan_.segment) clear_places(part.place, part.width);
      for_each_run(part, [&](Block block, int channel, int channels) {
        map_row(input, part.entry, channel, part.y, part.x).read(block, channels, part.width);
      });
      for (int channel = part.channel; plan_.planar && channel < part.end_channel; ++channel) {
        float* row = segment(channel) + part.place;
        row[-1] = 0;
        row[plan_.width] = plan_.wrap ? row[0] : 0;
      }
    });
  }

  // Rows [first, last) of a window of sums hold values; the others were never written.
  struct Touched {
    Index first = 0, last = 0;
  };

  void touch(Index first, Index last) {
    if (touched.first == touched.last) touched = {first, first};
    const auto clear = [&](Index from, Index to) {
      if (from < to) clear_places(first_place_ + from * pitch_, (to - from) * pitch_);
    };
    clear(first, touched.first);
    clear(touched.last, last);
    touched = {std::min(first, touched.first), std::max(last, touched.last)};
  }

  // Writes the total of several windows of sums over the same rows, added in a fixed order.
  static void unpack(const View& gradient, const std::vector<Window*>& windows) {
    const DeformPlan& plan = windows[0]->plan_;
    windows[0]->for_each_part(plan.workers, [&](const Part& part) {
      const Window* total = nullptr;
      for (const Window* each : windows) {
        if (part.row < each->touched.first || part.row >= each->touched.last) continue;
        total ? total->add(*each, part) : void(total = each);
      }
      float zero = 0;
      if (!total) {
        return map_row(gradient, part.entry, part.channel, part.y, part.x)
            .write({&zero, 0, 0}, part.end_channel - part.channel, part.width);
      }
      for (int c = part.channel; plan.planar && plan.wrap && c < part.end_channel; ++c) {
        total->segment(c)[part.place] += total->segment(c)[part.place + plan.width];
      }
      total->for_each_run(part, [&](Block block, int channel, int channels) {
        map_row(gradient, part.entry, channel, part.y, part.x).write(block, channels, part.width);
      });
    });
  }

  Index place_step;
  int first_y = 0, height = 0;
  Touched touched;

 private:
  // What a thread copies at once: some channels of a row if planar, else some pixels of a row.
  struct Part {
    Index row, entry, place;
    int y, x, width, channel, end_channel;
  };

  // Rows a power of two apart would all fall into the same cache sets.
  static Index row_places(const DeformPlan& plan) {
    return plan.width + (plan.planar ? 2 : plan.width / 11);
  }

  template <class Visit>
  void for_each_part(int workers, Visit visit) const {
    const int width = plan_.planar ? plan_.width : 1024;
    const int channels = plan_.planar ? 128 : plan_.channels;
    const int across = blocks_of(plan_.width, width), deep = blocks_of(plan_.channels, channels);
    // Even shares of consecutive rows keep each thread's streams long.
    for_each_worker(workers, [&](int worker) {
      for (int channel = 0; channel < deep * channels; channel += channels) {
        const Index parts = rows() * across;
        for (Index each = parts * worker / workers; each < parts * (worker + 1) / workers; ++each) {
          const Index row = each / across;
          const int x = int(each % across) * width;
          visit(Part{row, first_entry_ + row / height, place<Index>(row, x),
                     first_y + int(row % height), x, std::min(width, plan_.width - x), channel,
                     std::min(channel + channels, plan_.channels)});
        }
      }
    });
  }

  // Calls visit(block [channels, pixels], first channel, channels) for each run without padding.
  template <class Visit>
  void for_each_run(const Part& part, Visit visit) const {
    if (plan_.planar) {
      return visit(Block{segment(part.channel) + part.place, segment_step_, 1}, part.channel,
                   part.end_channel - part.channel);
    }
    const int run = plan_.padded_segment == plan_.segment ? plan_.channels : plan_.segment;
    for (int channel = 0; channel < plan_.channels; channel += run) {
      float* first = segment(channel / plan_.segment) + part.place * place_step;
      visit(Block{first, 1, place_step}, channel, run);
    }
  }

  // Packs up to four planes, such as an RGB image's, which are too few for a transposing copy.
  void interleave(const View& input, const Part& part) const {
    constexpr int kStep = 256;
    float planes[4][kStep] = {};
    for (int x = 0; x < part.width; x += kStep) {
      const int count = std::min(kStep, part.width - x);
      map_row(input, part.entry, 0, part.y, part.x + x)
          .read({planes[0], kStep, 1}, plan_.channels, count);
      float* __restrict target = data_ + 4 * (part.place + x);
      for (int i = 0; i < count; ++i) {
        for (int c = 0; c < 4; ++c) target[4 * i + c] = planes[c][i];
      }
    }
  }

  void add(const Window& other, const Part& part) const {
    const Index floats = plan_.planar ? part.width + 1 : part.width * place_step;
    for (int c = part.channel; c < (plan_.planar ? part.end_channel : 1); ++c) {
      float* __restrict target = segment(c) + part.place * place_step;
      const float* __restrict source = other.segment(c) + part.place * place_step;
      for (Index i = 0; i < floats; ++i) target[i] += source[i];
    }
  }

  void clear_places(Index first, Index count) const {
    for (int plane = 0; plane < (joint_ ? 1 : plan_.segments); ++plane) {
      std::fill_n(segment(plane) + first * place_step, count * place_step, 0.0f);
    }
  }

  const DeformPlan& plan_;
  float* data_;
  bool joint_;
  Index segment_step_, pitch_, first_place_, first_entry_ = 0, entries_ = 0;
};

// How many whole batch entries to pack at once: enough small ones to occupy every worker.
inline Index entries_per_round(const DeformPlan& plan, Index window_bytes) {
  const Index entry_bytes = Window::row_bytes(plan) * plan.height;
  return std::clamp<Index>(window_bytes / 4 / entry_bytes, 1, plan.batch);
}

}  // namespace pano::cpu::PANO_ISA
