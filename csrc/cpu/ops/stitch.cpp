// Stitching: a batch of the panorama's pixels sums its cameras in the cache, and is written once.

#include "cpu/sampling/resample.h"

namespace pano::cpu::PANO_ISA {

// Calls visit(item, lane) for each vector of each lookup table entry of `count` pixels from
// `pixel`.
template <class Visit>
PANO_INLINE void for_each_vector(const LookupTable& lut, Index pixel, int count, Visit visit) {
  const int* starts = lut.starts + pixel / kRun;
  for (int first = 0; first < count; first += kRun, ++starts) {
    for (Index item = starts[0], end = starts[1]; item < end; ++item) {
      for (int lane = first; lane < first + kRun && lane < count; lane += kLanes) visit(item, lane);
    }
  }
}

template <class T, int Packing, Quantity What>
void stitch_block(const Stitch& s, const View& output, Index entry, Index pixel, Index end,
                  float* buffer) {
  const LookupTable lut = s.lut;
  const Sums<Packing> sums(buffer, s.channels);
  Resampler<T, Packing, What> sampler(sums);
  Source<T> sources[kMaxCameras];
  float gains[kMaxCameras];
  for (int i = 0; i < s.cameras; ++i)
    sources[i] = sampler.source(s.frames[i], entry, lut.wrap), gains[i] = s.gain(entry, i);
  for (; pixel < end; pixel += kBatch) {
    const int count = int(std::min<Index>(kBatch, end - pixel));
    sums.clear(count);
    for_each_vector(lut, pixel, count, [&](Index item, int lane) __attribute__((always_inline)) {
      const int camera = lut.cameras[item];
      sampler.add_entry(sources[camera], lut, item, gains[camera], lane);
    });
    sampler.expect(lut.field(lut.starts[blocks_of(pixel + count, kRun)], kCentreX));
    sampler.finish();
    const Index place = output.at(entry, 0, pixel, 0);
    if (sizeof(T) == 1 && s.affine) {
      sums.transform(s.affine);
      sums.write(static_cast<float*>(output.data) + place, output.stride[1], count);
    } else {
      sums.write(static_cast<T*>(output.data) + place, output.stride[1], count);
    }
  }
}

Index stitch_forward(const Stitch& s, const View& output, Resources resources) {
  const ThreadTeam team(s.batch, s.lut.pixels, s.channels, 1, resources);
  if (!resources.workspace) return team.arena.used();
  const View& first_frame = s.frames[0].view;
  team.for_each_block(
      s.batch, s.lut.pixels, [&](Index entry, Index first, Index end, float* buffer) {
        with_packing(packing_of(first_frame, s.channels), [&](auto packing) {
          with_type(first_frame.dtype, [&](auto type) {
            using T = decltype(type);
            constexpr int Packing = decltype(packing)::value;
            const auto block = s.lut.fields > kBoxWidth ? stitch_block<T, Packing, kMean>
                                                        : stitch_block<T, Packing, kValue>;
            block(s, output, entry, first, end, buffer);
          });
        });
      });
  return 0;
}

// Each pixel's source is found as an address, since neighbours may have different cameras.
template <class T>
void stitch_labels_block(const Stitch& s, const T unseen, T* labels, Index entry, Index pixel,
                         Index end) {
  const LookupTable lut = s.lut;
  for (; pixel < end; pixel += kBatch) {
    const int count = int(std::min<Index>(kBatch, end - pixel));
    IndexVec sources[kBatch / kLanes];
    Vec heaviest[kBatch / kLanes] = {};
    for (IndexVec& each : sources) each = IndexVec{} + reinterpret_cast<Index>(&unseen);
    for_each_vector(lut, pixel, count, [&](Index item, int lane) {
      const auto field = [&](Field which) { return load(lut.field(item, which) + lane % kRun); };
      const Image& map = s.frames[lut.cameras[item]];
      IndexVec places;
      const IntVec wins = find_nearest({field(kCentreX), field(kCentreY)}, map, 1, lut.wrap,
                                       reinterpret_cast<Index*>(&places)) &
                          (field(kWeight) > heaviest[lane / kLanes]);
      heaviest[lane / kLanes] = wins ? field(kWeight) : heaviest[lane / kLanes];
      const T* first = static_cast<const T*>(map.view.data) + entry * map.view.stride[0];
      IndexVec& chosen = sources[lane / kLanes];
      chosen ^= __builtin_convertvector(wins, IndexVec) &
                (chosen ^ (reinterpret_cast<Index>(first) + places * Index(sizeof(T))));
    });
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) {
      labels[pixel + i] = *load<const T*>(reinterpret_cast<const Index*>(sources) + i);
      compiler_barrier();
    }
  }
}

Index stitch_labels(const Stitch& s, Index unseen, const View& output, Resources resources) {
  const ThreadTeam team(s.batch, s.lut.pixels, 1, 1, resources);
  if (!resources.workspace) return team.arena.used();
  team.for_each_block(s.batch, s.lut.pixels, [&](Index entry, Index first, Index end, float*) {
    with_bits(output.dtype, [&](auto type) {
      using T = decltype(type);
      stitch_labels_block(s, T(unseen), static_cast<T*>(output.data) + entry * output.stride[0],
                          entry, first, end);
    });
  });
  return 0;
}

inline void stitch_scatter(const LookupTable& lut, int camera, int width, float gain, Band& band) {
  for (Index pixel = 0; pixel < lut.pixels; pixel += kBatch) {
    const int count = int(std::min<Index>(kBatch, lut.pixels - pixel));
    band.start(pixel, count);
    for_each_vector(lut, pixel, count, [&](Index item, int lane) {
      if (lut.cameras[item] != camera) return;
      const auto field = [&](Field which) {
        return which < lut.fields ? load(lut.field(item, which) + lane % kRun) : splat(1);
      };
      const Span<Lanes> down(field(kCentreY), field(kBoxHeight)),
          across(field(kCentreX), field(kBoxWidth));
      const Vec weight = gain * field(kWeight) / (field(kBoxWidth) * field(kBoxHeight));
      const IntVec active = (weight != 0.0f) & band.meets(down.first, down.count);
      if (!any(active)) return;
      const int rows = largest(down.count & active), columns = largest(across.count & active);
      for (int i = 0; i < rows; ++i) {
        for (int j = 0; j < columns; ++j) {
          const IntVec column =
              lut.wrap ? Lanes::modulo(across.first + j, width) : across.first + j;
          band.add(down.first + i, column, weight * down.share(i) * across.share(j), lane);
        }
      }
    });
  }
  band.finish();
}

// The frames of `s` are the gradients to fill; one that is absent is skipped.
Index stitch_backward(const Stitch& s, const View& upstream, Resources resources) {
  const ThreadTeam team(s.batch, s.lut.pixels, s.channels, 1, resources);
  if (!resources.workspace) return team.arena.used();
  const int bands = bands_for(s.batch, team.workers);
  for_each_item(s.batch * s.cameras * bands, team.workers, [&](Index task, int worker) {
    const Index entry = task / bands / s.cameras;
    const int camera = int(task / bands % s.cameras);
    const Image& gradient = s.frames[camera];
    if (!gradient.view.data) return;
    Band band(gradient, upstream, entry, s.channels, int(task % bands), bands,
              team.buffers + worker * team.room);
    stitch_scatter(s.lut, camera, gradient.width, s.gain(entry, camera), band);
  });
  return 0;
}

}  // namespace pano::cpu::PANO_ISA
