// Position attention, bound by its GEMMs.
//
// A thread owns a strip of one side (queries going forward, keys going back), with vectors along
// its pixels, so that a softmax needs no sums across lanes. It walks the other side in packed
// blocks, and each block of the attention matrix lives and dies in the L1 cache. Logarithms are to
// base 2.

#include "cpu/ops/position_attention.h"

#include "cpu/gemm/int16.h"

namespace pano::cpu::PANO_ISA {

// As int16, a block's weights reach the first and its values the second, so its sums fit 32 bits.
constexpr float kLargestWeight = 8192, kLargestValue = 0x1p31f / kLargestWeight / kStreamStep - 1;

inline float largest_factor(int depth) { return std::sqrt(0x1p31f / depth) - 2; }

// A block of int16 ends with the scale of each channel's values, and then the keys' scale.
inline float* scales_of(Block block, const AttentionSizes& s) {
  return block.at(s.depth + s.channels, 0);
}

class PositionForward {
 public:
  static constexpr int kStripPanels = 192 / kPanel;

  PositionForward(const AttentionSizes& sizes, Arena& arena)
      : sizes_(sizes),
        queries_(arena, sizes.depth, kStripPanels),
        totals_(arena, sizes.channels, kStripPanels),
        weights_(arena, kStreamStep, 1),
        products_(arena, sizes.channels, 1),
        query_scales_(arena.take(kStripPanels * kPanel)),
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
    for (int p = 0; is_int16(Kind) && p < padded; p += kLanes) {
      const Block queries = queries_.panel(p / kPanel * kPanel).from(0, p % kPanel);
      const Vec scales = largest_by_lane(queries, depth, kLanes) / largest_factor(depth);
      round_rows_to_int16(queries, depth, kLanes, 1 / scales);
      store(query_scales_ + p, scales);
    }
    const auto words = [](int count) { return Kind == kFloats ? count : (count + 1) / 2; };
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
        const float* const scales = is_int16(Kind) ? scales_of(block, sizes_) : nullptr;
        Vec gains[kTileVectors];
        for (int lane = 0; lane < width; lane += kLanes) {
          const Vec scale =
              scales ? load(query_scales_ + p + lane) * scales[sizes_.channels] : Vec{};
          gains[lane / kLanes] = weigh<Kind>(p + lane, count, step > 0, scale);
        }
        gemm<Kind>(scales ? products_.panel(0) : totals_.panel(p), block.from(depth, 0),
                   weights_.operand(0), sizes_.channels, width, words(count), step > 0 && !scales);
        for (int lane = 0; scales && lane < width; lane += kLanes)
          add_products(totals_.panel(p).data + lane, lane, gains[lane / kLanes], scales, step > 0);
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
  void add_products(float* total, int lane, Vec gain, const float* scales, bool has_totals) const {
    const float* product = products_.panel(0).data + lane;
    for (int c = 0, end = sizes_.channels; c < end; ++c, total += kPanel, product += kPanel)
      store(total, load(product) * (gain * scales[c]) + (has_totals ? load(total) : Vec{}));
  }

  // Turns a vector of queries' scores into weights below their largest so far. Those of int16
  // are whole numbers, of which `scale` makes scores, and the result weights.
  template <Operands Kind>
  Vec weigh(int pixel, int keys, bool has_totals, Vec scale) const {
    constexpr bool kWhole = is_int16(Kind);
    float* const column = weights_.panel(0).data + pixel % kPanel;
    constexpr int kTogether = 4;
    for (int k = keys; k % kTogether; ++k) store(column + k * kPanel, splat(-INFINITY));
    const Vec before = load(largest_ + pixel);
    const Vec least = kWhole ? splat(-3e38f) : before;
    Vec most[kTogether] = {least, least, least, least}, sum = {};
    for (int k = 0; k < keys; k += kTogether) {
#pragma GCC unroll 4
      for (int i = 0; i < kTogether; ++i)
        most[i] = at_least(most[i], load(column + (k + i) * kPanel));
    }
    const Vec peak = at_least(at_least(most[0], most[1]), at_least(most[2], most[3]));
    const Vec largest = kWhole ? at_least(before, peak * scale) : peak;
    const Vec fade = exp2(before - largest);
    // Whole weights are relative to the block's own largest, which keeps small ones.
    const Vec gain = kWhole ? exp2(clamp(peak * scale - largest, splat(-3e38f), Vec{})) : splat(1);
    for (int k = 0; k < keys; k += kTogether) {
      Vec weights[kTogether];
#pragma GCC unroll 4
      for (int i = 0; i < kTogether; ++i) {
        weights[i] = load(column + (k + i) * kPanel) - peak;
        if (kWhole) weights[i] *= scale;
      }
      exp2_or_zero(weights);
#pragma GCC unroll 4
      for (int i = 0; i < kTogether; ++i) {
        if (Kind == kFloats) store(column + (k + i) * kPanel, weights[i]);
        if (kWhole && i % 2)
          store(column + (k + i) / 2 * kPanel,
                zip_to_shorts(weights[i - 1] * kLargestWeight, weights[i] * kLargestWeight));
        if (Kind == kBf16 && i % 2)
          store(column + (k + i) / 2 * kPanel, zip_to_bf16(weights[i - 1], weights[i]));
      }
      sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
    }
    if (has_totals && any(largest > before)) totals_.scale(pixel, fade);
    store(largest_ + pixel, largest);
    store(sums_ + pixel, load(sums_ + pixel) * fade + sum * gain);
    return gain / kLargestWeight;
  }

  const AttentionSizes& sizes_;
  Strip queries_, totals_, weights_, products_;
  float *query_scales_, *largest_, *sums_;
};

// Its keys and values, in place.
inline void round_block(Block block, const AttentionSizes& s, int pixels) {
  const Block values = block.from(s.depth, 0);
  if (s.operands == kBf16) {
    round_rows_to_bf16(block, s.depth, pixels);
    round_columns_to_bf16(values, values, s.channels, pixels);
  } else if (s.operands != kFloats) {
    float* const scales = scales_of(block, s);
    scales[s.channels] = largest_of(block, s.depth, pixels) / largest_factor(s.depth);
    round_rows_to_int16(block, s.depth, pixels, splat(1 / scales[s.channels]));
    for (int c = 0; c < s.channels; ++c) {
      scales[c] = largest_of(values.from(c, 0), 1, pixels) / kLargestValue;
      round_row_to_int16(values.at(c, 0), pixels, 1 / scales[c]);
    }
  }
}

Index position_forward(const AttentionSizes& sizes, const AttentionTensors& tensors,
                       const View& bias, Address<float> logsumexp, Resources resources) {
  const int count = position_workers(sizes, resources.threads);
  const auto kind = Operands(sizes.operands);
  const int rows =
      sizes.depth + sizes.channels + is_int16(kind) * blocks_of(sizes.channels + 1, kStreamStep);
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

  auto run = kind == kInt16 ? &PositionForward::run<kInt16> : &PositionForward::run<kFloats>;
  if constexpr (kHasBf16) {
    if (kind == kBf16) run = &PositionForward::run<kBf16>;
  }
  if (kind == kInt16ByDotProduct) run = &PositionForward::run<kInt16ByDotProduct>;
  for (Index first = 0; first < maps; first += together) {
    const Index slots = std::min(together, maps - first);
    for_each_run(slots * keys.steps, count, [&](Index item, int) {
      const Head head(sizes, first + item / keys.steps);
      const int step = int(item % keys.steps), pixels = keys.count(step);
      const Block block = keys.block(item / keys.steps, step);
      head.of(tensors.key, sizes.depth, step * kStreamStep).read(block, sizes.depth, pixels);
      head.of(tensors.value, sizes.channels, step * kStreamStep)
          .read(block.from(sizes.depth, 0), sizes.channels, pixels);
      round_block(block, sizes, pixels);
    });
    for_each_item(slots * shares, count, [&](Index item, int worker) {
      const FlushSubnormals flush;
      const Index slot = item / shares, map = first + slot;
      (workers[worker].*run)(Head(sizes, map), Share(sizes.queries, item % shares, shares), keys,
                             slot, tensors, bias,
                             logsumexp.data ? logsumexp.data + map * sizes.queries : nullptr);
    });
  }
  return arena.used();
}

}  // namespace pano::cpu::PANO_ISA
