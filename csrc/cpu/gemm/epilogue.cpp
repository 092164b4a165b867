#include "cpu/gemm/epilogue.h"

#include <array>

#include "cpu/gemm/activations.h"

namespace pano::cpu::PANO_ISA {

namespace {

constexpr int kNoResidual = -1;

// target = After(Before(source) + residual). Either operand may be the target itself.
template <int Before, int After>
void pass(Block target, Block source, Block residual, int pixels, Range channels,
          const float* before, const float* after) {
  const auto run = [=](auto together, int first) __attribute__((always_inline)) {
    constexpr int kCount = together;
    for_each_vector(channels.count, [&](int c, int lanes) __attribute__((always_inline)) {
      Vec x[kCount];
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i)
        x[i] = load_some(source.data + (first + i) * source.row + c, lanes);
      apply<Before>(x, before, channels.first + c);
      if constexpr (After != kNoResidual) {
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i)
          x[i] += load_some(residual.data + (first + i) * residual.row + c, lanes);
        apply<After>(x, after, channels.first + c);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i)
        store_some(target.data + (first + i) * target.row + c, x[i], lanes);
    });
  };
  constexpr std::integral_constant<int, kRegisters / 8> several;
  int p = 0;
  for (; p + several <= pixels; p += several) run(several, p);
  for (; p < pixels; ++p) run(std::integral_constant<int, 1>(), p);
}

template <int After, int... Before>
constexpr auto passes(std::integer_sequence<int, Before...>) {
  return std::array{pass<Before, After>...};
}

// The rectifiers are what mostly surrounds a residual, so only they share its pass.
constexpr auto kRectifiers = std::make_integer_sequence<int, kPrelu + 1>();
constexpr auto kAlone = passes<kNoResidual>(std::make_integer_sequence<int, kMish + 1>());
constexpr std::array kWithResidual = {passes<kIdentity>(kRectifiers), passes<kRelu>(kRectifiers),
                                      passes<kPrelu>(kRectifiers)};

}  // namespace

void activate(const Activation& activation, Block values, int pixels, Range channels) {
  if (activation.kind)
    kAlone[activation.kind](values, values, {}, pixels, channels, activation.parameters, nullptr);
}

void finish(const Epilogue& epilogue, Pixels pixels, Range channels, Block results) {
  const Block output = pixels.of(epilogue.output, channels);
  const bool planar = output.column != 1 && channels.count > 1;
  const Block target = planar ? results : output;
  Activation before = epilogue.before, after = epilogue.after;
  if (epilogue.residual.data) {
    if (before.kind > kPrelu) activate(std::exchange(before, {}), results, pixels.count, channels);
    const Activation joined = after.kind > kPrelu ? Activation{} : std::exchange(after, {});
    kWithResidual[joined.kind][before.kind](target, results, pixels.of(epilogue.residual, channels),
                                            pixels.count, channels, before.parameters,
                                            joined.parameters);
  } else if (before.kind || !planar) {
    kAlone[before.kind](target, results, {}, pixels.count, channels, before.parameters, nullptr);
  }
  activate(after, target, pixels.count, channels);
  if (planar) copy(output, results, pixels.count, channels.count);
}

void apply_affine(const Affine& affine, Block target, Block source, Pixels pixels, Range channels) {
  static constexpr float kOne = 1, kZero = 0;
  const auto operand = [&](const View& view, const float& absent) {
    return view.data ? pixels.of(view, channels) : Block{const_cast<float*>(&absent), 0, 0};
  };
  const Block scale = operand(affine.scale, kOne), shift = operand(affine.shift, kZero);
  for (int p = 0; p < pixels.count; ++p) {
    const float *from = source.at(p, 0), *scales = scale.at(p, 0), *shifts = shift.at(p, 0);
    float* to = target.at(p, 0);
    const Vec one_scale = splat(*scales), one_shift = splat(*shifts);
    for_each_vector(channels.count, [&](int c, int lanes) {
      const Vec factor = scale.column ? load_some(scales + c, lanes) : one_scale;
      const Vec term = shift.column ? load_some(shifts + c, lanes) : one_shift;
      store_some(to + c, load_some(from + c, lanes) * factor + term, lanes);
    });
  }
}

}  // namespace pano::cpu::PANO_ISA
