// LayerNorm, 1×1, depthwise and 1×1 convolutions, or some of them, in one pass: MobileNet's block,
// a transformer's feed-forward, a separable convolution. Its GEMMs bound it.
//
// A thread walks down a strip of columns, and keeps only the rows of the wide hidden feature map
// that the depthwise window spans. Without the last layer, it also takes a block of channels.
#include <numeric>
#include <optional>

#include "cpu/gemm/depthwise.h"
#include "cpu/gemm/packed.h"
#include "cpu/gemm/standardize.h"

namespace pano::cpu::PANO_ISA {

namespace {

struct Plan : InvertedResidual {
  int hidden, span, workers, blocks, block_channels, strips, strip_columns;
  Index bands;

  Plan(const InvertedResidual& layers, int threads) : InvertedResidual(layers) {
    const DeformGeometry& g = geometry;
    hidden = g.channels, span = (g.kernel_h - 1) * g.dilation_h + 1;
    const double inputs = double(g.height) * g.width, outputs = double(g.out_height) * g.out_width;
    workers = workers_for(g.batch * hidden *
                              (inputs * (expand.depth + 16) +
                               outputs * (project.outputs + 4 * g.taps() * depthwise.group)),
                          threads);
    blocks = expand.weights && !project.weights ? blocks_of(hidden, 128) : 1;
    block_channels =
        std::min(hidden, blocks_of(blocks_of(hidden, kPackedPanel), blocks) * kPackedPanel);
    // The rows in the window stay in the L2 cache.
    const int fitting = 1 << 16 / (span * g.stride_w * block_channels);
    strips = blocks_of(g.out_width, std::clamp(fitting, 64, 256));
    // Bands let a thread read what it wrote, but each cut repeats some rows of the first GEMM.
    const int repeated = expand.weights ? span - g.stride_h : 0;
    const bool cheap = repeated * workers * 8 <= g.height;
    const Index shares = g.batch * (cheap ? 1 : strips * blocks);
    bands = std::min<Index>(g.out_height,
                            shares < 8 * workers ? workers / std::gcd<Index>(workers, shares) : 1);
    strip_columns = blocks_of(blocks_of(g.out_width, 8), strips) * 8;
  }

  // The input columns that some output columns read.
  Range read_by(Range columns) const {
    const DeformGeometry& g = geometry;
    const int first = std::clamp(columns.first * g.stride_w - g.padding_w, 0, g.width);
    const int end =
        (columns.end() - 1) * g.stride_w - g.padding_w + (g.kernel_w - 1) * g.dilation_w + 1;
    return {first, std::clamp(end, first, g.width) - first};
  }
};

class Worker {
 public:
  Worker(const Plan& plan, const Epilogue& epilogue, Arena& arena)
      : plan_(plan), g_(plan.geometry), epilogue_(epilogue) {
    if (plan.expand.weights) {
      widest_ = (plan.strip_columns - 1) * g_.stride_w + (g_.kernel_w - 1) * g_.dilation_w + 1;
      expand_.emplace(plan.expand, widest_, plan.expand.depth, arena);
      ring_ = take_sums(arena, Index(plan.span) * widest_, plan.block_channels);
    }
    if (plan.project.weights) project_.emplace(plan.project, plan.strip_columns, 256, arena);
    sums_ =
        take_sums(arena, plan.strip_columns, project_ ? plan.project.outputs : plan.block_channels);
  }

  void run(Index entry, Range rows, Range columns, Range channels) const {
    const Range wider = plan_.read_by(columns);
    for (int y = rows.first, expanded = 0; y < rows.end(); ++y) {
      const int top = y * g_.stride_h - g_.padding_h;
      InputRows source = input_rows(g_, plan_.input, entry, y, 0);
      const Pixels pixels = {entry, y, columns.first, columns.count};
      if (expand_) {
        for (expanded = std::max(expanded, top); expanded < std::min(top + plan_.span, g_.height);
             ++expanded)
          expand({entry, expanded, wider.first, wider.count}, channels, pixels);
        source.step = ring_.row, source.first_x = wider.first;
        for (int i = 0; i < g_.kernel_h; ++i) {
          if (source.rows[i]) source.rows[i] = hidden_row(top + i * g_.dilation_h).data;
        }
      }
      project_ ? project(source, pixels) : filter(source, pixels, channels);
    }
  }

 private:
  Block hidden_row(int y) const { return ring_.from(y % plan_.span * widest_, 0); }

  void expand(Pixels pixels, Range channels, Pixels outputs) const {
    if (!pixels.count) return;
    const Range depths = {0, plan_.expand.depth};
    const View& input = plan_.input;
    const float* const bounds = bounds_of(plan_.activation);
    expand_->run(hidden_row(pixels.y), pixels.count, channels,
                 [&](Block left, Range) {
                   expand_->prefetcher().add(input,
                                             input.at(pixels.entry, 0, pixels.y + 1, pixels.x),
                                             depths.count, 1, pixels.count);
                   if (!project_) prefetch(expand_->prefetcher(), epilogue_, outputs, channels);
                   if (plan_.epsilon < 0) return pixels.of(input, depths);
                   standardize(left, pixels.of(input, depths), pixels.count, depths.count,
                               plan_.epsilon, [](Vec x, int, int) { return x; });
                   return left;
                 },
                 0, {{}, {}, bounds});
    if (!bounds) activate(plan_.activation, hidden_row(pixels.y), pixels.count, channels);
  }

  // A few pixels at a time, which then end while they are in the L1 cache.
  void filter(const InputRows& source, Pixels pixels, Range channels) const {
    const int most = 8 * g_.dilation_w * std::max(1, 256 / channels.count);
    for (int x = pixels.x; x < pixels.x + pixels.count; x += most) {
      const int count = std::min(most, pixels.x + pixels.count - x);
      depthwise_row(g_, plan_.depthwise, source, {x, count}, channels, sums_);
      finish(epilogue_, {pixels.entry, pixels.y, x, count}, channels, sums_);
    }
  }

  void project(InputRows& source, Pixels pixels) const {
    const Range outputs = {0, plan_.project.outputs};
    const TileEpilogue in_tiles = in_registers(epilogue_, pixels, outputs);
    project_->run(
        sums_, pixels.count, outputs,
        [&](Block left, Range depths) {
          if (!depths.first) prefetch(project_->prefetcher(), epilogue_, pixels, outputs);
          if (!plan_.depthwise.weights) return hidden_row(pixels.y).from(0, depths.first);
          if (!expand_) prefetch_next_rows(pixels, depths);
          for (int i = 0; depths.first && i < g_.kernel_h; ++i) {
            if (source.rows[i]) source.rows[i] += project_->chunk();
          }
          depthwise_row(g_, plan_.depthwise, source, {pixels.x, pixels.count}, depths, left);
          return left;
        },
        0, in_tiles);
    if (!in_tiles.output.data) finish(epilogue_, pixels, outputs, sums_);
  }

  void prefetch_next_rows(Pixels pixels, Range channels) const {
    const Range wider = plan_.read_by({pixels.x, pixels.count});
    const Index first =
        plan_.input.at(pixels.entry, channels.first,
                       pixels.y * g_.stride_h - g_.padding_h + plan_.span, wider.first);
    project_->prefetcher().add(plan_.input, first, channels.count, g_.stride_h, wider.count);
  }

  const Plan& plan_;
  const DeformGeometry g_;
  const Epilogue& epilogue_;
  std::optional<PackedGemm> expand_, project_;
  int widest_ = 0;
  Block ring_ = {}, sums_;
};

}  // namespace

// Without `project`, the epilogue has the depthwise layer's activation.
Index inverted_residual(const InvertedResidual& layers, const Epilogue& epilogue,
                        Resources resources) {
  const Plan plan(layers, resources.threads);
  const DeformGeometry& g = plan.geometry;
  Arena arena(resources.workspace);
  std::vector<Worker> workers;
  for (int i = 0; i < plan.workers; ++i) workers.emplace_back(plan, epilogue, arena);
  if (!resources.workspace) return arena.used();

  for_each_item(g.batch * plan.strips * plan.blocks * plan.bands, plan.workers,
                [&](Index item, int worker) {
                  const FlushSubnormals flush;
                  const Index strip = item / plan.blocks, band = strip / plan.strips;
                  workers[worker].run(
                      band / plan.bands, Range::part(g.out_height, band % plan.bands, plan.bands),
                      Range::part(g.out_width, strip % plan.strips, plan.strips, 8),
                      Range::part(plan.hidden, item % plan.blocks, plan.blocks, kPackedPanel));
                });
  return arena.used();
}

}  // namespace pano::cpu::PANO_ISA
