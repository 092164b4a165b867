"""Reading and writing tiles of a [B, C, pixels] map, as the attention kernels do."""

import triton
import triton.language as tl

from pano_kernels.ops._core.triton_launch import widen


@triton.jit
def tile(
    map, strides, first_pixel, pixels, first_channel,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LAYER: tl.constexpr,
):  # fmt: skip
    """Pointers [ROWS pixels, COLUMNS channels] into one batch entry, and which of them exist."""
    pixel = widen(first_pixel + tl.arange(0, ROWS), LAYER)[:, None]
    channel = widen(first_channel + tl.arange(0, COLUMNS), LAYER)[None, :]
    live = pixel < pixels
    if CHANNELS // COLUMNS * COLUMNS != CHANNELS:
        live &= channel < CHANNELS
    return map + (channel * strides[1] + pixel * strides[2]), live


@triton.jit
def read(
    map, strides, first_pixel, pixels, first_channel,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LAYER: tl.constexpr,
):  # fmt: skip
    pointers, live = tile(
        map, strides, first_pixel, pixels, first_channel, CHANNELS, ROWS, COLUMNS, LAYER
    )
    return tl.load(pointers, live, other=0.0)


@triton.jit
def write(
    map, strides, first_pixel, pixels, first_channel, values,
    CHANNELS: tl.constexpr, LAYER: tl.constexpr,
):  # fmt: skip
    pointers, live = tile(
        map, strides, first_pixel, pixels, first_channel,
        CHANNELS, values.shape[0], values.shape[1], LAYER,
    )  # fmt: skip
    tl.store(pointers, values, live)


@triton.jit
def share_of(pixels, part, parts, STEP: tl.constexpr):
    """The pixels (first, last) of one of several even parts, cut at whole steps."""
    length = tl.cdiv(tl.cdiv(pixels, STEP), parts) * STEP
    return part * length, tl.minimum((part + 1) * length, pixels)
