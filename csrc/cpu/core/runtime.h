// Threads and working memory.
#pragma once

#include <algorithm>
#include <atomic>

#include "cpu/api.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

namespace pano::cpu::PANO_ISA {

constexpr int kCacheLine = 16;  // floats

template <class T>
constexpr T blocks_of(T size, Index block) {
  return T((size + block - 1) / block);
}

template <class T>
constexpr T round_up(T size, Index block) {
  return T(blocks_of(size, block) * block);
}

// A row length of an odd number of cache lines, so that a column does not fall into one cache set.
constexpr Index spread_row(Index floats) {
  return (blocks_of(floats, kCacheLine) | 1) * kCacheLine;
}

struct Range {
  int first, count;

  int end() const { return first + count; }
  // Part `index` of `parts` even ones, cut at multiples of `unit`.
  static Range part(int size, Index index, Index parts, int unit = 1) {
    const Index units = blocks_of(size, unit);
    const int first = int(units * index / parts * unit);
    return {first, int(std::min<Index>(size, units * (index + 1) / parts * unit)) - first};
  }
};

// Calls work(worker) for each worker, on a thread each where OpenMP grants them.
template <class Work>
void for_each_worker(int workers, Work work) {
#pragma omp parallel for num_threads(workers) schedule(static, 1) if (workers > 1)
  for (int worker = 0; worker < workers; ++worker) work(worker);
}

// Calls work(item, worker) for each item. A worker starts on an even share, which is what it wrote
// in the layer before and still has in its cache, and then helps the others.
template <class Work>
void for_each_item(Index items, int workers, Work work) {
  struct alignas(kCacheLine * sizeof(float)) Share {
    std::atomic<Index> taken{0};
  };
  workers = int(std::clamp<Index>(items, 1, workers));
  std::vector<Share> shares(workers);
  for_each_worker(workers, [&](int worker) {
    for (int turn = 0; turn < workers; ++turn) {
      const int owner = (worker + turn) % workers;
      const Index first = items * owner / workers, count = items * (owner + 1) / workers - first;
      for (Index i; (i = shares[owner].taken.fetch_add(1, std::memory_order_relaxed)) < count;)
        work(first + i, worker);
    }
  });
}

// Calls work(item, the worker's likely next item, worker), handing out short runs of items.
template <class Work>
void for_each_in_runs(Index items, int workers, Work work) {
  const Index run = blocks_of(items, 32 * workers);
  for_each_item(blocks_of(items, run), workers, [&](Index index, int worker) {
    for (Index item = index * run; item < std::min(items, (index + 1) * run); ++item)
      work(item, std::min(item + 1, items - 1), worker);
  });
}

// Calls work(item, worker) for each item, in even runs, which keep each thread's streams long.
template <class Work>
void for_each_run(Index items, int workers, Work work) {
  for_each_worker(workers, [&](int worker) {
    for (Index item = items * worker / workers; item < items * (worker + 1) / workers; ++item) {
      work(item, worker);
    }
  });
}

// Shares `entries` lines of `length` items evenly, and calls work(worker, entry, first, end) for
// each piece of a share that lies in one line and has at most `longest` items.
template <class Work>
void for_each_span(Index entries, Index length, Index longest, int workers, Work work) {
  const Index items = entries * length;
  for_each_worker(workers, [&](int worker) {
    for (Index next = items * worker / workers, end = items * (worker + 1) / workers; next < end;) {
      const Index first = next % length, taken = std::min({longest, end - next, length - first});
      work(worker, next / length, int(first), int(first + taken));
      next += taken;
    }
  });
}

// Waking a thread costs about as much as a million multiply-adds.
inline int workers_for(double multiply_adds, int threads) {
  return int(std::clamp<double>(multiply_adds / 1e6, 1, threads));
}

// Cuts buffers from the caller's workspace or, without one, only measures them.
class Arena {
 public:
  explicit Arena(float* workspace) : base_(workspace) {}
  Arena(const Arena&) = delete;
  ~Arena() {
    if (base_) {
      ASAN_UNPOISON_MEMORY_REGION(base_, used_ * sizeof(float));
    }
  }

  // The gap after each buffer lets AddressSanitizer see an overrun.
  template <class T = float>
  T* take(Index count) {
    static_assert(sizeof(T) % sizeof(float) == 0);
    count *= sizeof(T) / sizeof(float);
    const Index first = used_;
    used_ += round_up(count, kCacheLine) + kCacheLine;
    if (!base_) return nullptr;
    ASAN_POISON_MEMORY_REGION(base_ + first + count, (used_ - first - count) * sizeof(float));
    return reinterpret_cast<T*>(base_ + first);
  }

  Index used() const { return used_; }

 private:
  float* base_;
  Index used_ = 0;
};

}  // namespace pano::cpu::PANO_ISA
