// The two GEMMs behind channel and fast attention; ops/attention/gram_attention.py defines them.
// Each passes over its maps once, a strip of pixels at a time, and scales pixels while in cache.

#include "cpu/core/math.h"
#include "cpu/core/runtime.h"
#include "cpu/gemm/gemm.h"

namespace pano::cpu::PANO_ISA {

constexpr float kShortestNorm = 1e-12f;
constexpr int kDepthStep = 128;  // keeps a panel of the right operand in the L1 cache

// A strip of a map as [channels, pixels].
class PixelBlock {
 public:
  PixelBlock(Arena& arena, int channels, int pixels)
      : channels(channels),
        block{arena.take(channels * spread_row(pixels)), spread_row(pixels), 1} {}

  void read(const View& map, Index entry, Index first, int count) const {
    for (int c = 0; count % kLanes && c < channels; ++c)
      store(block.at(c, count / kLanes * kLanes), Vec{});
    map_pixels(map, entry, 0, first).read(block, channels, count);
  }

  Vec dot(const PixelBlock& other, int p) const {
    Vec total = {};
    for (int c = 0; c < channels; ++c) total += load(block.at(c, p)) * load(other.block.at(c, p));
    return total;
  }

  // Scales a vector of pixels to unit length, and returns the lengths that they had.
  Vec normalise(int p) const {
    const Vec norm = square_root(dot(*this, p)), factor = inverse(norm);
    for (int c = 0; c < channels; ++c) store(block.at(c, p), load(block.at(c, p)) * factor);
    return norm;
  }

  static Vec inverse(Vec norm) { return 1 / (norm < kShortestNorm ? splat(kShortestNorm) : norm); }

  const int channels;
  const Block block;
};

// As long as half an L2 cache holds, for long streams from memory, and a multiple of `workers` of
// them.
inline int strip_length(const MatrixSizes& sizes, int workers) {
  const int longest = std::clamp((96 << 10) / (sizes.rows + sizes.columns), 192, 1024);
  const int strips = round_up(blocks_of(sizes.pixels, longest), workers);
  return round_up(blocks_of(sizes.pixels, strips), 64);
}

// Vectors run along the left map's channels, so the sums are held transposed.
class GramWorker {
 public:
  GramWorker(const MatrixSizes& sizes, bool symmetric, int strip, Arena& arena)
      : sizes_(sizes),
        symmetric_(symmetric),
        strip_(strip),
        left_(arena, sizes.rows, strip),
        right_(arena, symmetric ? 0 : sizes.columns, strip),
        prefetcher_(arena.take<Prefetcher>(1)) {
    const Index row = spread_row(sizes.rows);
    turned_ = {arena.take(row * strip), row, 1};
    sums_ = {arena.take(row * sizes.columns), row, 1};
  }

  void run(const View& left, const View& right, Index entry, int first, int end,
           float* result) const {
    const int rows = sizes_.rows, columns = sizes_.columns;
    std::fill_n(sums_.data, sums_.row * columns, 0.0f);
    if (rows % kLanes) std::fill_n(turned_.data, turned_.row * strip_, 0.0f);
    for (; first < end; first += strip_) {
      const int count = std::min(strip_, end - first);
      left_.read(left, entry, first, count);
      for (int p = 0; sizes_.unit && p < count; p += kLanes) left_.normalise(p);
      copy(turned_.transposed(), left_.block, rows, count);
      // Values that are used once need no copy.
      Block operand = symmetric_ ? left_.block : map_pixels(right, entry, 0, first).in_place();
      const bool streams = !symmetric_ && operand.data && rows <= kPanel;
      if (!symmetric_ && !streams) right_.read(right, entry, first, count), operand = right_.block;
      const bool by_pixel = streams && operand.column != 1;
      const int step = streams && !by_pixel
                           ? count
                           : blocks_of(count, blocks_of(count, by_pixel ? 48 : kDepthStep));
      for (int p = 0; p < count; p += step) {
        prefetcher_->clear();
        if (by_pixel) {
          const Index bytes = operand.column * sizeof(float);
          prefetcher_->add(operand.data, (p + step) * bytes, columns * sizeof(float), step, bytes);
        }
        for (int j = 0; j < rows; j += kPanel) {
          const int width = std::min(kPanel, rows - j);
          gemm(sums_.from(0, j), operand.from(0, p), {turned_.at(p, j), turned_.row},
               symmetric_ ? j + width : columns, width, std::min(step, count - p), true,
               prefetcher_);
        }
      }
    }
    for (int j = kPanel; symmetric_ && j < rows; j += kPanel) {
      copy(sums_.from(j, 0), sums_.from(0, j).transposed(), std::min(kPanel, rows - j), j);
    }
    copy(Block{result, columns, 1}, symmetric_ ? sums_ : sums_.transposed(), rows, columns);
  }

 private:
  const MatrixSizes& sizes_;
  bool symmetric_;
  int strip_;
  PixelBlock left_, right_;
  Prefetcher* prefetcher_;
  Block turned_, sums_;
};

Index gram(const MatrixSizes& sizes, const View& left, const View& right, bool symmetric, int parts,
           Address<float> sums, Resources resources) {
  const Index items = parts * sizes.batch;
  const int count = int(std::min<Index>(items, resources.threads));
  Arena arena(resources.workspace);
  std::vector<GramWorker> workers;
  for (int i = 0; i < count; ++i)
    workers.emplace_back(sizes, symmetric, strip_length(sizes, parts), arena);
  if (!resources.workspace) return arena.used();

  for_each_item(items, count, [&](Index item, int worker) {
    const auto start = [&](Index part) { return int(sizes.pixels * part / parts); };
    const Index part = item / sizes.batch;
    workers[worker].run(left, right, item % sizes.batch, start(part), start(part + 1),
                        sums.data + item * sizes.rows * sizes.columns);
  });
  return arena.used();
}

class MixWorker {
 public:
  MixWorker(const MatrixSizes& sizes, const MixTensors& tensors, int strip, Arena& arena)
      : sizes_(sizes),
        tensors_(tensors),
        input_(arena, sizes.columns, strip),
        output_(arena, sizes.rows, strip),
        through_(arena, tensors.through.data ? sizes.rows : 0, strip) {}

  void run(Index entry, int first, int count) const {
    const int rows = sizes_.rows, columns = sizes_.columns;
    const Slice output = map_pixels(tensors_.output, entry, 0, first);
    for (int term = 0; term < 2 && tensors_.maps[term].data; ++term) {
      input_.read(tensors_.maps[term], entry, first, count);
      for (int p = 0; sizes_.unit && p < count; p += kLanes) input_.normalise(p);
      const View& view = tensors_.matrices[term];
      const Block matrix = {static_cast<float*>(view.data) + entry * view.stride[0], view.stride[1],
                            view.stride[2]};
      if (gemm_in_place(output.in_place(), matrix, count)) return;
      for (int k = 0; k < columns; k += kDepthStep) {
        gemm(output_.block, matrix.from(0, k), {input_.block.at(k, 0), input_.block.row}, rows,
             count, std::min(kDepthStep, columns - k), term > 0 || k > 0);
      }
    }
    if (tensors_.through.data) take_back(entry, first, count);
    output.write(output_.block, rows, count);
  }

 private:
  // A shallow GEMM is quicker than its copy, so it goes straight to the caller's float32 tensor.
  bool gemm_in_place(Block output, Block matrix, int count) const {
    const int rows = sizes_.rows, columns = sizes_.columns;
    if (columns > kPanel || !output.data || tensors_.through.data || tensors_.maps[1].data)
      return false;
    if (output.column == 1 && count % kLanes == 0) {
      for (int i = 0; i < rows; i += kTileRows) {
        gemm(output.from(i, 0), matrix.from(i, 0), {input_.block.data, input_.block.row},
             std::min(kTileRows, rows - i), count, columns, false);
      }
      return true;
    }
    if (output.row != 1 || matrix.row != 1 || rows % kLanes) return false;
    for (int p = 0; p < count; p += kTileRows) {
      gemm(output.transposed().from(p, 0), input_.block.transposed().from(p, 0),
           {matrix.data, matrix.column}, std::min(kTileRows, count - p), rows, columns, false);
    }
    return true;
  }

  void take_back(Index entry, int first, int count) const {
    through_.read(tensors_.through, entry, first, count);
    for (int p = 0; p < count; p += kLanes) {
      const Vec norm = through_.normalise(p), factor = PixelBlock::inverse(norm);
      const Vec along = norm < kShortestNorm ? Vec{} : through_.dot(output_, p);
      for (int c = 0; c < sizes_.rows; ++c) {
        float* target = output_.block.at(c, p);
        store(target, (load(target) - along * load(through_.block.at(c, p))) * factor);
      }
    }
  }

  const MatrixSizes& sizes_;
  const MixTensors& tensors_;
  PixelBlock input_, output_, through_;
};

Index mix(const MatrixSizes& sizes, const MixTensors& tensors, Resources resources) {
  const double work = double(sizes.batch) * sizes.pixels * (sizes.rows + 16) * (sizes.columns + 16);
  const int count = workers_for(work, resources.threads), strip = strip_length(sizes, count);
  Arena arena(resources.workspace);
  std::vector<MixWorker> workers;
  for (int i = 0; i < count; ++i) workers.emplace_back(sizes, tensors, strip, arena);
  if (!resources.workspace) return arena.used();

  // Even shares of pixels, since a few long strips would not divide evenly.
  for_each_span(sizes.batch, blocks_of(sizes.pixels, kCacheLine), strip / kCacheLine, count,
                [&](int worker, Index entry, int first_line, int end_line) {
                  const FlushSubnormals flush;
                  const int first = first_line * kCacheLine;
                  workers[worker].run(entry, first,
                                      std::min(end_line * kCacheLine, sizes.pixels) - first);
                });
  return arena.used();
}

}  // namespace pano::cpu::PANO_ISA
