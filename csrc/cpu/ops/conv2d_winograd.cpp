// A 3×3 convolution through Winograd's F(4×4, 3×3): 36 GEMMs do a quarter of the direct work.
//
// Each thread takes a tile of cells through all three stages: a small one if the weights stay in
// the L2 cache. With heavy weights and few cells the threads share each stage, to read a weight
// once. A uint8 input is transformed into int16, which halves the GEMMs' work again.
#include "common/bilinear.h"
#include "cpu/gemm/epilogue.h"
#include "cpu/gemm/packed.h"
#include "cpu/gemm/winograd.h"

namespace pano::cpu::PANO_ISA {

namespace {

constexpr int kComponents = 36;
// As in ops/fused/packing.py, which keeps the sums of such a chunk within 32 bits.
constexpr int kInt16Gain = 2, kInt16Chunk = 256;

// The transformed inputs and outputs of some cells: [component, cell, channel].
struct Tile {
  Block inputs, outputs;
  Index input_component, output_component;

  Tile(const DeformGeometry& g, int words, int cells, Arena& arena)
      : input_component(spread_row(cells * spread_row(words))),
        output_component(spread_row(cells * spread_row(g.out_channels))) {
    inputs = {arena.take(kComponents * input_component), spread_row(words), 1};
    outputs = {arena.take(kComponents * output_component), spread_row(g.out_channels), 1};
  }
};

class Worker {
 public:
  Worker(const Convolution& convolution, const Epilogue& epilogue, Arena& arena)
      : g_(convolution.geometry),
        input_(convolution.input),
        epilogue_(epilogue),
        bias_(convolution.weights.bias),
        down_(winograd_cells(g_.out_height, g_.dilation_h)),
        across_(winograd_cells(g_.out_width, g_.dilation_w)),
        zero_point_(convolution.weights.left.zero_point),
        gemm_(without_bias(convolution.weights), 0,
              input_.dtype == kUInt8 ? kInt16Chunk / 2 : kLongestChunk, arena),
        zeros_(arena.take(g_.channels)),
        results_(take_sums(arena, 16, g_.out_channels)) {
    if (zeros_) std::memset(zeros_, zero_point_, g_.channels * sizeof(float));
  }

  void transform_input(const Tile& tile, Index cell, int place) const {
    input_.dtype == kUInt8 ? transform<uint8_t>(tile, cell, place)
                           : transform<float>(tile, cell, place);
  }

  template <class T>
  void transform(const Tile& tile, Index cell, int place) const {
    constexpr bool kWhole = std::is_integral_v<T>;
    const Pixels at = origin(cell);
    const Vec shift = splat(-kInt16Gain * zero_point_);
    const T* taps[6][6];
    for (int i = 0, y = at.y - g_.padding_h; i < 6; ++i, y += g_.dilation_h) {
      for (int j = 0, x = at.x - g_.padding_w; j < 6; ++j, x += g_.dilation_w) {
        const bool inside =
            ScalarLanes::in_range(y, g_.height) && ScalarLanes::in_range(x, g_.width);
        taps[j][i] =
            inside ? pixels_of<T>(input_, at.entry, y, x).data : reinterpret_cast<T*>(zeros_);
      }
    }
    const Index component = tile.input_component;
    for_each_vector(g_.channels, [&](int c, int lanes) __attribute__((always_inline)) {
      Vec half[6][6];
      for (int j = 0; j < 6; ++j) {
        Vec d[6];
#pragma GCC unroll 6
        for (int i = 0; i < 6; ++i) {
          d[i] = load_some(taps[j][i] + c, lanes);
          if (kWhole) d[i] = d[i] * float(kInt16Gain) + shift;
        }
        winograd_input(d);
#pragma GCC unroll 6
        for (int i = 0; i < 6; ++i) half[i][j] = d[i];
      }
      float* target = tile.inputs.at(place, kWhole ? c / 2 : c);
      for (int i = 0; i < 6; ++i) {
        winograd_input(half[i]);
#pragma GCC unroll 6
        for (int j = 0; j < 6; j += 2, target += 2 * component) {
          kWhole ? store_shorts(target, half[i][j], target + component, half[i][j + 1])
                 : (store(target, half[i][j]), store(target + component, half[i][j + 1]));
        }
      }
    });
  }

  // ask(prefetcher) may add what the thread needs next.
  template <class Ask>
  void gemm(const Tile& tile, int cells, int component, Range outputs, Ask ask) const {
    const Block sums = {tile.outputs.data + component * tile.output_component + outputs.first,
                        tile.outputs.row, 1};
    const auto fill = [&](Block, Range depths) {
      ask(gemm_.prefetcher(), depths);
      return Block{tile.inputs.data + component * tile.input_component + depths.first,
                   tile.inputs.row, 1};
    };
    gemm_.run(sums, cells, outputs, fill, component);
  }

  void transform_output(const Tile& tile, Index cell, int place) const {
    const Index component = tile.output_component;
    const Block results = results_;
    for (int c = 0; c < g_.out_channels; c += kLanes) {
      const float* source = tile.outputs.at(place, c);
      Vec half[4][6];
      for (int i = 0; i < 6; ++i) {
        Vec m[6];
#pragma GCC unroll 6
        for (int j = 0; j < 6; ++j, source += component) m[j] = load(source);
        winograd_output(m);
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) half[j][i] = m[j];
      }
      const Vec bias = load(bias_ + c);
      for (int j = 0; j < 4; ++j) {
        winograd_output(half[j]);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) store(results.at(4 * i + j, c), half[j][i] + bias);
      }
    }
    Pixels at = origin(cell);
    for (int i = 0; i < 4 && at.y < g_.out_height; ++i, at.y += g_.dilation_h)
      finish(epilogue_, at, {0, g_.out_channels}, results.from(4 * i, 0));
  }

  void prefetch_input(Prefetcher& prefetcher, Index cell) const {
    const Pixels at = origin(cell);
    const int fresh = g_.dilation_w == 1 ? 2 : 0;  // The cell before has read the others.
    for (int i = 0, y = at.y - g_.padding_h; i < 6; ++i, y += g_.dilation_h)
      prefetch_row(prefetcher, input_,
                   {at.entry, y, at.x - g_.padding_w + fresh, 6 - fresh, at.step}, g_.channels);
  }

  void prefetch_output(Prefetcher& prefetcher, Index cell) const {
    Pixels at = origin(cell);
    for (int i = 0; i < 4; ++i, at.y += g_.dilation_h) {
      prefetch_row(prefetcher, epilogue_.output, at, g_.out_channels);
      if (epilogue_.residual.data != epilogue_.output.data)
        prefetch_row(prefetcher, epilogue_.residual, at, g_.out_channels);
    }
  }

 private:
  static PackedMatrix without_bias(PackedMatrix weights) { return weights.bias = nullptr, weights; }

  static void prefetch_row(Prefetcher& prefetcher, const View& map, Pixels at, int channels) {
    if (!map.data || map.stride[1] != 1) return;
    const Index size = bytes_of(map.dtype);
    prefetcher.add(map.data, size * map.at(at.entry, 0, at.y, at.x), size * channels, at.count,
                   size * at.step * map.stride[3]);
  }

  // The first row of a cell's outputs.
  Pixels origin(Index cell) const {
    const Index line = cell / across_;
    const int x = winograd_origin(int(cell % across_), g_.dilation_w);
    return {line / down_, winograd_origin(int(line % down_), g_.dilation_h), x,
            std::min(4, blocks_of(g_.out_width - x, g_.dilation_w)), g_.dilation_w};
  }

  const DeformGeometry g_;
  const View& input_;
  const Epilogue& epilogue_;
  const float* const bias_;
  const int down_, across_, zero_point_;
  const PackedGemm gemm_;
  float* const zeros_;
  const Block results_;
};

void run_private_tile(const Worker& worker, const Tile& tile, Index first, int count, Index next,
                      int outputs) {
  for (int p = 0; p < count; ++p) worker.transform_input(tile, first + p, p);
  for (int m = 0; m < kComponents; ++m) {
    worker.gemm(tile, count, m, {0, outputs}, [&](Prefetcher& prefetcher, Range depths) {
      const Range share = Range::part(2 * count, m, kComponents);
      for (int p = share.first; !depths.first && p < share.end(); ++p)
        p < count ? worker.prefetch_output(prefetcher, first + p)
                  : worker.prefetch_input(prefetcher, next + p - count);
    });
  }
  for (int p = 0; p < count; ++p) worker.transform_output(tile, first + p, p);
}

void run_shared_tile(const std::vector<Worker>& workers, const Tile& tile, Index first, int count,
                     const PackedMatrix& weights) {
  const int team = int(workers.size());
  for_each_run(count, team, [&](Index p, int worker) {
    workers[worker].transform_input(tile, first + p, int(p));
  });
  const int blocks = blocks_of(weights.outputs, 512);
  for_each_in_runs(kComponents * blocks, team, [&](Index item, Index, int worker) {
    const FlushSubnormals flush;
    const int m = int(item / blocks);
    const Range outputs = Range::part(weights.outputs, item % blocks, blocks, kPackedPanel);
    workers[worker].gemm(tile, count, m, outputs, [&](Prefetcher& prefetcher, Range depths) {
      if (depths.end() == weights.depth) return;
      prefetcher.add(tile.inputs.data, 4 * (m * tile.input_component + depths.end()),
                     4 * depths.count, count, 4 * tile.inputs.row);
    });
  });
  for_each_run(count, team, [&](Index p, int worker) {
    workers[worker].transform_output(tile, first + p, int(p));
  });
}

}  // namespace

Index conv2d_winograd(const Convolution& convolution, const Epilogue& epilogue,
                      Resources resources) {
  const DeformGeometry& g = convolution.geometry;
  const Index cells = g.batch * winograd_cells(g.out_height, g.dilation_h) *
                      winograd_cells(g.out_width, g.dilation_w);
  const Index weights = Index(convolution.weights.depth) * g.out_channels;  // words
  const int team = workers_for(double(cells) * kComponents * weights, resources.threads);
  const bool heavy = weights > 128 * 128, shared = heavy && cells < 24 * team;
  const int most = shared ? 192 : heavy ? 96 : weights > 64 * 80 ? 24 : 12;
  const Index tiles = round_up(blocks_of(cells, most), shared ? 1 : team);
  const int tile_cells = round_up(int(blocks_of(cells, tiles)), kTileRows);

  Arena arena(resources.workspace);
  std::vector<Worker> workers;
  std::vector<Tile> buffers;
  for (int i = 0; i < team; ++i) workers.emplace_back(convolution, epilogue, arena);
  for (int i = 0; i < (shared ? 1 : team); ++i)
    buffers.emplace_back(g, convolution.weights.depth, tile_cells, arena);
  if (!resources.workspace) return arena.used();

  const auto count_from = [&](Index first) {
    return int(std::min<Index>(tile_cells, cells - first));
  };
  if (shared) {
    for (Index first = 0; first < cells; first += tile_cells)
      run_shared_tile(workers, buffers[0], first, count_from(first), convolution.weights);
    return arena.used();
  }
  for_each_in_runs(blocks_of(cells, tile_cells), team, [&](Index item, Index next, int worker) {
    const FlushSubnormals flush;
    run_private_tile(workers[worker], buffers[worker], item * tile_cells,
                     count_from(item * tile_cells), next * tile_cells, g.out_channels);
  });
  return arena.used();
}

}  // namespace pano::cpu::PANO_ISA
