// The backward pass. A thread owns a fixed run of tiles, with its own sums for the input, weight
// and bias, which are added up in a fixed order: no atomics, and the same bits every run. Each
// corner is loaded once, for the offset, mask and weight gradients together.

#include "cpu/sampling/deform_sampler.h"

namespace pano::cpu::PANO_ISA {

// The weights as [outputs, depth] a group, for the GEMM that gives the samples' gradient.
class BackwardWeights {
 public:
  BackwardWeights(const DeformPlan& plan, Arena& arena)
      : plan_(plan),
        row_(spread_row(plan.group_depth + kLanes)),
        data_(arena.take(row_ * plan.out_channels)) {}

  void pack(const View& weight) {
    const int taps = plan_.taps(), segment = plan_.segment, depth = plan_.group_depth;
    for_each_item(plan_.out_channels, plan_.workers, [&](Index output, int) {
      float* row = data_ + output * row_;
      for (int first = 0; first < depth; first += taps * segment) {
        Slice{weight, output * depth + first, 1, taps}.read({row + first, segment, 1}, taps,
                                                            segment);
      }
      std::fill(row + depth, row + row_, 0.0f);
    });
  }

  Block rows(const Chunk& chunk) const {
    return {data_ + chunk.group * plan_.outputs * row_ + chunk.first_depth, row_, 1};
  }

 private:
  const DeformPlan& plan_;
  Index row_;
  float* data_;
};

class BackwardWorker {
 public:
  BackwardWorker(const DeformPlan& plan, const DeformTensors& tensors, const DeformTensors& wanted,
                 const Window& window, Index window_rows, Arena& arena)
      : input_sums(plan, arena, window_rows, wanted.input.data != nullptr),
        plan_(plan),
        wanted_(wanted),
        window_(window),
        moves_(wanted.offset.data || wanted.mask.data),
        sampler_(plan, tensors, window, arena) {
    const int room = plan.tile_room, depth = plan.chunk_slots * plan.segment;
    const int slots = plan.segments_per_offset == 1 ? plan.chunk_slots : plan.taps();
    const Index outputs = spread_row(plan.outputs);
    upstream_ = {arena.take(outputs * room), 1, outputs};
    if (plan.planar) planar_upstream_ = plan.take_block(arena, plan.outputs);
    samples_ = plan.take_block(arena, depth);
    sample_gradients_ = plan.take_block(arena, depth);
    offset_sums_ = {arena.take(Index(2) * slots * room), room, 1};
    mask_sums_ = {arena.take(Index(slots) * room), room, 1};
    for (auto& each : products_) each = arena.take(room);
    weight_floats_ =
        wanted.weight.data ? Index(plan.groups) * plan.group_depth * plan.padded_outputs : 0;
    weight_sums = arena.take(weight_floats_);
    bias_sums = arena.take(Index(plan.groups) * plan.padded_outputs);
  }

  void clear() {
    std::fill_n(weight_sums, weight_floats_, 0.0f);
    std::fill_n(bias_sums, plan_.groups * plan_.padded_outputs, 0.0f);
    std::fill_n(upstream_.data, upstream_.column * plan_.tile_room, 0.0f);
    if (plan_.planar)
      std::fill_n(planar_upstream_.data, plan_.outputs * planar_upstream_.row, 0.0f);
    for (float* each : products_) std::fill_n(each, plan_.tile_room, 0.0f);
  }

  void run(const Tile& tile, const Tile& next, const BackwardWeights& weights,
           const View& grad_output) {
    const int pixels = tile.pixels(), outputs = plan_.outputs;
    sampler_.begin(tile);
    for (int group = 0; group < plan_.groups; ++group) {
      tile.read(plan_.planar ? planar_upstream_ : upstream_, grad_output, Index(group) * outputs,
                outputs);
      if (plan_.planar && (wanted_.weight.data || wanted_.bias.data)) {
        copy(upstream_, planar_upstream_, outputs, pixels);
      }
      if (wanted_.bias.data) add_to_bias(bias_sums + group * plan_.padded_outputs, pixels);
      plan_.for_each_chunk(group, [&](const Chunk& chunk) {
        if (moves_ || wanted_.input.data) {
          scatter(tile, chunk, weights.rows(chunk));
        } else if (wanted_.weight.data) {
          sampler_.sample(chunk, samples_);
        }
        if (!wanted_.weight.data) return;
        const Index row = Index(group) * plan_.group_depth + chunk.first_depth;
        gemm({weight_sums + row * plan_.padded_outputs, plan_.padded_outputs, 1}, samples_,
             {upstream_.data, upstream_.column}, chunk.depth, outputs, pixels, true,
             sampler_.prepare_after(chunk, next));
      });
    }
  }

  Window input_sums;
  float *weight_sums, *bias_sums;  // [groups, depth or 1, padded outputs]

 private:
  void add_to_bias(float* sums, int pixels) const {
    for (int o = 0; o < plan_.outputs; o += kLanes) {
      Vec total = {};
      for (int p = 0; p < pixels; ++p) total += load(upstream_.at(o, p));
      store(sums + o, load(sums + o) + total);
    }
  }

  void scatter(const Tile& tile, const Chunk& chunk, Block weights) {
    const int pixels = tile.pixels(), taps = plan_.taps(), sharing = plan_.segments_per_offset;
    if (plan_.planar) {
      gemm(sample_gradients_, weights.transposed(), {planar_upstream_.data, planar_upstream_.row},
           chunk.depth, pixels, plan_.outputs, false);
    } else {
      gemm(sample_gradients_.transposed(), upstream_.transposed(), {weights.data, weights.row},
           pixels, chunk.depth, plan_.outputs, false);
    }
    // Segments that share offsets add into the same rows, one for each tap.
    const int first_row = sharing == 1 ? 0 : chunk.first_slot % taps;
    const int turn = chunk.first_slot / taps % sharing;
    sampler_.read_offsets(chunk);
    for (int slot = 0; slot < chunk.slots; ++slot) {
      plan_.planar ? sampler_.locate<true, true>(chunk, slot)
                   : sampler_.locate<false, true>(chunk, slot);
      const auto [first, last] = sampler_.reached;
      if (wanted_.input.data && first < last) input_sums.touch(first, last);
      const int segment = (chunk.first_slot + slot) / taps, depth = slot * plan_.segment;
      if (plan_.planar) {
        Prefetcher* prefetcher = sampler_.prepare_plane_after(chunk, slot);
        if (wanted_.input.data && segment + 1 < plan_.segments)
          input_sums.prefetch(*prefetcher, tile, segment + 1);
        scatter_pixels(segment, depth, *prefetcher);
      } else {
        plan_.lanes == 4 ? scatter_channels<4>(segment, depth)
                         : scatter_channels<kLanes>(segment, depth);
      }
      if (moves_) add_position_gradients(slot, first_row + slot, turn > 0);
    }
    if (turn + 1 < sharing) return;
    if (wanted_.offset.data) {
      tile.write(wanted_.offset, offset_sums_.from(2 * first_row, 0), 2 * Index(chunk.mask_channel),
                 2 * chunk.slots);
    }
    if (wanted_.mask.data) {
      tile.write(wanted_.mask, mask_sums_.from(first_row, 0), chunk.mask_channel, chunk.slots);
    }
  }

  // Both scatters also leave the samples, and each corner's dot product with their gradient.
  void scatter_pixels(int segment, int depth, Prefetcher& prefetcher) const {
    const Sampler at = sampler_;  // A copy, which the stores below cannot alias.
    const bool gathers = moves_ || wanted_.weight.data;
    const float* plane = gathers ? window_.segment(segment) : nullptr;
    float* sums = wanted_.input.data ? input_sums.segment(segment) : nullptr;
    const int lines = prefetcher.share(blocks_of(at.pixels, kLanes));
    for (int p = 0; p < at.pixels; p += kLanes) {
      prefetcher.advance(lines);
      const Vec upstream = load(sample_gradients_.at(depth, p));
      Vec shares[4];
      for (int c = 0; c < 4; ++c) shares[c] = load(at.weights[c] + p);
      if (plane) {
        Vec corners[4], total = {};
        at.gather_corners(plane, p, corners);
        for (int c = 0; c < 4; ++c) {
          total += corners[c] * shares[c];
          store(products_[c] + p, corners[c] * upstream);
        }
        store(samples_.at(depth, p), total);
      }
      for (int c = 0; sums && c < 4; c += 2) {
        scatter_add_pairs(sums, at.places[c] + p, upstream * shares[c], upstream * shares[c + 1]);
      }
    }
  }

  template <int N>
  void scatter_channels(int segment, int depth) const {
    using V = Floats<N>;
    const Sampler at = sampler_;
    const bool gathers = moves_ || wanted_.weight.data;
    const float* source = gathers ? window_.segment(segment) : nullptr;
    float* sums = wanted_.input.data ? input_sums.segment(segment) : nullptr;
    const Block gradients = sample_gradients_.from(depth, 0), samples = samples_.from(depth, 0);
    float* const products[4] = {products_[0], products_[1], products_[2], products_[3]};
    const Index step = window_.place_step;
    const int channels = plan_.segment;
    V lane_numbers;
    for (int lane = 0; lane < N; ++lane) lane_numbers[lane] = float(lane);
    const auto in_last = lane_numbers < float((channels - 1) % N + 1);

    const auto run = [&](auto padded) {
      for (int p = 0; p < at.pixels; ++p) {
        Index places[4];
        float shares[4];
        V totals[4] = {};
        for (int c = 0; c < 4; ++c)
          places[c] = at.places[c][p] * step, shares[c] = at.weights[c][p];
        for (int lane = 0; lane < padded; lane += N) {
          V upstream = load<V>(gradients.data + p * gradients.column + lane);
          if (lane + N == padded) upstream = in_last ? upstream : V{};
          if (source) {
            V sample = {};
            for (int c = 0; c < 4; ++c) {
              const V corner = load<V>(source + places[c] + lane);
              sample += corner * shares[c];
              totals[c] += corner * upstream;
            }
            store(samples.data + p * samples.column + lane, sample);
          }
          for (int c = 0; sums && c < 4; ++c) {
            float* target = sums + places[c] + lane;
            store(target, load<V>(target) + upstream * shares[c]);
          }
        }
        const Floats<4> summed = sum_lanes_of_four<N>(totals);
        for (int c = 0; c < 4; ++c) products[c][p] = summed[c];
      }
    };
    plan_.padded_segment == N ? run(std::integral_constant<int, N>()) : run(plan_.padded_segment);
  }

  void add_position_gradients(int slot, int row, bool accumulate) const {
    float* const targets[3] = {offset_sums_.at(2 * row, 0), offset_sums_.at(2 * row + 1, 0),
                               mask_sums_.at(row, 0)};
    for (int p = 0; p < sampler_.pixels; p += kLanes) {
      Vec products[4];
      for (int c = 0; c < 4; ++c) products[c] = load(products_[c] + p);
      const auto sums =
          interpolate(products, load(sampler_.fraction_y + p), load(sampler_.fraction_x + p));
      const Vec scale = sampler_.scale(slot, p);
      const Vec results[3] = {sums.along_y * scale, sums.along_x * scale, sums.value};
      for (int i = 0; i < 3; ++i) {
        store(targets[i] + p, accumulate ? load(targets[i] + p) + results[i] : results[i]);
      }
    }
  }

  const DeformPlan& plan_;
  const DeformTensors& wanted_;
  const Window& window_;
  const bool moves_;
  Sampler sampler_;
  Block upstream_, planar_upstream_ = {}, samples_, sample_gradients_, offset_sums_, mask_sums_;
  float* products_[4];
  Index weight_floats_;
};

inline void write_parameter_gradients(const DeformPlan& plan, const DeformTensors& wanted,
                                      const std::vector<BackwardWorker>& workers) {
  constexpr int kStep = 4 * kLanes;
  const int depth = plan.group_depth, vectors = plan.padded_outputs / kLanes;
  for_each_item(Index(plan.groups) * vectors, plan.workers, [&](Index item, int) {
    const int group = int(item / vectors), column = int(item % vectors) * kLanes;
    const int outputs = std::min(kLanes, plan.outputs - column);
    const Index output = Index(group) * plan.outputs + column;
    float block[kStep][kLanes];
    const auto total = [&](float* BackwardWorker::* sums, Index row) {
      Vec sum = {};
      for (const auto& each : workers) sum += load(each.*sums + row * plan.padded_outputs + column);
      return sum;
    };
    if (wanted.bias.data) {
      store(block[0], total(&BackwardWorker::bias_sums, group));
      Slice{wanted.bias, output, 0, 1}.write({block[0], 0, 1}, 1, outputs);
    }
    for (int first = 0; wanted.weight.data && first < depth; first += kStep) {
      const int count = std::min(kStep, depth - first);
      for (int k = 0; k < count; ++k) {
        const Index row = Index(group) * depth + plan.depth_of(first + k);
        store(block[k], total(&BackwardWorker::weight_sums, row));
      }
      Slice{wanted.weight, output * depth + first, 1, depth}.write({block[0], kLanes, 1}, count,
                                                                   outputs);
    }
  });
}

Index deform_backward(const DeformGeometry& geometry, const DeformTensors& tensors,
                      const View& grad_output, const DeformTensors& wanted, Index window_bytes,
                      Resources resources) {
  const DeformPlan plan(geometry, resources.threads);
  const Index entries = entries_per_round(plan, window_bytes), rows = entries * plan.height;
  const bool gathers = wanted.offset.data || wanted.mask.data || wanted.weight.data;
  // A worker reserves sums for whole images, though it touches only the rows that it reaches.
  const Index affordable = (Index(4) << 30) / (rows * Window::row_bytes(plan));
  const int count =
      wanted.input.data ? int(std::clamp<Index>(affordable, 1, plan.workers)) : plan.workers;

  Arena arena(resources.workspace);
  Window window(plan, arena, rows, gathers);
  BackwardWeights weights(plan, arena);
  std::vector<BackwardWorker> workers;
  for (int i = 0; i < count; ++i) workers.emplace_back(plan, tensors, wanted, window, rows, arena);
  if (!resources.workspace) return arena.used();

  std::vector<Window*> input_sums;
  for (BackwardWorker& worker : workers) input_sums.push_back(&worker.input_sums);
  weights.pack(tensors.weight);
  for (Index entry = 0; entry < plan.batch; entry += entries) {
    const Round round = {entry, std::min(entries, plan.batch - entry), 0, plan.out_height};
    window.cover(round, 0, plan.height);
    if (gathers) window.pack(tensors.input);
    const Index tiles = plan.tiles(round);
    for_each_worker(count, [&](int index) {
      BackwardWorker& worker = workers[index];
      if (entry == 0) worker.clear();
      worker.input_sums.cover(round, 0, plan.height);
      for (Index tile = tiles * index / count; tile < tiles * (index + 1) / count; ++tile) {
        worker.run(plan.tile(round, tile), plan.tile(round, std::min(tile + 1, tiles - 1)), weights,
                   grad_output);
      }
    });
    if (wanted.input.data) Window::unpack(wanted.input, input_sums);
  }
  write_parameter_gradients(plan, wanted, workers);
  return arena.used();
}

}  // namespace pano::cpu::PANO_ISA
