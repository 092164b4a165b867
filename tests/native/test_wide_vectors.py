"""AVX-512's tiles, bfloat16 and VNNI on any x86 CPU, with its instructions done in software."""

import platform
import shutil

import pytest

import build_native
from support import sanitized

# Only the size of a vector changes, so its portable code stands in for the intrinsics.
_SOFTWARE_BF16 = """
constexpr bool kHasBf16 = true;
inline Vec to_bf16(Vec low, Vec high) {
  ShortVec halves;
  for (int i = 0; i < 2 * kLanes; ++i) {
    const uint32_t bits = BitsVec(i < kLanes ? low : high)[i % kLanes];
    halves[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return Vec(halves);
}
inline Vec dot_bf16(Vec sums, Vec left, Vec right) {
  const BitsVec a = BitsVec(left), b = BitsVec(right);
  return sums + Vec(a << 16) * Vec(b << 16) + Vec(a >> 16 << 16) * Vec(b >> 16 << 16);
}
#if 0
"""
_SOFTWARE_VNNI = """
constexpr bool kHasVnni = true, kHasDotProduct = true;
inline IntVec dot_product(IntVec sums, IntVec left, IntVec right) {
  return sums + dot_bytes(left, right);
}
inline IntVec dot_product_of_shorts(IntVec sums, IntVec left, IntVec right) {
  return sums + dot_shorts(SignedShortVec(left), SignedShortVec(right));
}
"""
_SOFTWARE_BYTE_PAIRS = """
constexpr bool kHasBytePairs = true;
inline SignedShortVec dot_byte_pairs(IntVec left, IntVec right) {
  const SignedShortVec low = SignedShortVec(ShortVec(right) << 8) >> 8;
  return SignedShortVec(ShortVec(left) & 0xff) * low +
         SignedShortVec(ShortVec(left) >> 8) * (SignedShortVec(right) >> 8);
}
"""
_EDITS = {
    "core/simd.h": {
        "kLanes = 4, kRegisters = 16": "kLanes = 16, kRegisters = 32",
        "constexpr bool kHasBf16 = false;": _SOFTWARE_BF16,
        "Vec dot_bf16(Vec sums, Vec left, Vec right);": "#endif",
        "#elif defined(__SSE2__)": "#elif 0",
        "return mask[0] | mask[1] | mask[2] | mask[3];": (
            "const IntVec none = {}; return std::memcmp(&mask, &none, sizeof mask);"
        ),
        "return quad(0);": "__builtin_trap();",  # Only the resampling ops gather.
    },
    "core/simd_integer.h": {
        "#elif defined(__SSE2__)": "#elif 0",
        "constexpr bool kHasBytePairs = false;": _SOFTWARE_BYTE_PAIRS,
        "constexpr bool kHasVnni = false, kHasDotProduct = false;": _SOFTWARE_VNNI,
    },
    "core/dispatch.cpp": {"__builtin_cpu_supports(": "bool("},
}


@pytest.mark.release
@sanitized.needs_gcc
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_the_fused_ops_with_sixteen_lanes(tmp_path):
    sources = shutil.copytree(build_native.SOURCES, tmp_path / "csrc") / "cpu"
    for name, edits in _EDITS.items():
        text = (sources / name).read_text()
        for old, new in edits.items():
            assert old in text
            text = text.replace(old, new)
        (sources / name).write_text(text)
    sanitized.build_cpu(tmp_path, "avx512", [], sources.parent)
    files = "tests/ops/test_fused.py", "tests/ops/test_fused_int8.py"
    sanitized.assert_passes(
        sanitized.run_tests(tmp_path, "--backends=cpu-avx512", *files), at_least=56
    )
