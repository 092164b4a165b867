"""A table of located samples, so that a wide layer finds each one's corners and weights once.

An entry is four 64-bit words: two with the corners' segments, negative for none, and one or two
with their weights in the input's type.
"""

import triton
import triton.language as tl

from pano_kernels.ops._core.triton_launch import INTERPRETED, opaque, to_mma_layout
from pano_kernels.ops.deform.triton_sampling import blend, corner_weights

WORDS = tl.constexpr(4)


@triton.jit
def entries(table, pixels, group, slot, out_height, out_width, LAYER: tl.constexpr):
    """A pixel beyond the edge has the entries of the nearest one."""
    entry, y, x, _ = pixels
    pixel = tl.minimum(y, out_height - 1) * out_width + tl.minimum(x, out_width - 1)
    first = (entry * LAYER.groups + group) * out_height * out_width
    return table + ((first + opaque(pixel)) * LAYER.slots + slot) * WORDS


@triton.jit
def _bits(x):
    unsigned: tl.constexpr = tl.uint32 if x.dtype.primitive_bitwidth == 32 else tl.uint16
    return x.to(unsigned, bitcast=True).to(tl.int64)


@triton.jit
def _part(word, INDEX: tl.constexpr, DTYPE: tl.constexpr):
    bits: tl.constexpr = DTYPE.primitive_bitwidth
    return (word >> INDEX * bits).to(tl.int32 if bits == 32 else tl.int16).to(DTYPE, bitcast=True)


@triton.jit
def _corner(location, segment, CORNER: tl.constexpr, LAYER: tl.constexpr):
    return _bits(tl.where(location[1][CORNER], location[0][CORNER] * LAYER.segments + segment, -1))


@triton.jit
def write(entry, valid, location, segment, DTYPE: tl.constexpr, LAYER: tl.constexpr):
    for row in tl.static_range(2):
        left = _corner(location, segment, 2 * row, LAYER)
        tl.store(entry + row, left | _corner(location, segment, 2 * row + 1, LAYER) << 32, valid)
    a, b, c, d = corner_weights(location)
    if tl.float32 == DTYPE or INTERPRETED:
        tl.store(entry + 2, _bits(a) | _bits(b) << 32, valid)
        tl.store(entry + 3, _bits(c) | _bits(d) << 32, valid)
    else:
        upper = _bits(a.to(DTYPE)) | _bits(b.to(DTYPE)) << 16
        tl.store(entry + 2, upper | _bits(c.to(DTYPE)) << 32 | _bits(d.to(DTYPE)) << 48, valid)


@triton.jit
def sample(lanes, entry, LAYER: tl.constexpr):
    """The masked samples of one slot, as a [pixels, lanes] matrix of the input's type."""
    dtype: tl.constexpr = lanes.dtype.element_ty
    acc = None
    for each in tl.static_range(4):
        index = opaque(_part(tl.load(entry + each // 2), each % 2, tl.int32))[:, None]
        if dtype == tl.float32 or INTERPRETED:
            weights = _part(tl.load(entry + 2 + each // 2), each % 2, tl.float32)
        else:
            weights = _part(tl.load(entry + 2), each, dtype)
        pointers = lanes + index.to(tl.int64) * LAYER.segment
        acc = blend(acc, tl.load(pointers, index >= 0, other=0.0), weights)
    return to_mma_layout(acc.to(dtype))
