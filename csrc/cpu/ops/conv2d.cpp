// Convolution as a GEMM with patches that are gathered into the cache, bound by that GEMM.
//
// A thread owns a tile of pixels and a block of outputs. Three taps along one axis go through
// Winograd's transform where the weights were packed for it, which halves the work.
#include "cpu/gemm/epilogue.h"
#include "cpu/gemm/packed.h"
#include "cpu/gemm/patches.h"
#include "cpu/gemm/winograd.h"

namespace pano::cpu::PANO_ISA {

namespace {

// A cell is one output pixel, or four along Winograd's axis. The geometry is one group's.
struct Plan : Convolution {
  int cells_down, cells_across, tile_cells, output_blocks, workers;
  Index tiles;  // of an entry

  Plan(const Convolution& convolution, int threads) : Convolution(convolution) {
    DeformGeometry& g = geometry;
    g.channels /= g.groups;
    cells_down =
        algorithm == kWinogradDown ? winograd_cells(g.out_height, g.dilation_h) : g.out_height;
    cells_across =
        algorithm == kWinogradAcross ? winograd_cells(g.out_width, g.dilation_w) : g.out_width;
    const Index count = Index(cells_down) * cells_across;
    const Index depth = Index(weights.depth) * weights.components * g.groups;
    // Reading a weight from memory costs as much as using it eight times.
    workers = workers_for(2.0 * (g.batch * count + 8) * depth * (weights.outputs + 32), threads);
    // Weights that stay in the cache allow small tiles, which do too.
    const bool light = depth * weights.outputs <= 1 << 16;
    const int most_cells = (algorithm ? 96 : 192) / (light ? 2 : algorithm ? 1 : kNarrowness);
    output_blocks = blocks_of(weights.outputs, algorithm ? 128 : 256 * kNarrowness);
    tiles = blocks_of(count, most_cells);
    while (g.batch * tiles * blocks() % workers && g.batch * tiles * blocks() < 16 * workers) {
      output_blocks < weights.outputs / kPackedPanel ? ++output_blocks : ++tiles;
    }
    tile_cells = round_up(int(blocks_of(count, tiles)), kTileRows);
    tiles = blocks_of(count, tile_cells);
  }

  int blocks() const { return output_blocks * geometry.groups; }
  int y_of(int cell) const {
    return algorithm == kWinogradDown ? winograd_origin(cell, geometry.dilation_h) : cell;
  }
  int x_of(int cell) const {
    return algorithm == kWinogradAcross ? winograd_origin(cell, geometry.dilation_w) : cell;
  }

  // Calls visit(entry, cell row, cell columns, place in the tile) for each row that a tile has.
  template <class Visit>
  int for_each_row(Index tile, Visit visit) const {
    const Index entry = tile / tiles, first = tile % tiles * tile_cells;
    const int count = int(std::min<Index>(tile_cells, Index(cells_down) * cells_across - first));
    int row = int(first / cells_across), column = int(first % cells_across);
    for (int done = 0; done < count; ++row, column = 0) {
      const Range columns = {column, std::min(count - done, cells_across - column)};
      visit(entry, row, columns, done);
      done += columns.count;
    }
    return count;
  }
};

class Worker {
 public:
  Worker(const Plan& plan, const Epilogue& epilogue, Arena& arena)
      : plan_(plan),
        g_(plan.geometry),
        epilogue_(epilogue),
        gemm_(plan.weights, plan.tile_cells, plan.algorithm ? 96 : kLongestChunk, arena),
        sums_(
            take_sums(arena, Index(plan.weights.components) * plan.tile_cells,
                      blocks_of(blocks_of(plan.weights.outputs, kPackedPanel), plan.output_blocks) *
                          std::min(kPackedPanel, plan.weights.outputs))) {}

  void run(Index tile, int block, Index next_tile) const {
    const int group = block / plan_.output_blocks;
    const Range outputs = Range::part(plan_.weights.outputs, block % plan_.output_blocks,
                                      plan_.output_blocks, kPackedPanel);
    const Range channels = {group * plan_.weights.outputs + outputs.first, outputs.count};
    View input = plan_.input;
    input.data = static_cast<float*>(input.data) + group * g_.channels;
    const int cells = plan_.for_each_row(tile, [](Index, int, Range, int) {});
    const TileEpilogue in_tiles = tile_epilogue(tile, channels);
    const auto fill = [&](Block left, Range depths) {
      if (depths.end() < plan_.weights.depth) {
        prefetch_input(input, tile, depths.end());
      } else {
        if (!in_tiles.output.data && g_.groups == 1) prefetch_output(tile, channels);
        if (next_tile != tile) prefetch_input(plan_.input, next_tile, 0);
      }
      return left_operand(input, tile, depths, left);
    };
    gemm_.run(sums_, cells, outputs, fill, group, in_tiles);
    if (in_tiles.output.data) return;
    plan_.for_each_row(tile, [&](Index entry, int row, Range columns, int place) {
      const Block sums = sums_.from(place, 0);
      plan_.algorithm
          ? transform_output(entry, row, columns, channels, gemm_.bias(group) + outputs.first, sums)
          : finish(epilogue_, {entry, row, columns.first, columns.count}, channels, sums);
    });
  }

 private:
  // A tile runs on from row to row, so its pixels must be evenly spaced.
  TileEpilogue tile_epilogue(Index tile, Range channels) const {
    for (const View* map : {&epilogue_.output, &epilogue_.residual}) {
      if (map->data && map->stride[2] != g_.out_width * map->stride[3]) return {};
    }
    const Pixels pixels = {tile / plan_.tiles, 0, int(tile % plan_.tiles * plan_.tile_cells), 0};
    return plan_.algorithm ? TileEpilogue{} : in_registers(epilogue_, pixels, channels);
  }

  Block left_operand(const View& input, Index tile, Range depths, Block left) const {
    const Affine& prologue = plan_.prologue;
    if (prologue.scale.data || prologue.shift.data) {
      const int count =
          plan_.for_each_row(tile, [&](Index entry, int row, Range columns, int place) {
            const Pixels pixels = {entry, row, columns.first, columns.count};
            apply_affine(prologue, left.from(place, 0), pixels.of(input, depths), pixels, depths);
          });
      activate(plan_.prologue_activation, left, count, depths);
      return left;
    }
    if (lies_in_place()) {
      const Block first =
          pixels_of(input, tile / plan_.tiles, 0, tile % plan_.tiles * plan_.tile_cells);
      return {first.data + depths.first, first.row, 1};
    }
    if (is_padding(tile, depths)) return {};
    plan_.for_each_row(tile, [&](Index entry, int row, Range columns, int place) {
      plan_.algorithm ? transform_input(input, entry, row, columns, depths, left.from(place, 0))
                      : gather_patches(g_, input, entry, row, columns.first, columns.count, depths,
                                       left.from(place, 0), gemm_.padding());
    });
    return left;
  }

  // Rows a multiple of 1 KB apart would crowd a few cache sets, which a tall tile cannot afford.
  bool lies_in_place() const {
    const Index* stride = plan_.input.stride;
    return g_.taps() == 1 && g_.stride_h * g_.stride_w == 1 && !g_.padding_h && !g_.padding_w &&
           g_.out_width == g_.width && g_.out_height <= g_.height &&
           stride[2] == g_.width * stride[3] && (stride[3] % 256 || kNarrowness > 1);
  }

  int row_depth() const { return plan_.algorithm ? g_.channels : g_.kernel_w * g_.channels; }

  // With a large dilation, whole kernel rows lie above or below the input.
  bool is_padding(Index tile, Range depths) const {
    if (plan_.algorithm == kWinogradDown || !plan_.weights.skips_padding) return false;
    const int above = depths.first / row_depth() * g_.dilation_h - g_.padding_h;
    const int below = (depths.end() - 1) / row_depth() * g_.dilation_h - g_.padding_h;
    bool outside = true;
    plan_.for_each_row(tile, [&](Index, int row, Range, int) {
      outside &= row * g_.stride_h + below < 0 || row * g_.stride_h + above >= g_.height;
    });
    return outside;
  }

  // A kernel's later columns read what its first one did.
  void prefetch_input(const View& input, Index tile, int first_depth) const {
    const int end_depth = std::min(first_depth + gemm_.chunk(), plan_.weights.depth),
              row_depth = this->row_depth();
    plan_.for_each_row(tile, [&](Index entry, int row, Range columns, int) {
      const int left = plan_.x_of(columns.first) * g_.stride_w - g_.padding_w;
      const int reach = (plan_.algorithm == kWinogradAcross ? 5 : g_.kernel_w - 1) * g_.dilation_w;
      const int right = plan_.x_of(columns.end() - 1) * g_.stride_w - g_.padding_w + reach;
      const int x = std::max(left, 0), width = std::min(right + 1, g_.width) - x;
      for (int i = first_depth / row_depth; i * row_depth < end_depth; ++i) {
        const int from = std::max(first_depth - i * row_depth, 0);
        const int to = std::min(end_depth - i * row_depth, g_.channels);
        for (int k = 0; from < to && width > 0 && k < (plan_.algorithm == kWinogradDown ? 6 : 1);
             ++k) {
          const int y = plan_.y_of(row) * g_.stride_h + (i + k) * g_.dilation_h - g_.padding_h;
          if (ScalarLanes::in_range(y, g_.height))
            gemm_.prefetcher().add(input, input.at(entry, from, y, x), to - from, 1, width);
        }
      }
    });
  }

  void prefetch_output(Index tile, Range channels) const {
    plan_.for_each_row(tile, [&](Index entry, int row, Range columns, int) {
      const int x = plan_.x_of(columns.first);
      const int last = plan_.x_of(columns.end() - 1) +
                       (plan_.algorithm == kWinogradAcross ? 3 * g_.dilation_w : 0);
      for (int k = 0; k < (plan_.algorithm == kWinogradDown ? 4 : 1); ++k) {
        const int y = plan_.y_of(row) + k * g_.dilation_h;
        prefetch(gemm_.prefetcher(), epilogue_, {entry, y, x, std::min(last + 1, g_.out_width) - x},
                 channels);
      }
    });
  }

  // Depth runs over kernel rows, then channels. A run may spoil the start of the next.
  void transform_input(const View& input, Index entry, int row, Range columns, Range depths,
                       Block left) const {
    static constexpr float kZeros[128] = {};
    const int down = plan_.algorithm == kWinogradDown ? g_.dilation_h : 0,
              across = down ? 0 : g_.dilation_w;
    const Index component = plan_.tile_cells * left.row;
    const int channels = g_.channels, height = g_.height, width = g_.width;
    const Index row_step = input.stride[2], step = input.stride[3];
    for (int i = depths.first / channels; i * channels < depths.end(); ++i) {
      const int from = std::max(depths.first - i * channels, 0);
      const int count = std::min(depths.end() - i * channels, channels) - from;
      const int y = plan_.y_of(row) + i * g_.dilation_h - g_.padding_h;
      const float* map = pixels_of(input, entry, 0, 0).data + from;
      const bool rows_inside = y >= 0 && y + 5 * down < height;
      int x = plan_.x_of(columns.first) - g_.padding_w, phase = across ? columns.first % across : 0;
      for (int p = 0; p < columns.count; ++p, ++x) {
        const float* taps[6];
        const Index first = y * row_step + x * step, next = down * row_step + across * step;
        if (rows_inside && x >= 0 && x + 5 * across < width) {
#pragma GCC unroll 6
          for (int k = 0; k < 6; ++k) taps[k] = map + first + k * next;
        } else {
#pragma GCC unroll 6
          for (int k = 0; k < 6; ++k) {
            const bool inside = ScalarLanes::in_range(y + k * down, height) &&
                                ScalarLanes::in_range(x + k * across, width);
            taps[k] = inside ? map + first + k * next : kZeros;
          }
        }
        float* target = left.at(p, i * channels + from - depths.first);
        for_each_vector(count, [&](int c, int lanes) __attribute__((always_inline)) {
          Vec d[6];
#pragma GCC unroll 6
          for (int k = 0; k < 6; ++k) d[k] = load_some(taps[k] + c, lanes);
          winograd_input(d);
#pragma GCC unroll 6
          for (int k = 0; k < 6; ++k) store(target + c + k * component, d[k]);
        });
        if (++phase == across) phase = 0, x += 3 * across;
      }
    }
  }

  void transform_output(Index entry, int row, Range columns, Range channels, const float* bias,
                        Block sums) const {
    const Index component = plan_.tile_cells * sums.row;
    for (int p = 0; p < columns.count; ++p) {
      for (int c = 0; c < channels.count; c += kLanes) {
        float* place = sums.at(p, c);
        Vec m[6];
#pragma GCC unroll 6
        for (int k = 0; k < 6; ++k) m[k] = load(place + k * component);
        winograd_output(m);
        const Vec term = load(bias + c);
#pragma GCC unroll 4
        for (int k = 0; k < 4; ++k) store(place + k * component, m[k] + term);
      }
    }
    if (plan_.algorithm == kWinogradDown) {
      for (int k = 0, y = plan_.y_of(row); k < 4 && y < g_.out_height; ++k, y += g_.dilation_h)
        finish(epilogue_, {entry, y, columns.first, columns.count}, channels,
               sums.from(k * plan_.tile_cells, 0));
      return;
    }
    const int dilation = g_.dilation_w;
    const auto finish_cells = [&](int first, int count, int cell_step, int step) {
      for (int k = 0, x = plan_.x_of(first); k < 4 && x < g_.out_width; ++k, x += dilation) {
        const Pixels pixels = {entry, row, x, std::min(count, blocks_of(g_.out_width - x, step)),
                               step};
        float* results = sums.at(k * plan_.tile_cells + first - columns.first, 0);
        finish(epilogue_, pixels, channels, {results, sums.row * cell_step, 1});
      }
    };
    // Outputs are evenly spaced over cells a dilation apart, and over those within one.
    if (dilation <= 4) {
      for (int cell = columns.first; cell < std::min(columns.first + dilation, columns.end());
           ++cell)
        finish_cells(cell, blocks_of(columns.end() - cell, dilation), dilation, 4 * dilation);
      return;
    }
    for (int cell = columns.first, run; cell < columns.end(); cell += run)
      finish_cells(cell, run = std::min(columns.end() - cell, dilation - cell % dilation), 1, 1);
  }

  const Plan& plan_;
  const DeformGeometry g_;
  const Epilogue& epilogue_;
  const PackedGemm gemm_;
  const Block sums_;
};

}  // namespace

Index conv2d(const Convolution& convolution, const Epilogue& epilogue, Resources resources) {
  const Plan plan(convolution, resources.threads);
  Arena arena(resources.workspace);
  std::vector<Worker> workers;
  for (int i = 0; i < plan.workers; ++i) workers.emplace_back(plan, epilogue, arena);
  if (!resources.workspace) return arena.used();

  const int blocks = plan.blocks();
  for_each_in_runs(plan.geometry.batch * plan.tiles * blocks, plan.workers,
                   [&](Index item, Index next, int worker) {
                     const FlushSubnormals flush;
                     workers[worker].run(item / blocks, int(item % blocks), next / blocks);
                   });
  return arena.used();
}

}  // namespace pano::cpu::PANO_ISA
