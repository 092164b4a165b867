// The GEMM's register tiles, one for each size and kind of operands.
#include "cpu/gemm/gemm.h"

namespace pano::cpu::PANO_ISA {

namespace {

constexpr bool is_integer(Operands kind) { return kind >= kInt8; }

// Without a dot product, partial sums take registers of their own.
constexpr int rows_of(Operands kind) {
  return kind == kInt8 || kind == kInt8In16Bits ? 4 : kTileRows;
}

template <Operands Kind, int Rows, int Vectors>
class Tile {
 public:
  PANO_INLINE void start(Block values) {
    for_each(
        [&](int i, int j) { sums_[0][i][j] = load(values.data + i * values.row + j * kLanes); });
  }

  // each_pair() is called for every second depth.
  template <class EachPair>
  PANO_INLINE void multiply(Block left, Panels right, int depth, EachPair each_pair) {
    if constexpr (is_integer(Kind)) {
      accumulate(whole_, left, right, depth, each_pair);
    } else {
      accumulate(sums_, left, right, depth, each_pair);
    }
  }

  // Turns integer sums into floats.
  PANO_INLINE void widen() {
    for_each([&](int i, int j) { sums_[0][i][j] = to_floats(BitsVec(whole_[0][i][j])); });
  }

  PANO_INLINE void dequantize(const float* scales) {
    widen();
    for_each([&](int i, int j) { sums_[0][i][j] *= load(scales + j * kLanes); });
  }

  PANO_INLINE void add(Block values) {
    for_each(
        [&](int i, int j) { sums_[0][i][j] += load(values.data + i * values.row + j * kLanes); });
  }

  // The GEMM that follows is time enough.
  static PANO_INLINE void prefetch(Block values) {
    for_each([&](int i, int j) {
      if (j * kLanes % 16 == 0 || j == Vectors - 1)
        __builtin_prefetch(values.data + i * values.row + j * kLanes);
    });
  }

  PANO_INLINE void clamp_to(const float* bounds) {
    const Vec low = splat(bounds[0]), high = splat(bounds[1]);
    for_each([&](int i, int j) { sums_[0][i][j] = clamp(sums_[0][i][j], low, high); });
  }

  PANO_INLINE void write(Block result) {
    for_each(
        [&](int i, int j) { store(result.data + i * result.row + j * kLanes, sums_[0][i][j]); });
  }

 private:
  // A narrow tile has too few accumulators to hide an FMA's latency, so odd steps get their own.
  static constexpr int kSets = Vectors == 1 && rows_of(Kind) == kTileRows ? 2 : 1;

  static PANO_INLINE IntVec broadcast(const float* word) { return IntVec{} + load<int32_t>(word); }

  template <class V>
  static PANO_INLINE V multiply_add(V sum, const float* element, V vector) {
    if constexpr (Kind == kFloats) return sum + *element * vector;
    if constexpr (Kind == kBf16) return dot_bf16(sum, Vec(broadcast(element)), vector);
    if constexpr (Kind == kInt8 || Kind == kInt8In16Bits)
      return sum + dot_bytes(broadcast(element), vector);
    if constexpr (Kind == kInt8ByDotProduct) return dot_product(sum, broadcast(element), vector);
    if constexpr (Kind == kInt16)
      return sum + dot_shorts(SignedShortVec(broadcast(element)), SignedShortVec(vector));
    if constexpr (Kind == kInt16ByDotProduct)
      return dot_product_of_shorts(sum, broadcast(element), vector);
  }

  template <class V, class EachPair>
  PANO_INLINE void accumulate(V (&sets)[kSets][Rows][Vectors], Block left, Panels right, int depth,
                              EachPair each_pair) {
    const auto step = [&](V(&set)[Rows][Vectors]) __attribute__((always_inline)) {
      V vectors[Vectors];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) vectors[j] = load<V>(right.data + j * kLanes);
      for_each([&](int i, int j) {
        const V sum = multiply_add(set[i][j], left.data + i * left.row, vectors[j]);
        set[i][j] = is_integer(Kind) ? in_order(sum) : sum;
      });
      left.data += left.column, right.data += right.row;
    };
    for (; depth >= 2; depth -= 2) {
      each_pair();
      if constexpr (Kind == kInt8In16Bits) {
        two_steps_in_16_bits(left, right);
        left.data += 2 * left.column, right.data += 2 * right.row;
      } else {
        step(sets[0]), step(sets[kSets - 1]);
      }
    }
    if (depth) step(sets[0]);
    if constexpr (kSets == 2) for_each([&](int i, int j) { sets[0][i][j] += sets[1][i][j]; });
  }

  // Four products are summed before they are widened, which saves a quarter of the multiplies.
  PANO_INLINE void two_steps_in_16_bits(Block left, Panels right) {
    IntVec vectors[2][Vectors];
#pragma GCC unroll 8
    for (int n = 0; n < 2 * Vectors; ++n)
      vectors[n % 2][n / 2] = load<IntVec>(right.data + n % 2 * right.row + n / 2 * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      SignedShortVec partial[Vectors] = {};
#pragma GCC unroll 2
      for (int k = 0; k < 2; ++k) {
        const IntVec element = broadcast(left.at(i, k));
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j)
          partial[j] = in_order(partial[j] + dot_byte_pairs(element, vectors[k][j]));
      }
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j)
        whole_[0][i][j] = in_order(whole_[0][i][j] + dot_shorts(partial[j], SignedShortVec{} + 1));
    }
  }

  template <class Visit>
  static PANO_INLINE void for_each(Visit visit) {
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) visit(i, j);
    }
  }

  Vec sums_[kSets][Rows][Vectors] = {};
  IntVec whole_[kSets][Rows][Vectors] = {};
};

template <Operands Kind, int Rows, int Vectors>
__attribute__((flatten)) void tile(Block result, Block left, Panels right, int depth,
                                   bool accumulate) {
  Tile<Kind, Rows, Vectors> sums;
  if (accumulate) sums.start(result);
  sums.multiply(left, right, depth, [] {});
  if (is_integer(Kind)) sums.widen();
  sums.write(result);
}

// From row `first` on, in tiles of `Rows` and then in smaller ones.
template <Operands Kind, int Rows, int Vectors>
__attribute__((flatten)) void panel_from(const PanelTask& task, int first, uintptr_t ahead) {
  const Panels right = {task.right.data,
                        kPanel <= kNarrowestPanel ? kNarrowestPanel : task.right.row};
  const int step = task.ahead_step;
  // Eight rows are better done as two fours, than as six and two.
  const auto fits = [&] {
    return task.rows - first >= Rows && (Rows < 5 || task.rows - first != 8);
  };
  for (; fits(); first += Rows) {
    if (task.lines) task.prefetcher->advance(task.lines);
    const Block result = task.result.from(first, 0);
    const auto& [output, residual, bounds] = task.epilogue;
    Tile<Kind, Rows, Vectors> sums;
    if (output.data) sums.prefetch(output.from(first, 0));
    if (residual.data && residual.data != output.data) sums.prefetch(residual.from(first, 0));
    const Block start = task.accumulate ? result : Block{const_cast<float*>(task.bias), 0, 1};
    if (!is_integer(Kind) && start.data) sums.start(start);
    sums.multiply({task.left.at(first, 0), task.left.row, 1}, right, task.depth, [&] {
      for (int k = 0; k < (Vectors > 2 ? 2 : 1); ++k)
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + k * step), 0, 2);
      ahead += 2 * step;
    });
    if (is_integer(Kind)) sums.dequantize(task.scales);
    if (is_integer(Kind) && start.data) sums.add(start);
    if (residual.data) sums.add(residual.from(first, 0));
    if (bounds) sums.clamp_to(bounds);
    sums.write(output.data ? output.from(first, 0) : result);
  }
  if constexpr (Rows > 1) {
    if (first < task.rows) panel_from<Kind, Rows - 1, Vectors>(task, first, ahead);
  }
}

template <Operands Kind, int Vectors>
void panel(const PanelTask& task) {
  panel_from<Kind, rows_of(Kind), Vectors>(task, 0, task.ahead);
}

template <Operands Kind, bool Exists, int... Size, int... Width>
constexpr MicroKernels kernels_of(std::integer_sequence<int, Size...>,
                                  std::integer_sequence<int, Width...>) {
  if constexpr (!Exists) {
    return {};
  } else if constexpr (is_integer(Kind) && !is_int16(Kind)) {
    return {{}, {panel<Kind, Width + 1>...}};
  } else {
    return {{tile<Kind, Size / kTileVectors + 1, Size % kTileVectors + 1>...},
            {panel<Kind, Width + 1>...}};
  }
}
constexpr auto kSizes = std::make_integer_sequence<int, kTileRows * kTileVectors>();
constexpr auto kWidths = std::make_integer_sequence<int, kTileVectors>();

}  // namespace

extern const MicroKernels kMicroKernels[kKindsOfOperands] = {
    kernels_of<kFloats, true>(kSizes, kWidths),
    kernels_of<kBf16, kHasBf16>(kSizes, kWidths),
    kernels_of<kInt8, true>(kSizes, kWidths),
    kernels_of<kInt8In16Bits, kHasBytePairs>(kSizes, kWidths),
    kernels_of<kInt8ByDotProduct, kHasDotProduct>(kSizes, kWidths),
    kernels_of<kInt16, true>(kSizes, kWidths),
    kernels_of<kInt16ByDotProduct, kHasVnni>(kSizes, kWidths),
};

}  // namespace pano::cpu::PANO_ISA
