"""Masked loads and stores of tiles of a [B, C, pixels] tensor, for the attention kernels."""

import triton
import triton.language as tl

from pano_kernels.ops._core.triton_launch import promote_index


@triton.jit
def tile_pointers(
    x, strides, first_pixel, pixels, first_channel,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LAYER: tl.constexpr,
):  # fmt: skip
    """Pointers [ROWS pixels, COLUMNS channels] into one batch entry, and which of them exist."""
    pixel = promote_index(first_pixel + tl.arange(0, ROWS), LAYER)[:, None]
    channel = promote_index(first_channel + tl.arange(0, COLUMNS), LAYER)[None, :]
    valid = pixel < pixels
    if CHANNELS // COLUMNS * COLUMNS != CHANNELS:
        valid &= channel < CHANNELS
    return x + (channel * strides[1] + pixel * strides[2]), valid


@triton.jit
def load_tile(
    x, strides, first_pixel, pixels, first_channel,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LAYER: tl.constexpr,
):  # fmt: skip
    """`pixels` is None where all the rows exist."""
    pointers, valid = tile_pointers(
        x, strides, first_pixel, 0 if pixels is None else pixels, first_channel, CHANNELS, ROWS,
        COLUMNS, LAYER,
    )  # fmt: skip
    if pixels is not None:
        return tl.load(pointers, valid, other=0.0)
    elif CHANNELS // COLUMNS * COLUMNS != CHANNELS:
        exists = first_channel + tl.arange(0, COLUMNS) < CHANNELS
        return tl.load(pointers, exists[None, :], other=0.0)
    else:
        return tl.load(pointers)


@triton.jit
def store_tile(
    x, strides, first_pixel, pixels, first_channel, values,
    CHANNELS: tl.constexpr, LAYER: tl.constexpr,
):  # fmt: skip
    pointers, valid = tile_pointers(
        x, strides, first_pixel, pixels, first_channel,
        CHANNELS, values.shape[0], values.shape[1], LAYER,
    )  # fmt: skip
    tl.store(pointers, values, valid)


@triton.jit
def split_range(pixels, split, splits, STEP: tl.constexpr):
    """The pixels (first, last) of one of several even splits, cut at whole steps."""
    length = tl.cdiv(tl.cdiv(pixels, STEP), splits) * STEP
    return split * length, tl.minimum((split + 1) * length, pixels)
