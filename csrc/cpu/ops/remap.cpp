// remap, forward and backward. Workers take blocks of output pixels as they come free.

#include "cpu/sampling/resample.h"

namespace pano::cpu::PANO_ISA {

// Of kLanes pixels. Those past the output's end lie outside the image.
PANO_INLINE Places places_of(const Remap& r, Index entry, Index pixel) {
  const float* coords = r.coords + entry * r.coords_step + 2 * pixel;
  float last[2 * kLanes];
  if (__builtin_expect(pixel + kLanes > r.pixels, 0)) {
    std::fill_n(last, 2 * kLanes, -2.0f);
    std::copy_n(coords, 2 * (r.pixels - pixel), last);
    coords = last;
  }
  const Vec low = load(coords), high = load(coords + kLanes);
  return {shuffle<Unzip<0>>(low, high), shuffle<Unzip<1>>(low, high)};
}

template <class T, int Packing>
void remap_nearest(const Remap& remap, const View& output, Index entry, Index pixel, Index end) {
  const Remap r = remap;  // Stores of bytes could change the caller's, for all the compiler knows.
  const int channels = Packing > 1 ? Packing : r.channels;
  const T* image = static_cast<const T*>(r.image.view.data) + entry * r.image.view.stride[0];
  const Index plane = output.stride[1], step = Packing == 1 ? 1 : channels;
  for (; pixel < end; pixel += kBatch) {
    const int count = int(std::min<Index>(kBatch, end - pixel));
    alignas(64) Index places[kBatch];
    IntVec inside[kBatch / kLanes];
    for (int lane = 0; lane < count; lane += kLanes)
      inside[lane / kLanes] =
          find_nearest(places_of(r, entry, pixel + lane), r.image, step, r.wrap, places + lane);
    T* target = static_cast<T*>(output.data) + output.at(entry, 0, pixel, 0);
    for (int c = 0; c < (Packing == 1 ? channels : 1); ++c) {
      const T* source = image + c * r.image.view.stride[1];
#pragma GCC unroll 8
      for (int i = 0; i < count; ++i) {
        std::memcpy(target + c * plane + i * step, source + places[i], step * sizeof(T));
        compiler_barrier();  // Vectors built from single loads would be slower.
      }
    }
    for (int lane = 0; lane < count; lane += kLanes) {
      if (!any(~inside[lane / kLanes])) continue;
      for (int i = lane; i < std::min(count, lane + kLanes); ++i) {
        if (inside[lane / kLanes][i - lane]) continue;
        for (int c = 0; c < channels; ++c) target[c * plane + i * step] = T(r.fill_bits);
      }
    }
  }
}

// Fills `sums` with the samples, or their slopes, of `count` pixels.
template <class T, int Packing, Quantity What>
PANO_INLINE void sample_batch(const Remap& r, Index entry, Index pixel, int count,
                              const Sums<Packing>& sums) {
  Resampler<T, Packing, What> sampler(sums);
  const Source<T> source = sampler.source(r.image, entry, r.wrap);
  sums.clear(count);
  for (int lane = 0; lane < count; lane += kLanes) {
    const Places at = places_of(r, entry, pixel + lane);
    if (!sampler.add_bilinear(source, at.x, at.y, splat(1), lane)) continue;
    const BilinearTaps<Lanes> around(at.x, at.y, r.image, r.wrap);
    const Interpolated<Vec> outside = around.outside();
    sums.add(lane, What == kValue ? around.filling(r.fill, sizeof(T) == 1)
                                  : fill_for_slopes(r.fill) *
                                        (What == kSlopeX ? outside.along_x : outside.along_y));
  }
  sampler.expect(r.coords + entry * r.coords_step + 2 * (pixel + count));
  sampler.finish();
}

template <class T, int Packing>
void remap_bilinear(const Remap& remap, const View& output, Index entry, Index pixel, Index end,
                    float* buffer) {
  const Remap r = remap;
  const Sums<Packing> sums(buffer, r.channels);
  for (; pixel < end; pixel += kBatch) {
    const int count = int(std::min<Index>(kBatch, end - pixel));
    sample_batch<T, Packing, kValue>(r, entry, pixel, count, sums);
    sums.write(static_cast<T*>(output.data) + output.at(entry, 0, pixel, 0), output.stride[1],
               count);
  }
}

Index remap_forward(const Remap& r, const View& output, Resources resources) {
  const ThreadTeam team(r.batch, r.pixels, r.channels, 1, resources);
  if (!resources.workspace) return team.arena.used();
  team.for_each_block(r.batch, r.pixels, [&](Index entry, Index first, Index end, float* buffer) {
    with_packing(packing_of(r.image.view, r.channels), [&](auto packing) {
      constexpr int Packing = decltype(packing)::value;
      if (r.nearest) {
        return with_bits(output.dtype, [&](auto type) {
          remap_nearest<decltype(type), Packing>(r, output, entry, first, end);
        });
      }
      with_type(output.dtype, [&](auto type) {
        remap_bilinear<decltype(type), Packing>(r, output, entry, first, end, buffer);
      });
    });
  });
  return 0;
}

template <int Packing>
void remap_slopes(const Remap& r, const View& upstream, Index entry, Index pixel, Index end,
                  bool add, float* gradient, float* buffer) {
  const Sums<Packing> slopes(buffer, r.channels),
      given(buffer + Sums<1>::floats(r.channels), r.channels);
  for (; pixel < end; pixel += kBatch) {
    const int count = int(std::min<Index>(kBatch, end - pixel));
    float along_x[kBatch], pairs[2 * kBatch];
    given.read(upstream, entry, pixel, count);
    sample_batch<float, Packing, kSlopeX>(r, entry, pixel, count, slopes);
    for (int lane = 0; lane < count; lane += kLanes) store(along_x + lane, slopes.dot(given, lane));
    sample_batch<float, Packing, kSlopeY>(r, entry, pixel, count, slopes);
    for (int lane = 0; lane < count; lane += kLanes) {
      const Vec along[2] = {load(along_x + lane), slopes.dot(given, lane)};
      interleave(along, pairs + 2 * lane);
    }
    float* target = gradient + entry * r.coords_step + 2 * pixel;
    for (int i = 0; i < 2 * count; ++i) target[i] = add ? target[i] + pairs[i] : pairs[i];
  }
}

inline void remap_scatter(const Remap& r, Index entry, Band& band) {
  for (Index pixel = 0; pixel < r.pixels; pixel += kLanes) {
    const int lane = int(pixel % kBatch);
    if (lane == 0) band.start(pixel, int(std::min<Index>(kBatch, r.pixels - pixel)));
    const Places places = places_of(r, entry, pixel);
    BilinearTaps<Lanes> at(places.x, places.y, r.image, r.wrap);
    if (!any(band.meets(at.y.low, IntVec{} + 2))) continue;
    if (r.nearest) {
      at.move_to_nearest();
      band.add(at.y.low, at.x.low, at.inside(0) ? splat(1) : Vec{}, lane);
      continue;
    }
    Vec weights[4];
    corner_weights(at.y.fraction, at.x.fraction, splat(1), weights);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i)
      band.add(at.row(i), at.column(i), at.inside(i) ? weights[i] : Vec{}, lane);
  }
  band.finish();
}

Index remap_backward(const Remap& r, const View& upstream, const RemapGradients& gradients,
                     Resources resources) {
  const ThreadTeam team(r.batch, r.pixels, r.channels, 2, resources);
  if (!resources.workspace) return team.arena.used();
  if (gradients.coords) {
    // Entries that share their coordinates add up in one worker.
    const Index sharing = r.coords_step ? 1 : r.batch;
    team.for_each_block(
        r.batch / sharing, r.pixels, [&](Index entry, Index first, Index end, float* buffer) {
          with_packing(packing_of(r.image.view, r.channels), [&](auto packing) {
            for (Index i = 0; i < sharing; ++i) {
              remap_slopes<decltype(packing)::value>(r, upstream, entry + i, first, end, i > 0,
                                                     gradients.coords, buffer);
            }
          });
        });
  }
  if (gradients.image.data) {
    const int bands = bands_for(r.batch, team.workers);
    for_each_item(r.batch * bands, team.workers, [&](Index item, int worker) {
      Band band({gradients.image, r.image.height, r.image.width}, upstream, item / bands,
                r.channels, int(item % bands), bands, team.buffers + worker * team.room);
      remap_scatter(r, item / bands, band);
    });
  }
  return 0;
}

}  // namespace pano::cpu::PANO_ISA
