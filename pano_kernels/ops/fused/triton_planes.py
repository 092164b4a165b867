"""Repacks a feature map for DMLP's gathers: planes of eight channels, inside a border.

A warp's samples are of neighbouring pixels and channels, so they then share cache lines. The border
holds zeros, or the columns across the seam, so that no gather needs a mask.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pano_kernels.ops._core import triton_launch
from pano_kernels.ops._core.triton_epilogue import pitch, tile_mask, tile_of
from pano_kernels.ops._core.triton_launch import Config, Kernel, cdiv, mma_size

LANES, BORDER = tl.constexpr(8), tl.constexpr(2)


class PlanesLayer(NamedTuple):
    channels: int
    pitch: int
    wrap: bool
    int64_indices: bool
    tile: Config


@triton.jit(do_not_specialize=["batch", "height", "width"])
def _to_planes(
    input, planes, batch, height, width,
    LAYER: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    row = width + 2 * BORDER
    count = (height + 2 * BORDER) * row
    blocks = tl.cdiv(count, PIXELS)
    entry, first = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * PIXELS
    place, channel = first + tl.arange(0, PIXELS), tl.arange(0, CHANNELS)
    y, x = place // row - BORDER, place % row - BORDER
    if LAYER.wrap:
        x = (x + BORDER * width) % width
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    input += entry * height * width * LAYER.pitch
    pointers = tile_of(input, y * width + x, channel, LAYER.pitch, LAYER)
    values = tl.load(pointers, tile_mask(inside, channel, LAYER.channels), other=0.0)
    values = tl.permute(tl.reshape(values, (PIXELS, CHANNELS // LANES, LANES)), (1, 0, 2))
    plane = tl.arange(0, CHANNELS // LANES)[:, None] * (count * LANES)
    within = (first * LANES + tl.arange(0, PIXELS * LANES))[None, :]
    tl.store(
        planes + entry * count * CHANNELS + plane + within,
        tl.reshape(values, (CHANNELS // LANES, PIXELS * LANES)),
        within < count * LANES,
    )


def _pixels(height: int, width: int) -> int:
    return int((height + 2 * BORDER.value) * (width + 2 * BORDER.value))


def _programs(layer: PlanesLayer, scalars: tuple[Any, ...], pixels: int, _: int) -> int:
    return int(scalars[0] * cdiv(_pixels(*scalars[1:]), pixels))


kernel = Kernel(_to_planes, triton_launch.own_tile, _programs)


def entry_size(x: Tensor) -> int:
    """Its channels are padded to an MMA tile's."""
    return mma_size(x.shape[1]) * _pixels(*x.shape[2:])


def to_planes(x: Tensor, wrap: bool) -> Tensor:
    planes, (batch, channels, *size) = x.new_empty(len(x), entry_size(x)), x.shape
    wide = triton_launch.spans_int64(x)
    layer = PlanesLayer(channels, pitch(x), wrap, wide, Config((32, mma_size(channels))))
    kernel((x, planes), (batch, *size), layer)
    return planes
