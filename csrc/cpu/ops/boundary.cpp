// The largest sample on the line between each two pixels. Parallel lines of one length differ only
// by a shift, so a vector takes those that start side by side, with plain loads.

#include "common/lines.h"
#include "cpu/core/runtime.h"
#include "cpu/core/simd.h"

namespace pano::cpu::PANO_ISA {

Index boundary_forward(const Lines& lines, Address<float> map, Resources resources) {
  const int height = lines.height, width = lines.width, longest = std::max(height, width);
  const Index pixels = Index(height) * width;
  const int workers =
      workers_for(1.0 * lines.batch * pixels * pixels * longest / 4, resources.threads);
  Arena arena(resources.workspace);
  float* padded = arena.take(lines.batch * pixels + kLanes);
  LineSample* lists = arena.take<LineSample>(Index(workers) * longest);
  if (!resources.workspace) return arena.used();
  std::fill_n(std::copy_n(map.data, lines.batch * pixels, padded), kLanes, 0.0f);

  for_each_item(lines.batch * (2 * height - 1), workers, [&](Index item, int worker) {
    const Index entry = item / (2 * height - 1);
    const int down = int(item % (2 * height - 1)) - (height - 1);
    LineSample* samples = lists + Index(worker) * longest;
    for (int across = 1 - width; across < width; ++across) {
      const Line line(down, across, width);
      for (int step = 1; step < line.length; ++step) samples[step] = line.at(step);
      const int end_x = std::min(width, width - across);
      for (int y = std::max(0, -down); y < std::min(height, height - down); ++y) {
        for (int x = std::max(0, -across); x < end_x; x += kLanes) {
          const Index start = y * width + x;
          const float* values = padded + entry * pixels + start;
          Vec best = {};
          IntVec where = {};
          for (int step = 1; step < line.length; ++step) {
            const Vec low = load(values + samples[step].low),
                      high = load(values + samples[step].high);
            const Vec value = low + samples[step].fraction * (high - low);
            where = value > best ? step : where;
            best = value > best ? value : best;
          }
          Index place = (entry * pixels + start) * pixels + start + down * width + across;
          for (int i = 0; i < std::min(kLanes, end_x - x); ++i, place += pixels + 1)
            lines.samples[place] = best[i], lines.steps[place] = short(where[i]);
        }
      }
    }
  });
  return 0;
}

Index boundary_backward(const Lines& lines, Address<float> sums, Resources resources) {
  if (!resources.workspace) return 1;
  const int height = lines.height, width = lines.width;
  const Index pixels = Index(height) * width;
  for_each_item(
      lines.batch * height, workers_for(30.0 * lines.batch * pixels * pixels, resources.threads),
      [&](Index row, int) {
        const int y = int(row % height);
        Index place = row * width * pixels;
        for (int x = 0; x < width; ++x) {
          float* start = sums.data + row * pixels + y * width + x;
          for (int end_y = 0; end_y < height; ++end_y) {
            for (int end_x = 0; end_x < width; ++end_x, ++place) {
              const float given = lines.samples[place];
              if (given == 0 || lines.steps[place] == 0) continue;
              const LineSample sample = Line(end_y - y, end_x - x, width).at(lines.steps[place]);
              start[sample.low] += given * (1 - sample.fraction);
              start[sample.high] += given * sample.fraction;
            }
          }
        }
      });
  return 0;
}

}  // namespace pano::cpu::PANO_ISA
