"""Bilinear samples for a tile of pixels, as the Triton kernels take them.

A slot is one tap of one segment (see packing.py), and its lanes are channels of that segment. A
tile is [pixels * slots, lanes]: one slot of many lanes for a wide layer, several slots of four
lanes for an RGB stem, and many slots of one lane for a deformable MLP. Rearranged as
[pixels, slots * lanes], it is a GEMM operand.

Pixels and slots share one axis so that Triton gives a sample's offset and its four corners to the
same thread. On two axes it passes every address through shared memory.
"""

import triton
import triton.language as tl

from pano_kernels.ops._core import sampling
from pano_kernels.ops._core.triton_epilogue import sigmoid
from pano_kernels.ops._core.triton_launch import INTERPRETED, opaque, promote_index, to_mma_layout

_FAR = tl.constexpr(sampling.FAR)


@triton.jit
def tile_count(out_height, out_width, PIXELS: tl.constexpr, TILE_WIDTH: tl.constexpr):
    return tl.cdiv(out_height, PIXELS // TILE_WIDTH) * tl.cdiv(out_width, TILE_WIDTH)


@triton.jit
def tile_pixels(
    tile, pixel, out_height, out_width,
    LAYER: tl.constexpr, PIXELS: tl.constexpr, TILE_WIDTH: tl.constexpr,
):  # fmt: skip
    """(batch entry, rows, columns, which exist) in a rectangle, whose samples share cache lines."""
    across = tl.cdiv(out_width, TILE_WIDTH)
    per_entry = tile_count(out_height, out_width, PIXELS, TILE_WIDTH)
    y = tile % per_entry // across * (PIXELS // TILE_WIDTH) + pixel // TILE_WIDTH
    x = tile % across * TILE_WIDTH + pixel % TILE_WIDTH
    valid = (y < out_height) & (x < out_width)
    return (tile // per_entry).to(tl.int64), promote_index(y, LAYER), promote_index(x, LAYER), valid


@triton.jit
def address(tensor, strides, entry, channel, y, x):
    return tensor + entry * strides[0] + (channel * strides[1] + y * strides[2] + x * strides[3])


@triton.jit
def sample_address(tensor, strides, pixels, channel):
    """Addresses a value per sample, hiding that they adjoin: a thread owns one, not a vector."""
    entry, y, x, _ = pixels
    position = channel * strides[1] + y * strides[2] + x * strides[3]
    return tensor + entry * strides[0] + opaque(position)


@triton.jit
def tile_samples(PIXELS: tl.constexpr, SLOTS: tl.constexpr, LAYER: tl.constexpr):
    """(pixel, slot) of each sample, in the order in which offsets lie in memory."""
    position = tl.arange(0, PIXELS * SLOTS)
    if SLOTS == 1:
        pixel, slot = position, tl.zeros_like(position)
    elif LAYER.pixels_inner:
        pixel, slot = position % PIXELS, position // PIXELS
    else:
        pixel, slot = position // SLOTS, position % SLOTS
    return pixel, slot


@triton.jit
def as_matrix(tile, PIXELS: tl.constexpr, LAYER: tl.constexpr):
    SLOTS: tl.constexpr = tile.shape[0] // PIXELS
    LANES: tl.constexpr = tile.shape[1]
    if LAYER.pixels_inner and SLOTS > 1:
        tile = tl.permute(tl.reshape(tile, (SLOTS, PIXELS, LANES)), (1, 0, 2))
    return to_mma_layout(tl.reshape(tile, (PIXELS, SLOTS * LANES)))


@triton.jit
def as_tile(matrix, LANES: tl.constexpr, LAYER: tl.constexpr):
    PIXELS: tl.constexpr = matrix.shape[0]
    SLOTS: tl.constexpr = matrix.shape[1] // LANES
    if LAYER.pixels_inner and SLOTS > 1:
        matrix = tl.permute(tl.reshape(matrix, (PIXELS, SLOTS, LANES)), (1, 0, 2))
    return tl.reshape(matrix, (PIXELS * SLOTS, LANES))


@triton.jit
def _neighbours(base, offset, size, valid, WRAP: tl.constexpr):
    in_range = tl.abs(offset) < _FAR
    integer = tl.where(in_range, tl.floor(offset), 0.0)
    fraction = tl.where(tl.abs(offset) >= _FAR, 0.0, offset - integer)
    low = base + integer.to(tl.int32)
    low_inside, high_inside = in_range & valid, in_range & valid
    if WRAP:
        low = low % size
        low = tl.where(low < 0, low + size, low)
        high = tl.where(low + 1 == size, 0, low + 1)
    else:
        high = low + 1
        low_inside &= (low >= 0) & (low < size)
        high_inside &= (high >= 0) & (high < size)
    return low, high, low_inside, high_inside, fraction


@triton.jit
def offset_channel(tap, segment, LAYER: tl.constexpr):
    """The mask's channel for a slot. The offset's are twice that, and the next."""
    return promote_index(segment // LAYER.segments_per_offset * LAYER.taps + tap, LAYER)


@triton.jit
def locate(
    offset, offset_strides, mask, mask_strides, height, width, pixels, tap, segment, slot_valid,
    LAYER: tl.constexpr, limit=None,
):  # fmt: skip
    """Where the slots of a tile sample: (places, inside, fraction_y, fraction_x, mask value).

    `corners`, which are pixel indices, and `inside` hold the four corners, row by row. With a
    `limit`, the offsets and the mask are a predictor's, which are clamped and gated here.
    """
    _, y, x, valid = pixels
    valid &= slot_valid
    channel = offset_channel(tap, segment, LAYER)
    dy = tl.load(sample_address(offset, offset_strides, pixels, 2 * channel), valid, other=0.0)
    dx = tl.load(sample_address(offset, offset_strides, pixels, 2 * channel + 1), valid, other=0.0)
    dy, dx, scale = dy.to(tl.float32), dx.to(tl.float32), 1.0
    if mask is not None:
        scale = tl.load(sample_address(mask, mask_strides, pixels, channel), valid, other=0.0)
        scale = scale.to(tl.float32)
    if limit is not None:
        dy = tl.clamp(dy, -limit, limit, tl.PropagateNan.ALL)
        dx = tl.clamp(dx, -limit, limit, tl.PropagateNan.ALL)
        scale = 2 * sigmoid(scale)

    row = y * LAYER.stride_h - LAYER.padding_h + tap // LAYER.kernel_w * LAYER.dilation_h
    column = x * LAYER.stride_w - LAYER.padding_w + tap % LAYER.kernel_w * LAYER.dilation_w
    top, _, top_inside, bottom_inside, fraction_y = _neighbours(row, dy, height, valid, False)
    left, right, left_inside, right_inside, fraction_x = _neighbours(
        column, dx, width, valid, LAYER.wrap
    )
    upper, lower = top * width, (top + 1) * width
    corners = upper + left, upper + right, lower + left, lower + right
    inside = (
        top_inside & left_inside,
        top_inside & right_inside,
        bottom_inside & left_inside,
        bottom_inside & right_inside,
    )
    return corners, inside, fraction_y, fraction_x, scale


@triton.jit
def element(position, segment, height, width, PLANAR: tl.constexpr, LAYER: tl.constexpr):
    """Where a segment of a pixel starts within a packed batch entry."""
    if PLANAR:
        index = promote_index(segment, LAYER) * height * width + position
    else:
        index = (promote_index(position, LAYER) * LAYER.segments + segment) * LAYER.segment
    return index


@triton.jit
def entry_lanes(packed, entry, height, width, chunk, LANES: tl.constexpr, LAYER: tl.constexpr):
    """Pointers [1, lanes] to add elements to."""
    start = packed + entry * height * width * (LAYER.segments * LAYER.segment) + chunk * LANES
    return start + tl.arange(0, LANES)[None, :]


@triton.jit
def corner_weights(location):
    _, _, fy, fx, scale = location
    upper, lower = (1 - fy) * scale, fy * scale
    return upper * (1 - fx), upper * fx, lower * (1 - fx), lower * fx


@triton.constexpr_function
def _packed_fma(is_bfloat16, is_first):
    """sm_80 has no other bfloat16 arithmetic than this."""
    fma = f"fma.rn.{'bf16' if is_bfloat16 else 'f16'}x2 $0, $1, $2"
    return (
        f"{{ .reg .b32 zero; mov.b32 zero, 0x80008000; {fma}, zero; }}"
        if is_first
        else f"{fma}, $3;"
    )


@triton.jit
def blend(acc, values, weights):
    """acc + values · weights. Half precision stays packed, two lanes to an instruction."""
    if INTERPRETED or values.dtype == tl.float32 or values.shape[1] == 1:
        term = values.to(tl.float32) * weights.to(tl.float32)[:, None]
        return term if acc is None else acc + term
    else:
        asm: tl.constexpr = _packed_fma(values.dtype == tl.bfloat16, acc is None)
        weights = weights.to(values.dtype)[:, None]
        if acc is None:
            return tl.inline_asm_elementwise(
                asm, "=r,r,r", [values, weights], values.dtype, True, 2
            )
        else:
            return tl.inline_asm_elementwise(
                asm, "=r,r,r,r", [values, weights, acc], values.dtype, True, 2
            )


@triton.jit
def sample(lanes, location, segment, height, width, PIXELS: tl.constexpr, LAYER: tl.constexpr):
    """The masked samples as a [pixels, slots * lanes] matrix of the input's type."""
    corners, inside, weights = location[0], location[1], corner_weights(location)
    acc = None
    for each in tl.static_range(4):
        index = element(corners[each], segment, height, width, LAYER.planar, LAYER)
        values = tl.load(lanes + index[:, None], inside[each][:, None], other=0.0)
        acc = blend(acc, values, weights[each])
    return as_matrix(acc.to(lanes.dtype.element_ty), PIXELS, LAYER)
