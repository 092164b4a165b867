// The gradients of position attention. A thread owns a fixed share of one head's keys, and its own
// sums for the queries, which are added up in a fixed order: the same bits every run.

#include "cpu/ops/position_attention.h"

namespace pano::cpu::PANO_ISA {

class PositionBackward {
 public:
  static constexpr int kStripPanels = 128 / kPanel;

  // The rows of a packed block of queries: theirs, the output's gradient, and these two.
  static int log_sum_row(const AttentionSizes& sizes) { return sizes.depth + sizes.channels; }
  static int mean_row(const AttentionSizes& sizes) { return log_sum_row(sizes) + 1; }

  PositionBackward(const AttentionSizes& sizes, const AttentionTensors& tensors,
                   const AttentionTensors& wanted, Arena& arena)
      : sizes_(sizes),
        tensors_(tensors),
        wanted_(wanted),
        keys_(arena, sizes.depth, kStripPanels),
        values_(arena, sizes.channels, kStripPanels),
        key_sums_(arena, sizes.depth, kStripPanels),
        value_sums_(arena, sizes.channels, kStripPanels),
        weights_(arena, kStreamStep, 1),
        grad_scores_(arena, kStreamStep, 1) {
    const int row = round_up(sizes.depth, kLanes);
    key_rows_ = {arena.take(Index(row) * kStripPanels * kPanel), row, 1};
    query_sums = {arena.take(wanted.query.data ? Index(row) * sizes.queries : 0), row, 1};
    outputs_ = {arena.take(Index(sizes.channels) * kStreamStep), kStreamStep, 1};
  }

  void pack(const Head& head, Block block, int first, int count, const float* logsumexp) const {
    const int channels = sizes_.channels;
    const Block upstream = block.from(sizes_.depth, 0);
    head.of(tensors_.query, sizes_.depth, first).read(block, sizes_.depth, count);
    head.of(wanted_.output, channels, first).read(upstream, channels, count);
    std::copy_n(logsumexp + first, count, block.at(log_sum_row(sizes_), 0));
    if (!wanted_.query.data && !wanted_.key.data) return;
    head.of(tensors_.output, channels, first).read(outputs_, channels, count);
    for (int p = 0; p < count; p += kLanes) {
      Vec mean = {};
      for (int c = 0; c < channels; ++c) mean += load(outputs_.at(c, p)) * load(upstream.at(c, p));
      store(block.at(mean_row(sizes_), p), mean);
    }
  }

  void run(const Head& head, Share share, const StreamedOperand& queries, Index slot) const {
    const int strips = blocks_of(share.count, kStripPanels * kPanel);
    for (int strip = 0; strip < strips; ++strip) {
      const Share part(share.count, strip, strips);
      const int first = share.first + part.first;
      keys_.read(head, tensors_.key, first, part.count);
      values_.read(head, tensors_.value, first, part.count);
      std::fill_n(key_rows_.data, key_rows_.row * part.count, 0.0f);
      head.of(tensors_.key, sizes_.depth, first)
          .read(key_rows_.transposed(), sizes_.depth, part.count);
      for (int step = 0; step < queries.steps; ++step) {
        for (int p = 0; p < part.count; p += kPanel) {
          add_block(queries.block(slot, step), step, queries.count(step), p,
                    std::min(kPanel, part.count - p), strip > 0 || p > 0);
        }
      }
      key_sums_.write(head, wanted_.key, first, part.count);
      value_sums_.write(head, wanted_.value, first, part.count);
    }
  }

  Block query_sums;  // [queries, depth]

 private:
  void add_block(Block block, int step, int queries, int p, int keys, bool has_query_sums) const {
    const int depth = sizes_.depth, channels = sizes_.channels, padded = round_up(keys, kLanes);
    const Block upstream = block.from(depth, 0), weights = weights_.panel(0),
                grad_scores = grad_scores_.panel(0);
    const bool moves = wanted_.query.data || wanted_.key.data;
    const float scale = sizes_.scale;
    if (moves)
      gemm(grad_scores, upstream.transposed(), values_.operand(p), queries, keys, channels, false);
    gemm(weights, block.transposed(), keys_.operand(p), queries, keys, depth, false);
    for (int q = 0; q < queries; ++q) {
      const float log_sum = *block.at(log_sum_row(sizes_), q),
                  mean = *block.at(mean_row(sizes_), q);
      for (int k = q * kPanel; k < q * kPanel + padded; k += kLanes) {
        const Vec weight = exp2(load(weights.data + k) * (scale * kLog2E) - log_sum);
        store(weights.data + k, weight);
        if (moves)
          store(grad_scores.data + k, weight * scale * (load(grad_scores.data + k) - mean));
      }
    }
    if (wanted_.key.data)
      gemm(key_sums_.panel(p), block, grad_scores_.operand(0), depth, keys, queries, step > 0);
    if (wanted_.query.data) {
      gemm(query_sums.from(step * kStreamStep, 0), grad_scores, {key_rows_.at(p, 0), key_rows_.row},
           queries, depth, keys, has_query_sums);
    }
    if (wanted_.value.data)
      gemm(value_sums_.panel(p), upstream, weights_.operand(0), channels, keys, queries, step > 0);
  }

  const AttentionSizes& sizes_;
  const AttentionTensors &tensors_, &wanted_;
  Strip keys_, values_, key_sums_, value_sums_, weights_, grad_scores_;
  Block key_rows_, outputs_;
};

Index position_backward(const AttentionSizes& sizes, const AttentionTensors& tensors,
                        Address<float> logsumexp, const AttentionTensors& wanted,
                        Resources resources) {
  const int most = position_workers(sizes, resources.threads);
  const Index maps = sizes.batch * sizes.heads;
  // Heads go side by side where that wastes no more workers than cutting up their keys would.
  const int panels = blocks_of(sizes.keys, kPanel);
  const int together =
      int(std::max(std::gcd<Index>(maps, most), std::min<Index>(maps, most / panels)));
  const int shares = std::min(panels, most / together), count = together * shares;

  Arena arena(resources.workspace);
  const StreamedOperand queries(arena, together, PositionBackward::mean_row(sizes) + 1,
                                sizes.queries);
  std::vector<PositionBackward> workers;
  for (int i = 0; i < count; ++i) workers.emplace_back(sizes, tensors, wanted, arena);
  if (!resources.workspace) return arena.used();

  for (Index first = 0; first < maps; first += together) {
    const Index slots = std::min<Index>(together, maps - first), blocks = slots * queries.steps;
    for_each_run(blocks, count, [&](Index item, int worker) {
      const Index slot = item / queries.steps, map = first + slot;
      const int step = int(item % queries.steps);
      workers[worker].pack(Head(sizes, map), queries.block(slot, step), step * kStreamStep,
                           queries.count(step), logsumexp.data + map * sizes.queries);
    });
    for_each_worker(int(slots) * shares, [&](int worker) {
      const FlushSubnormals flush;
      const int slot = worker / shares;
      workers[worker].run(Head(sizes, first + slot), Share(sizes.keys, worker % shares, shares),
                          queries, slot);
    });
    for_each_run(wanted.query.data ? blocks : 0, count, [&](Index item, int) {
      const Index slot = item / queries.steps;
      const int step = int(item % queries.steps), pixels = queries.count(step);
      const Block total = workers[slot * shares].query_sums.from(step * kStreamStep, 0);
      for (int share = 1; share < shares; ++share) {
        const float* part = workers[slot * shares + share].query_sums.at(step * kStreamStep, 0);
        for (Index i = 0; i < pixels * total.row; i += kLanes)
          store(total.data + i, load(total.data + i) + load(part + i));
      }
      Head(sizes, first + slot)
          .of(wanted.query, sizes.depth, step * kStreamStep)
          .write(total.transposed(), sizes.depth, pixels);
    });
  }
  return arena.used();
}

}  // namespace pano::cpu::PANO_ISA
