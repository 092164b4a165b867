// The output ops, bound by exponentials or by comparisons.
//
// A thread owns a band of source rows. For a vector of output columns it blends two source rows
// along x once, with vectors along the classes, turns them to run along the columns, and then
// serves every output row between the two.

#include <stdexcept>

#include "cpu/core/copy.h"
#include "cpu/core/math.h"
#include "cpu/core/runtime.h"

namespace pano::cpu::PANO_ISA {

using LabelVec = VectorOf<Index, kLanes>::Type;

// The output pixels that a vector serves: `count` columns from x, in rows [first_y, end_y).
struct Columns {
  Index entry;
  int x, count, first_y, end_y;
};

class Resizer {
 public:
  // `columns` holds each output column's position, and then the last again up to a whole vector.
  Resizer(const Resize& resize, const LerpIndex* columns, bool with_sums, Arena& arena)
      : r_(resize), columns_(columns), padded_(round_up(resize.classes, kLanes)) {
    for (int row = 0; row < 2; ++row) {
      sources_[row] = {arena.take(Index(padded_) * r_.x.source), 1, padded_};
      sums_[row] = {arena.take(with_sums ? Index(padded_) * r_.x.source : 0), 1, padded_};
      blended_[row] = arena.take(Index(padded_) * kLanes);
      gradients[row] = arena.take(Index(padded_) * kLanes);
    }
  }

  // Calls visit(columns) for the output between source row `y` and the next.
  template <class Visit>
  void for_each_vector(Index entry, int y, Visit visit) {
    const int first_y = r_.y.first_from(y), end_y = r_.y.first_from(y + 1);
    if (first_y == end_y) return;
    const Index row = entry * r_.y.source + y;
    row == second_row_ ? std::swap(sources_[0], sources_[1]) : read(sources_[0], entry, y);
    read(sources_[1], entry, r_.y.next(y));
    second_row_ = row - y + r_.y.next(y);
    for (int x = 0; x < r_.x.target; x += kLanes) {
      for (int each = 0; each < 2; ++each) blend_along_x(sources_[each], x, blended_[each]);
      visit(Columns{entry, x, std::min(kLanes, r_.x.target - x), first_y, end_y});
    }
  }

  PANO_INLINE Vec logit(int c, float down) const {
    return lerp(load(blended_[0] + c * kLanes), load(blended_[1] + c * kLanes), down);
  }

  // Takes `gradients`, [classes, lanes] for each of the two rows, back along x.
  void add_gradients(int x) const {
    for (int row = 0; row < 2; ++row) {
      for (int c = 0; c < padded_; c += kLanes) {
        Vec block[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) block[i] = load(gradients[row] + (c + i) * kLanes);
        transpose(block);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          const LerpIndex at = columns_[x + i];
          float *low = sums_[row].at(c, at.low), *high = sums_[row].at(c, r_.x.next(at.low));
          store(low, load(low) + block[i] * (1 - at.fraction));
          store(high, load(high) + block[i] * at.fraction);
        }
      }
    }
  }

  void clear_gradients() const {
    for (float* each : gradients) std::fill_n(each, padded_ * kLanes, 0.0f);
  }

  // Moves the sums down a row: the second becomes the first, and a fresh one follows it.
  Block next_sums() {
    std::swap(sums_[0], sums_[1]);
    std::fill_n(sums_[1].data, Index(padded_) * r_.x.source, 0.0f);
    return sums_[0];
  }

  float* gradients[2];

 private:
  void read(Block to, Index entry, int y) const {
    for (int x = 0; x < r_.x.source; ++x) store(to.at(padded_ - kLanes, x), Vec{});
    map_row(r_.logits, entry, 0, y, 0).read(to, r_.classes, r_.x.source);
    for (Index i = 0; i < Index(padded_) * r_.x.source; i += kLanes) {
      const Vec values = load(to.data + i);
      store(to.data + i, values < kLowestLogit ? splat(kLowestLogit) : values);
    }
  }

  void blend_along_x(Block source, int x, float* target) const {
    for (int c = 0; c < padded_; c += kLanes) {
      Vec block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        const LerpIndex at = columns_[x + i];
        block[i] =
            lerp(load(source.at(c, at.low)), load(source.at(c, r_.x.next(at.low))), at.fraction);
      }
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(target + (c + i) * kLanes, block[i]);
    }
  }

  const Resize r_;
  const LerpIndex* columns_;
  const int padded_;
  Block sources_[2], sums_[2];  // [classes, source columns]
  float* blended_[2];           // [classes, lanes]
  Index second_row_ = -1;
};

// Calls work(resizer, entry, first row, end row) over even bands of the source rows.
template <class Work>
Index for_each_band(const Resize& r, bool with_sums, Resources resources, Work work) {
  const int count =
      workers_for(32.0 * r.batch * r.classes * r.y.target * r.x.target, resources.threads);
  const int padded_width = round_up(r.x.target, kLanes);
  Arena arena(resources.workspace);
  LerpIndex* columns = arena.take<LerpIndex>(padded_width);
  std::vector<Resizer> workers;
  for (int i = 0; i < count; ++i) workers.emplace_back(r, columns, with_sums, arena);
  if (!resources.workspace) return arena.used();

  for (int x = 0; x < padded_width; ++x) columns[x] = r.x.locate(std::min(x, r.x.target - 1));
  for_each_span(r.batch, r.y.source, r.y.source, count,
                [&](int worker, Index entry, int first, int end) {
                  work(workers[worker], entry, first, end);
                });
  return arena.used();
}

template <class T, class V>
PANO_INLINE void store_lanes(T* target, const V& values, int count) {
  count == kLanes ? std::memcpy(target, &values, sizeof values)
                  : std::memcpy(target, &values, count * sizeof(T));
}

// The first of the largest logits in each lane, or the first NaN.
struct Argmax {
  Vec best = splat(kLowestLogit);
  IntVec winner = {};

  PANO_INLINE void add(int c, Vec logit) {
    const IntVec stays = (logit <= best) | (best != best);
    best = stays ? best : logit;
    winner = stays ? winner : c;
  }
  PANO_INLINE void write(Index* target, int count) const {
    store_lanes(target, __builtin_convertvector(winner, LabelVec), count);
  }
};

// Of channels-last float32 logits that have the labels' size already, as ENet's do.
Index argmax_in_place(const Resize& r, Address<Index> classes, Resources resources) {
  if (!resources.workspace) return 0;
  const Index rows = r.batch * r.y.target;
  const int workers = workers_for(8.0 * rows * r.x.target * r.classes, resources.threads);
  for_each_run(rows, workers, [&](Index line, int) {
    const Index entry = line / r.y.target;
    const int y = int(line % r.y.target), width = r.x.target, count = r.classes;
    const Block row = pixels_of(r.logits, entry, y, 0);
    for (int x = 0; x < width; x += kLanes) {
      Argmax found;
      for (int c = 0; c < count; c += kLanes) {
        Vec block[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          block[i] = load_some(row.data + std::min(x + i, width - 1) * row.row + c, count - c);
        transpose(block);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (c + i < count) found.add(c + i, block[i]);
        }
      }
      found.write(classes.data + r.output_at(entry, y, x), std::min(kLanes, width - x));
    }
  });
  return 0;
}

Index upsample_argmax(const Resize& r, Address<Index> classes, Resources resources) {
  if (r.y.source == r.y.target && r.x.source == r.x.target && r.logits.dtype == kFloat32 &&
      r.logits.stride[1] == 1)
    return argmax_in_place(r, classes, resources);
  return for_each_band(r, false, resources, [&](Resizer& resizer, Index entry, int first, int end) {
    const auto visit = [&](const Columns& columns) {
      for (int y = columns.first_y; y < columns.end_y; ++y) {
        const float down = r.y.locate(y).fraction;
        Argmax found = {resizer.logit(0, down)};
        for (int c = 1; c < r.classes; ++c) found.add(c, resizer.logit(c, down));
        found.write(classes.data + r.output_at(entry, y, columns.x), columns.count);
      }
    };
    for (int y = first; y < end; ++y) resizer.for_each_vector(entry, y, visit);
  });
}

// A vector of labels, with -1 and no weight where they do not count.
struct Labels {
  IntVec classes = IntVec{} - 1;
  Vec weights = {};
  const Index* wrong = nullptr;

  PANO_INLINE Labels(const LossTensors& loss, int class_count, Index place, int count) {
    int32_t found[kLanes];
    float found_weights[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const Index label = lane < count ? loss.labels[place + lane] : loss.ignored;
      const bool known = uint64_t(label) < uint64_t(class_count), ignored = label == loss.ignored;
      if (__builtin_expect(!known & !ignored, 0)) wrong = loss.labels + place + lane;
      found[lane] = int32_t(label) | -int32_t(!known | ignored);
      found_weights[lane] = loss.weights ? loss.weights[std::max(found[lane], 0)] : 1;
    }
    classes = load<IntVec>(found);
    weights = classes >= 0 ? load(found_weights) : Vec{};
  }
};

Index upsample_loss(const Resize& r, const LossTensors& loss, Address<float> sums,
                    Resources resources) {
  std::atomic<const Index*> wrong{nullptr};
  const Index used =
      for_each_band(r, false, resources, [&](Resizer& resizer, Index entry, int first, int end) {
        for (int source_y = first; source_y < end; ++source_y) {
          Vec losses = {}, weights = {};
          resizer.for_each_vector(entry, source_y, [&](const Columns& columns) {
            for (int y = columns.first_y; y < columns.end_y; ++y) {
              const Index place = r.output_at(entry, y, columns.x);
              const Labels labels(loss, r.classes, place, columns.count);
              if (labels.wrong) wrong = labels.wrong;
              const float down = r.y.locate(y).fraction;
              float* const logits = resizer.gradients[0];
              Vec largest = splat(2 * kLowestLogit), chosen = {}, sum = {};
              for (int c = 0; c < r.classes; ++c) {
                const Vec logit = resizer.logit(c, down);
                store(logits + c * kLanes, logit);
                largest = at_least(largest, logit);
                chosen = labels.classes == c ? logit : chosen;
              }
              for (int c = 0; c < r.classes; ++c)
                sum += exp2((load(logits + c * kLanes) - largest) * kLog2E);
              const Vec logarithm = log2(sum) * kLn2;
              store_lanes(loss.logsumexp + place, largest + logarithm, columns.count);
              losses +=
                  labels.classes >= 0 ? labels.weights * (largest - chosen + logarithm) : Vec{};
              weights += labels.weights;
            }
          });
          float* pair = sums.data + 2 * (entry * r.y.source + source_y);
          pair[0] = sum_lanes(losses), pair[1] = sum_lanes(weights);
        }
      });
  if (wrong) {
    throw std::out_of_range("upsample_cross_entropy: target has the label " +
                            std::to_string(*wrong) + ", but logits have " +
                            std::to_string(r.classes) + " classes and ignore_index is " +
                            std::to_string(loss.ignored));
  }
  return used;
}

// A band redoes the cells above its first row, so that it alone writes its rows.
Index upsample_loss_backward(const Resize& r, const LossTensors& loss, Address<float> factor,
                             const View& gradient, Resources resources) {
  return for_each_band(r, true, resources, [&](Resizer& resizer, Index entry, int first, int end) {
    const FlushSubnormals flush;
    resizer.next_sums();
    for (int source_y = std::max(first - 1, 0); source_y < end; ++source_y) {
      const Block sums = resizer.next_sums();
      resizer.for_each_vector(entry, source_y, [&](const Columns& columns) {
        float *const upper = resizer.gradients[0], *const lower = resizer.gradients[1];
        resizer.clear_gradients();
        for (int y = columns.first_y; y < columns.end_y; ++y) {
          const Index place = r.output_at(entry, y, columns.x);
          const Labels labels(loss, r.classes, place, columns.count);
          const float down = r.y.locate(y).fraction,
                      below = r.y.next(source_y) == source_y ? 0 : down;
          Vec log_sum = {};
          columns.count == kLanes
              ? void(log_sum = load(loss.logsumexp + place))
              : void(std::memcpy(&log_sum, loss.logsumexp + place, columns.count * sizeof(float)));
          const Vec weight = labels.weights * *factor.data;
          for (int c = 0; c < r.classes; ++c) {
            const Vec excess = (resizer.logit(c, down) - log_sum) * kLog2E;
            const Vec probability = exp2(excess > 0 ? Vec{} : excess);
            const Vec share = weight * (labels.classes == c ? probability - 1 : probability);
            store(upper + c * kLanes, load(upper + c * kLanes) + share * (1 - below));
            store(lower + c * kLanes, load(lower + c * kLanes) + share * below);
          }
        }
        resizer.add_gradients(columns.x);
      });
      if (source_y >= first)
        map_row(gradient, entry, 0, source_y, 0).write(sums, r.classes, r.x.source);
    }
  });
}

}  // namespace pano::cpu::PANO_ISA
