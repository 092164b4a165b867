// Samples images for a batch of output pixels, a pixel to a lane.
//
// Addresses are worked out for the whole batch before any is read: in one loop, the chain from
// coordinate to result is too long for the core to overlap, and takes twice the time. Only lanes
// that cross a border, and images with many interleaved channels, go pixel by pixel; the latter
// with a vector of channels.
#pragma once

#include "cpu/sampling/resample_rows.h"
#include "cpu/sampling/resample_sums.h"

namespace pano::cpu::PANO_ISA {

struct OneLane : ScalarLanes {};

// One entry of a batch of images.
template <class T>
struct Source {
  const Image* image;
  const T* data;
  Index row, column, channel, extent;
  float last_x, last_y;
  int last_pair;  // `last_start` for a bilinear sample
  bool wrap;

  // The last place from which `reach` elements may be read. An image past 32 bits has none.
  PANO_INLINE int last_start(Index reach) const {
    return extent > INT32_MAX || reach > extent ? -1 : int(extent - reach);
  }
};

// A pixel's bilinear sample, that sample's derivative by its place, or the mean of a box.
enum Quantity { kValue, kSlopeX, kSlopeY, kMean };

// Adds weighted samples to some Sums, kLanes at a time. They are all there after `finish`.
template <class T, int Packing, Quantity What>
class Resampler {
 public:
  explicit Resampler(const Sums<Packing>& sums) : sums_(sums) {}

  // It must outlive the samples' `finish`.
  Source<T> source(const Image& image, Index entry, bool wrap) const {
    const Index* stride = image.view.stride;
    const Index column = Packing == kWide ? sums_.channels() : Packing;
    Source<T> from = {&image,
                      static_cast<const T*>(image.view.data) + entry * stride[0],
                      stride[2],
                      column,
                      stride[1],
                      (image.height - 1) * stride[2] + image.width * column,
                      image.width - 1.0f,
                      image.height - 1.0f,
                      0,
                      wrap};
    from.last_pair = from.last_start(from.row + Elements<T, 2 * Packing>::kReach);
    return from;
  }

  // Corners outside the image add nothing. Returns whether any lane with weight may have such.
  PANO_INLINE bool add_bilinear(const Source<T>& from, Vec x, Vec y, Vec weight, int lane) {
    IntVec rest = weight != 0.0f;
    if constexpr (Packing != kWide) {
      const IntVec inside = (x >= 0.0f) & (x < from.last_x) & (y >= 0.0f) & (y < from.last_y);
      const Vec inner_x = inside ? x : Vec{}, inner_y = inside ? y : Vec{};
      const IntVec left = Lanes::to_int(inner_x), top = Lanes::to_int(inner_y),
                   first = place(from, top, left);
      const IntVec direct = rest & inside & (BitsVec(first) < uint32_t(from.last_pair + 1));
      if (any(direct)) {
        Job& job = next_job(from, top, left, first & direct, direct ? weight : Vec{}, lane);
        job.x_start = inner_x - to_floats(BitsVec(left)),
        job.y_start = inner_y - to_floats(BitsVec(top));
      }
      rest &= ~direct;
    }
    if (!any(rest)) return false;
    add_corners_singly(from, x, y, weight, rest, lane);
    return true;
  }

  // `lane` counts from the start of the batch, which is also that of a run.
  PANO_INLINE void add_entry(const Source<T>& from, const LookupTable& lut, Index entry, float gain,
                             int lane) {
    const float* values = lut.samples + entry * kFields * kRun + unsigned(lane) % kRun;
    const auto field = [&](Field which) { return load(values + which * kRun); };
    const Vec weight = gain * field(kWeight);
    if constexpr (What != kMean) {
      add_bilinear(from, field(kCentreX), field(kCentreY), weight, lane);
    } else {
      IntVec rest = weight != 0.0f;
      if constexpr (Packing != kWide) {
        const Vec width = field(kBoxWidth), height = field(kBoxHeight);
        rest &= ~add_boxes(from, {field(kCentreY), height}, {field(kCentreX), width},
                           weight / (width * height), rest, lane);
      }
      if (any(rest)) add_boxes_singly(from, lut, entry, gain, rest, lane);
    }
  }

  // Has the next `finish` fetch the coordinates or lookup table entries that follow, from `first`
  // on.
  void expect(const float* first) { coming_ = reinterpret_cast<uintptr_t>(first); }

  __attribute__((noinline)) void finish() {
    if constexpr (Packing != kWide) {
      const Sums<Packing> sums = sums_;
      const Job* const end = end_;
      for (int plane = 0; plane < (Packing == 1 ? sums.channels() : 1); ++plane) {
        uintptr_t coming = coming_;
        for (const Job* job = jobs_; job < end; ++job, coming += kFields * sizeof(Vec)) {
          for (int i = 0; i < kFields * kLanes; i += kCacheLine)
            prefetch(coming + i * sizeof(float));
          const T* data = job->from->data + plane * job->from->channel;
          prefetch_below(*job, data);
          if constexpr (What == kMean) {
            do_boxes(*job, data, sums.at(plane, job->lane));
          } else {
            do_bilinear(*job, data, sums.at(plane, job->lane));
          }
        }
      }
    }
    end_ = jobs_;
  }

 private:
  static constexpr int kMostJobs = 2 * kBatch / kLanes, kFields = What == kMean ? 5 : 3;
  static constexpr int kBoxColumns = sizeof(T) == 1 ? 8 : 4;

  struct Job {
    int32_t places[kLanes];
    Vec weight, x_start, y_start, x_end, y_end;  // A bilinear sample has only its fractions.
    const Source<T>* from;
    Index below;
    int lane, rows, columns;
  };

  static PANO_INLINE IntVec place(const Source<T>& from, IntVec y, IntVec x) {
    return IntVec(BitsVec(y) * uint32_t(from.row) + BitsVec(x) * Packing);
  }

  PANO_INLINE Job& next_job(const Source<T>& from, IntVec y, IntVec x, IntVec places, Vec weight,
                            int lane) {
    if (end_ == jobs_ + kMostJobs) finish();
    // The way to the output's next row is a quarter turn from the way along this one.
    const auto step = [](IntVec along) {
      return (Index(along[kLanes - 1]) - along[0] + kLanes / 2) >> __builtin_ctz(kLanes);
    };
    if (lane % (4 * kLanes) == 0) below_ = step(x) * from.row - step(y) * Packing;
    Job& job = *end_++;
    store(job.places, places);
    job.weight = weight, job.from = &from, job.below = below_, job.lane = lane;
    return job;
  }

  static PANO_INLINE void prefetch(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }

  // Source rows curve through the output's, which loses the hardware's prefetcher.
  static PANO_INLINE void prefetch_below(const Job& job, const T* data) {
    constexpr int kStep = sizeof(T) * Packing > 4 ? 2 : 4;
    const uintptr_t step = job.from->row * sizeof(T);
    uintptr_t row =
        reinterpret_cast<uintptr_t>(data) + job.below * sizeof(T) + (What == kMean ? step : 0);
    for (int i = 0; i < (What == kMean ? job.rows - 1 : 2); ++i, row += step) {
#pragma GCC unroll 8
      for (int lane = kStep - 1; lane < kLanes; lane += kStep)
        prefetch(row + job.places[lane] * sizeof(T));
    }
  }

  // The weights of the two rows or columns.
  static PANO_INLINE Vec side(Vec fraction, int which, bool slope) {
    return slope ? splat(which ? 1 : -1) : which ? fraction : 1.0f - fraction;
  }

  static PANO_INLINE void accumulate(float* sums, int channel, Vec weight, Vec value) {
    const Vec term = weight * value;
    sums += channel * kBatch;
    store(sums, load(sums) + (sizeof(T) == 1 ? term : weight != 0.0f ? term : Vec{}));
  }

  static PANO_INLINE void do_bilinear(const Job& job, const T* data, float* sums) {
    Elements<T, 2 * Packing> pair;
    pair.template add<false>(data, job.places, side(job.y_start, 0, What == kSlopeY));
    compiler_barrier();  // Reading the places again beats spilling them.
    pair.template add<false>(data + job.from->row, job.places,
                             side(job.y_start, 1, What == kSlopeY));
    const Vec left = side(job.x_start, 0, What == kSlopeX),
              right = side(job.x_start, 1, What == kSlopeX), weight = job.weight;
#pragma GCC unroll 4
    for (int c = 0; c < Packing; ++c)
      accumulate(sums, c, weight, left * pair.total(c) + right * pair.total(Packing + c));
  }

  // Every lane reads as much as the largest box covers. Returns the lanes that it has taken.
  PANO_INLINE IntVec add_boxes(const Source<T>& from, const Span<Lanes>& down,
                               const Span<Lanes>& across, Vec weight, IntVec active, int lane) {
    if (!any(active)) return active;
    const int rows = largest(down.count), columns = largest(across.count);
    const int last = from.last_start((rows - 1) * from.row + Index(columns - 1) * Packing +
                                     Elements<T, kBoxColumns * Packing>::kReach);
    if (last < 0) return IntVec{};
    const IntVec first = place(from, down.first, across.first);
    const IntVec direct = active & (BitsVec(first) <= uint32_t(last)) & (across.first >= 0) &
                          (across.first + across.count <= from.image->width);
    Job& job =
        next_job(from, down.first, across.first, first & direct, direct ? weight : Vec{}, lane);
    job.x_start = across.start, job.x_end = across.end, job.y_start = down.start,
    job.y_end = down.end;
    job.rows = rows, job.columns = columns;
    return direct;
  }

  // The columns from `data` on, which the boxes cover from `start` to `end`.
  template <int Columns>
  static PANO_INLINE void do_columns(const Job& job, const T* data, Vec start, Vec end,
                                     float* sums) {
    constexpr bool kBytes = sizeof(T) == 1;
    constexpr int kCount = Columns * Packing, kMostRows = 8;
    const Index step = job.from->row;
    Vec top = job.y_start, bottom = job.y_end;
    for (int left = job.rows; left > 0; left -= kMostRows) {
      std::conditional_t<kBytes, Bytes<kCount, kMostRows>, Elements<T, kCount>> strip;
      for (int i = std::min(kMostRows, left); i > 0;
           --i, data += step, top = Vec{}, bottom -= 1.0f) {
        compiler_barrier();
        strip.template add<true>(data, job.places, clamp_to_unit(bottom) - top);
      }
      Vec values[Packing] = {};
#pragma GCC unroll 8
      for (int j = 0; j < Columns; ++j) {
        const Vec share = clamp_to_unit(end - float(j)) - (j ? Vec{} : start);
#pragma GCC unroll 4
        for (int c = 0; c < Packing; ++c) {
          const Vec term = share * strip.total(j * Packing + c);
          values[c] += kBytes ? term : share > 0.0f ? term : Vec{};
        }
      }
      const Vec weight = job.weight * strip.kUnit;
#pragma GCC unroll 4
      for (int c = 0; c < Packing; ++c) accumulate(sums, c, weight, values[c]);
    }
  }

  // Takes the narrowest strip that holds what is left.
  static PANO_INLINE void do_boxes(const Job& job, const T* data, float* sums) {
    Vec start = job.x_start, end = job.x_end;
    for (int left = job.columns; left > 0; left -= kBoxColumns) {
      if (left <= 3) return do_columns<3>(job, data, start, end, sums);
      if constexpr (kBoxColumns > 5) {
        if (left <= 5) return do_columns<5>(job, data, start, end, sums);
      }
      do_columns<kBoxColumns>(job, data, start, end, sums);
      data += kBoxColumns * Packing, start = Vec{}, end -= float(kBoxColumns);
    }
  }

  PANO_INLINE void add_pixel(const Source<T>& from, int row, int column, float weight,
                             int lane) const {
    const Index first = row * from.row + column * from.column;
    const int channels = sums_.channels();
    if (Packing == kWide && first + round_up(channels, kLanes) <= from.extent) {
      float* target = sums_.at(0, lane);
      for (int c = 0; c < channels; c += kLanes)
        store(target + c, load(target + c) + weight * widen(from.data + first + c));
    } else {
      for (int c = 0; c < channels; ++c)
        *sums_.at(c, lane) += weight * widen_one(from.data + first + c * from.channel);
    }
  }

  __attribute__((noinline)) void add_corners_singly(const Source<T>& from, Vec x, Vec y, Vec weight,
                                                    IntVec wanted, int lane) const {
    const BilinearTaps<Lanes> at(x, y, *from.image, from.wrap);
    for (int corner = 0; corner < 4; ++corner) {
      const IntVec counts = wanted & at.inside(corner), row = at.row(corner),
                   column = at.column(corner);
      if (!any(counts)) continue;
      const Vec share = weight * side(at.y.fraction, corner / 2, What == kSlopeY) *
                        side(at.x.fraction, corner % 2, What == kSlopeX);
      for (int i = 0; i < kLanes; ++i) {
        if (counts[i]) add_pixel(from, row[i], column[i], share[i], lane + i);
      }
    }
  }

  __attribute__((noinline)) void add_boxes_singly(const Source<T>& from, const LookupTable& lut,
                                                  Index entry, float gain, IntVec wanted,
                                                  int lane) const {
    for (int i = 0; i < kLanes; ++i) {
      if (!wanted[i]) continue;
      Box<OneLane>(lut, entry, lane % kRun + i)
          .for_each_pixel(*from.image, from.wrap, gain, [&](int row, int column, float weight) {
            add_pixel(from, row, column, weight, lane + i);
          });
    }
  }

  Job jobs_[Packing == kWide ? 1 : kMostJobs];
  Job* end_ = jobs_;
  Index below_ = 0;
  uintptr_t coming_ = 0;
  const Sums<Packing> sums_;
};

}  // namespace pano::cpu::PANO_ISA
