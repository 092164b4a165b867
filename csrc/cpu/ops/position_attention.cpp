// Position attention, bound by its GEMMs.
//
// A thread owns a strip of one side (queries going forward, keys going back), with vectors along
// its pixels, so that a softmax needs no sums across lanes. It walks the other side in packed
// blocks, and each block of the attention matrix lives and dies in the L1 cache. Logarithms are to
// base 2.

#include "cpu/ops/position_attention.h"

namespace pano::cpu::PANO_ISA {

class PositionForward {
 public:
  static constexpr int kStripPanels = 192 / kPanel;

  PositionForward(const AttentionSizes& sizes, Arena& arena)
      : sizes_(sizes),
        queries_(arena, sizes.depth, kStripPanels),
        totals_(arena, sizes.channels, kStripPanels),
        weights_(arena, kStreamStep, 1),
        largest_(arena.take(kStripPanels * kPanel)),
        sums_(arena.take(kStripPanels * kPanel)) {}

  template <Operands Kind>
  void run(const Head& head, Share share, const StreamedOperand& keys, Index slot,
           const AttentionTensors& tensors, const View& bias, float* logsumexp) {
    const int depth = sizes_.depth, padded = round_up(share.count, kLanes);
    queries_.read(head, tensors.query, share.first, share.count);
    for (int p = 0; p < padded; p += kLanes) queries_.scale(p, splat(sizes_.scale * kLog2E));
    for (int p = 0; Kind == kBf16 && p < padded; p += kPanel)
      round_rows_to_bf16(queries_.panel(p), depth, kPanel);
    const auto words = [](int count) { return Kind == kBf16 ? (count + 1) / 2 : count; };
    std::fill_n(largest_, padded, -3e38f);
    std::fill_n(sums_, padded, 0.0f);
    for (int step = 0; step < keys.steps; ++step) {
      const Block block = keys.block(slot, step);
      const int count = keys.count(step);
      for (int p = 0; p < padded; p += kPanel) {
        const int width = std::min(kPanel, padded - p);
        if (bias.data) {
          const Index first = bias.at(head.entry, head.index, step * kStreamStep, share.first + p);
          Slice{bias, first, bias.stride[2], 1}.read(weights_.panel(0), count, width);
        }
        gemm<Kind>(weights_.panel(0), block.transposed(), queries_.operand(p), count, width,
                   words(depth), bias.data);
        for (int lane = 0; lane < width; lane += kLanes) weigh<Kind>(p + lane, count, step > 0);
        gemm<Kind>(totals_.panel(p), block.from(depth, 0), weights_.operand(0), sizes_.channels,
                   width, words(count), step > 0);
      }
    }
    for (int p = 0; p < padded; p += kLanes) {
      totals_.scale(p, 1 / load(sums_ + p));
      store(sums_ + p, load(largest_ + p) + log2(load(sums_ + p)));
    }
    totals_.write(head, tensors.output, share.first, share.count);
    if (logsumexp) std::copy_n(sums_, share.count, logsumexp + share.first);
  }

 private:
  // Turns a vector of queries' scores into weights below their largest so far.
  template <Operands Kind>
  void weigh(int pixel, int keys, bool has_totals) const {
    float* const column = weights_.panel(0).data + pixel % kPanel;
    constexpr int kTogether = 4;
    for (int k = keys; k % kTogether; ++k) store(column + k * kPanel, splat(-INFINITY));
    const Vec before = load(largest_ + pixel);
    Vec most[kTogether] = {before, before, before, before}, sum = {};
    for (int k = 0; k < keys; k += kTogether) {
#pragma GCC unroll 4
      for (int i = 0; i < kTogether; ++i)
        most[i] = at_least(most[i], load(column + (k + i) * kPanel));
    }
    const Vec largest = at_least(at_least(most[0], most[1]), at_least(most[2], most[3]));
    const Vec fade = exp2(before - largest);
    for (int k = 0; k < keys; k += kTogether) {
      Vec weights[kTogether];
#pragma GCC unroll 4
      for (int i = 0; i < kTogether; ++i) weights[i] = load(column + (k + i) * kPanel) - largest;
      exp2_or_zero(weights);
#pragma GCC unroll 4
      for (int i = 0; i < kTogether; ++i) {
        if (Kind != kBf16) store(column + (k + i) * kPanel, weights[i]);
        if (Kind == kBf16 && i % 2)
          store(column + (k + i) / 2 * kPanel, zip_to_bf16(weights[i - 1], weights[i]));
      }
      sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
    }
    if (has_totals && any(largest > before)) totals_.scale(pixel, fade);
    store(largest_ + pixel, largest);
    store(sums_ + pixel, load(sums_ + pixel) * fade + sum);
  }

  const AttentionSizes& sizes_;
  Strip queries_, totals_, weights_;
  float *largest_, *sums_;
};

Index position_forward(const AttentionSizes& sizes, const AttentionTensors& tensors,
                       const View& bias, Address<float> logsumexp, Resources resources) {
  const int count = position_workers(sizes, resources.threads), rows = sizes.depth + sizes.channels;
  // Small heads are packed several at a time, so that every worker has strips.
  const Index maps = sizes.batch * sizes.heads;
  const Index together =
      std::clamp<Index>((1 << 20) / rows / round_up(sizes.keys, kStreamStep), 1, maps);
  const int panels = blocks_of(sizes.queries, kPanel);
  const Index even = count / std::gcd<Index>(count, together);
  const int shares =
      std::min(panels, round_up(blocks_of(panels, PositionForward::kStripPanels), even));

  Arena arena(resources.workspace);
  const StreamedOperand keys(arena, together, rows, sizes.keys);
  std::vector<PositionForward> workers;
  for (int i = 0; i < count; ++i) workers.emplace_back(sizes, arena);
  if (!resources.workspace) return arena.used();

  for (Index first = 0; first < maps; first += together) {
    const Index slots = std::min(together, maps - first);
    for_each_run(slots * keys.steps, count, [&](Index item, int) {
      const Head head(sizes, first + item / keys.steps);
      const int step = int(item % keys.steps), pixels = keys.count(step);
      const Block block = keys.block(item / keys.steps, step);
      head.of(tensors.key, sizes.depth, step * kStreamStep).read(block, sizes.depth, pixels);
      head.of(tensors.value, sizes.channels, step * kStreamStep)
          .read(block.from(sizes.depth, 0), sizes.channels, pixels);
      if constexpr (kHasBf16) {
        if (!sizes.bf16) return;
        round_rows_to_bf16(block, sizes.depth, pixels);
        round_columns_to_bf16(block.from(sizes.depth, 0), block.from(sizes.depth, 0),
                              sizes.channels, pixels);
      }
    });
    for_each_item(slots * shares, count, [&](Index item, int worker) {
      const FlushSubnormals flush;
      const Index slot = item / shares, map = first + slot;
      const auto run = kHasBf16 && sizes.bf16 ? &PositionForward::run < kHasBf16 ? kBf16 : kFloats >
                                              : &PositionForward::run<kFloats>;
      (workers[worker].*run)(Head(sizes, map), Share(sizes.queries, item % shares, shares), keys,
                             slot, tensors, bias,
                             logsumexp.data ? logsumexp.data + map * sizes.queries : nullptr);
    });
  }
  return arena.used();
}

}  // namespace pano::cpu::PANO_ISA
