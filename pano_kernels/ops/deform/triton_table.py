"""A table of located samples, so that a wide layer finds each one's corners and weights once.

It starts with a segment of zeros, which stands for every corner outside the image, so that gathers
need no masks. An entry is six 64-bit words: the four corners' distances from the input, in vectors
of 16 bytes, and then their weights in the input's type.
"""

import triton
import triton.language as tl

from pano_kernels.ops._core.triton_launch import INTERPRETED, opaque, to_mma_layout
from pano_kernels.ops.deform.triton_sampling import blend, corner_weights

WORDS = tl.constexpr(6)


def size(samples: int, segment: int) -> int:
    """In words."""
    return segment // 2 + samples * WORDS.value


@triton.jit
def entries(table, pixels, group, slot, out_height, out_width, LAYER: tl.constexpr):
    """A pixel beyond the edge has the entries of the nearest one."""
    entry, y, x, _ = pixels
    pixel = tl.minimum(y, out_height - 1) * out_width + tl.minimum(x, out_width - 1)
    first = (entry * LAYER.groups + group) * out_height * out_width
    return table + LAYER.segment // 2 + ((first + opaque(pixel)) * LAYER.slots + slot) * WORDS


@triton.jit
def write_zeros(table, LAYER: tl.constexpr):
    for first in range(0, LAYER.segment // 2, 16):
        tl.store(table + first + tl.arange(0, 16), 0)


@triton.jit
def _bits(x):
    unsigned: tl.constexpr = tl.uint32 if x.dtype.primitive_bitwidth == 32 else tl.uint16
    return x.to(unsigned, bitcast=True).to(tl.int64)


@triton.jit
def _part(word, INDEX: tl.constexpr, DTYPE: tl.constexpr):
    bits: tl.constexpr = DTYPE.primitive_bitwidth
    return (word >> INDEX * bits).to(tl.int32 if bits == 32 else tl.int16).to(DTYPE, bitcast=True)


@triton.jit
def write(table, entry, valid, input, first_pixel, location, segment, LAYER: tl.constexpr):
    """`first_pixel` is that of the batch entry."""
    dtype: tl.constexpr = input.dtype.element_ty
    vectors: tl.constexpr = LAYER.segment * dtype.primitive_bitwidth // 128
    zeros = (table.to(tl.int64) - input.to(tl.int64)) // 16
    for each in tl.static_range(4):
        distance = ((first_pixel + location[0][each]) * LAYER.segments + segment) * vectors
        tl.store(entry + each, tl.where(location[1][each], distance, zeros), valid)
    a, b, c, d = corner_weights(location)
    if dtype == tl.float32 or INTERPRETED:
        tl.store(entry + 4, _bits(a) | _bits(b) << 32, valid)
        tl.store(entry + 5, _bits(c) | _bits(d) << 32, valid)
    else:
        upper = _bits(a.to(dtype)) | _bits(b.to(dtype)) << 16
        tl.store(entry + 4, upper | _bits(c.to(dtype)) << 32 | _bits(d.to(dtype)) << 48, valid)


@triton.jit
def sample(lanes, entry):
    """The masked samples of one slot, as a [pixels, lanes] matrix of the input's type."""
    dtype: tl.constexpr = lanes.dtype.element_ty
    acc = None
    for each in tl.static_range(4):
        distance = tl.load(entry + each)[:, None] * (128 // dtype.primitive_bitwidth)
        if dtype == tl.float32 or INTERPRETED:
            weights = _part(tl.load(entry + 4 + each // 2), each % 2, tl.float32)
        else:
            weights = _part(tl.load(entry + 4), each, dtype)
        acc = blend(acc, tl.load(lanes + distance), weights)
    return to_mma_layout(acc.to(dtype))
