// Each channel's mean and variance over the pixels, in one pass that is bound by memory.
#include <cmath>

#include "cpu/gemm/epilogue.h"

namespace pano::cpu::PANO_ISA {

namespace {

// Short runs of pixels are summed in float32, and those sums in float64.
template <bool WithSquares>
class Moments {
 public:
  Moments(const DeformGeometry& g, int threads, Arena& arena)
      : g_(g),
        row_(round_up(g.channels, kLanes)),
        workers_(workers_for(16.0 * g.batch * g.height * g.width * g.channels, threads)),
        totals_(arena.take<double>(workers_ * g.batch * 2 * row_)) {}

  void add(const View& input) const {
    std::fill_n(totals_, workers_ * g_.batch * 2 * row_, 0.0);
    for_each_span(g_.batch * g_.height, g_.width, 32, workers_,
                  [&](int worker, Index line, int x, int end) {
                    const Block pixels = pixels_of(input, line / g_.height, line % g_.height, x);
                    double* const totals = of(worker, line / g_.height);
                    for_each_vector(g_.channels, [&](int c, int lanes) {
                      // Squares are taken about the run's first pixel, so that a large mean costs
                      // no precision.
                      const Vec origin = WithSquares ? load_some(pixels.data + c, lanes) : Vec{};
                      Vec sum = {}, squares = {};
                      for (int p = 0; p < end - x; ++p) {
                        const Vec value = load_some(pixels.at(p, 0) + c, lanes) - origin;
                        sum += value, squares += value * value;
                      }
                      for (int lane = 0; lane < kLanes; ++lane) {
                        const double start = origin[lane], total = sum[lane] + start * (end - x);
                        totals[c + lane] += total;
                        if (WithSquares)
                          totals[row_ + c + lane] += squares[lane] + start * (sum[lane] + total);
                      }
                    });
                  });
  }

  // Of the values (power 1) or their squares (2), over some channels.
  double mean(Index entry, Range channels, int power) const {
    double total = 0;
    for (int worker = 0; worker < workers_; ++worker) {
      for (int c = channels.first; c < channels.end(); ++c)
        total += of(worker, entry)[(power - 1) * row_ + c];
    }
    return total / (double(channels.count) * g_.height * g_.width);
  }

 private:
  double* of(int worker, Index entry) const {
    return totals_ + (worker * g_.batch + entry) * 2 * row_;
  }

  const DeformGeometry& g_;
  const int row_, workers_;
  double* const totals_;
};

float& element(const View& view, Index entry, int channel) {
  return *pixels_of(view, entry, 0, 0).at(0, channel);
}

}  // namespace

Index global_average(const DeformGeometry& g, const View& input, const View& output,
                     Resources resources) {
  Arena arena(resources.workspace);
  const Moments<false> moments(g, resources.threads, arena);
  if (!resources.workspace) return arena.used();
  moments.add(input);
  for (Index entry = 0; entry < g.batch; ++entry) {
    for (int c = 0; c < g.channels; ++c)
      element(output, entry, c) = float(moments.mean(entry, {c, 1}, 1));
  }
  return arena.used();
}

// The scale and shift that a GroupNorm with the weights of `affine` comes to, for each entry.
Index group_norm_affine(const DeformGeometry& g, const View& input, float epsilon,
                        const Affine& affine, const Affine& output, Resources resources) {
  Arena arena(resources.workspace);
  const Moments<true> moments(g, resources.threads, arena);
  if (!resources.workspace) return arena.used();
  moments.add(input);
  for (Index entry = 0; entry < g.batch; ++entry) {
    for (int group = 0; group < g.groups; ++group) {
      const Range channels = Range::part(g.channels, group, g.groups);
      const double mean = moments.mean(entry, channels, 1);
      const double factor =
          1 / std::sqrt(std::max(moments.mean(entry, channels, 2) - mean * mean, 0.0) + epsilon);
      for (int c = channels.first; c < channels.end(); ++c) {
        const double scale = factor * element(affine.scale, 0, c);
        element(output.scale, entry, c) = float(scale);
        element(output.shift, entry, c) = float(element(affine.shift, 0, c) - mean * scale);
      }
    }
  }
  return arena.used();
}

}  // namespace pano::cpu::PANO_ISA
