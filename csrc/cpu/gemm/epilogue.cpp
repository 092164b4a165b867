#include "cpu/gemm/epilogue.h"

#include <array>

#include "cpu/gemm/activations.h"

namespace pano::cpu::PANO_ISA {

namespace {

constexpr int kNoResidual = -1;

// target = After(Before(source) + residual). Either operand may be the target itself.
struct Pass {
  Strided<uint8_t> target, residual;  // whatever their types, with strides in elements
  Block source;
  int pixels;
  Range channels;
  const float *before, *after;
  QParams target_qparams, residual_qparams;
};

template <int Before, int After, class Target, class Residual>
void run(const Pass& given) {
  constexpr bool kQuantizes = std::is_integral_v<Target>;
  const Pass pass = given;  // Stores of bytes could change the caller's.
  const QParams &written = pass.target_qparams, &added = pass.residual_qparams;
  const Vec gain = splat(kQuantizes ? 1 / written.scale : 1), zero = splat(written.zero_point);
  const Vec scale = splat(added.scale), shift = splat(-added.scale * added.zero_point);
  const auto some = [&](auto together, Index first) __attribute__((always_inline)) {
    constexpr int kCount = together;
    const float* const source = pass.source.data + first * pass.source.row;
    Target* const target = reinterpret_cast<Target*>(pass.target.data) + first * pass.target.row;
    const Residual* const residual =
        reinterpret_cast<Residual*>(pass.residual.data) + first * pass.residual.row;
    for_each_vector(pass.channels.count, [&](int c, int lanes) __attribute__((always_inline)) {
      Vec x[kCount];
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i) x[i] = load_some(source + i * pass.source.row + c, lanes);
      apply<Before>(x, pass.before, pass.channels.first + c);
      if constexpr (After != kNoResidual) {
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) {
          const Vec term = load_some(residual + i * pass.residual.row + c, lanes);
          x[i] += std::is_integral_v<Residual> ? term * scale + shift : term;
        }
        apply<After>(x, pass.after, pass.channels.first + c);
      }
      if constexpr (kQuantizes) {
        Vec four[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) four[i] = x[i % kCount] * gain + zero;
        store_quarters<kCount>(target + c, pass.target.row, to_bytes(four), lanes);
      } else {
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) store_some(target + i * pass.target.row + c, x[i], lanes);
      }
    });
  };
  constexpr std::integral_constant<int, kQuantizes ? 4 : kRegisters / 8> several;
  int p = 0;
  for (; p + several <= pass.pixels; p += several) some(several, p);
  for (; p < pass.pixels; ++p) some(std::integral_constant<int, 1>(), p);
}

template <int After, class Target, class Residual, int... Before>
constexpr auto passes(std::integer_sequence<int, Before...>) {
  return std::array{run<Before, After, Target, Residual>...};
}

// The rectifiers are what mostly surrounds a residual or precedes rounding, so only they share
// those passes.
constexpr auto kRectifiers = std::make_integer_sequence<int, kPrelu + 1>();
constexpr auto kAlone =
    passes<kNoResidual, float, float>(std::make_integer_sequence<int, kMish + 1>());
constexpr auto kToBytes = passes<kNoResidual, uint8_t, float>(kRectifiers);
template <class Target, class Residual>
constexpr std::array kSums = {passes<kIdentity, Target, Residual>(kRectifiers),
                              passes<kRelu, Target, Residual>(kRectifiers),
                              passes<kPrelu, Target, Residual>(kRectifiers)};
// By whether the target and the residual are bytes, and then by After and Before.
constexpr std::array kWithResidual = {std::array{kSums<float, float>, kSums<float, uint8_t>},
                                      std::array{kSums<uint8_t, float>, kSums<uint8_t, uint8_t>}};

Strided<uint8_t> untyped(Block block) {
  return {reinterpret_cast<uint8_t*>(block.data), block.row, block.column};
}

Strided<uint8_t> untyped(const View& map, Pixels pixels, Range channels) {
  return map.dtype == kUInt8 ? pixels.of<uint8_t>(map, channels)
                             : untyped(pixels.of(map, channels));
}

}  // namespace

void activate(const Activation& activation, Block values, int pixels, Range channels) {
  if (activation.kind)
    kAlone[activation.kind]({untyped(values), {}, values, pixels, channels, activation.parameters});
}

void finish(const Epilogue& epilogue, Pixels pixels, Range channels, Block results) {
  const bool sums = epilogue.residual.data, quantizes = epilogue.output.dtype == kUInt8;
  const Strided<uint8_t> output = untyped(epilogue.output, pixels, channels);
  Activation before = epilogue.before, late = epilogue.after;
  if (before.kind > kPrelu && (sums || quantizes))
    activate(std::exchange(before, {}), results, pixels.count, channels);
  const Activation joined = sums && late.kind <= kPrelu ? std::exchange(late, {}) : Activation{};
  const bool staged = quantizes ? late.kind : output.column != 1 && channels.count > 1;
  Pass pass = {staged ? untyped(results) : output,
               {},
               results,
               pixels.count,
               channels,
               before.parameters,
               joined.parameters,
               epilogue.output_qparams,
               epilogue.residual_qparams};
  if (sums) {
    pass.residual = untyped(epilogue.residual, pixels, channels);
    kWithResidual[quantizes && !staged][epilogue.residual.dtype == kUInt8][joined.kind]
                 [before.kind](pass);
  } else if (before.kind || !staged) {
    (quantizes && !staged ? kToBytes[before.kind] : kAlone[before.kind])(pass);
  }
  if (!staged) {
    if (late.kind) activate(late, pixels.of(epilogue.output, channels), pixels.count, channels);
    return;
  }
  activate(late, results, pixels.count, channels);
  pass.target = output;
  quantizes ? kToBytes[kIdentity](pass)
            : copy(pixels.of(epilogue.output, channels), results, pixels.count, channels.count);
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
