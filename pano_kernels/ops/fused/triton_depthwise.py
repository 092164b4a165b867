"""A depthwise convolution in Triton, whose tiles may go straight into a 1×1 convolution's GEMM.

A thread computes ROWS pixels of a column, which share most of their loads.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pano_kernels.ops._core import triton_launch
from pano_kernels.ops._core.triton_epilogue import (
    Epilogue,
    Steps,
    activate,
    by_channel,
    finish,
    pitch,
    tile_mask,
    tile_of,
)
from pano_kernels.ops._core.triton_launch import (
    Config,
    Kernel,
    cdiv,
    mma,
    opaque,
    promote_index,
)
from pano_kernels.ops.fused import triton_operands, triton_tiles
from pano_kernels.ops.fused.triton_conv import load_weights
from pano_kernels.ops.fused.triton_tiles import Window


class Projection(NamedTuple):
    """A 1×1 convolution, and what the depthwise layer ahead of it adds to its own sums."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    parameters: Tensor | None = None
    activation: str = ""


class DepthwiseLayer(NamedTuple):
    channels: int
    pitch: int
    row_length: int  # of the projection's weight
    window: Window
    inner_activation: str
    steps: Steps
    tf32: bool
    int64_indices: bool
    tile: Config


@triton.jit
def tile_origin(tile, out_height, out_width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Its batch entry, top row and left column."""
    across, down = tl.cdiv(out_width, COLUMNS), tl.cdiv(out_height, ROWS)
    return tile // across // down, tile // across % down * ROWS, tile % across * COLUMNS


@triton.jit
def tile_pixels(
    origin, out_height, out_width, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LAYER: tl.constexpr
):
    """Row by row: each pixel's number, whether it exists, and its y and x."""
    entry, top, left = origin
    place = tl.arange(0, ROWS * COLUMNS)
    y, x = top + place // COLUMNS, left + place % COLUMNS
    pixel = (promote_index(entry, LAYER) * out_height + y) * out_width + x
    return pixel, (y < out_height) & (x < out_width), y, x


@triton.jit
def _row(
    input, weight, origin, channel, height, width,
    ROW: tl.constexpr, COLUMNS: tl.constexpr, LAYER: tl.constexpr,
):  # fmt: skip
    """Loads are written alike for every row, so that the compiler merges the equal ones."""
    entry, top, left = origin
    kernel_h: tl.constexpr = LAYER.window.kernel_h
    kernel_w: tl.constexpr = LAYER.window.kernel_w
    acc = tl.zeros((COLUMNS, channel.shape[0]), tl.float32)
    top = top * LAYER.window.stride_h - LAYER.window.top
    columns = (left + tl.arange(0, COLUMNS)) * LAYER.window.stride_w - LAYER.window.left
    for down in tl.static_range(kernel_h):
        y = top + (ROW * LAYER.window.stride_h + down * LAYER.window.dilation_h)
        start = (promote_index(entry, LAYER) * height + y) * width
        for across in tl.static_range(kernel_w):
            x = columns + across * LAYER.window.dilation_w
            if LAYER.window.wrap:
                x = tl.where(x < 0, width - 1, tl.where(x == width, 0, x))
                pointers = tile_of(input, start + x, channel, LAYER.pitch, LAYER)
            else:
                pointers = tile_of(input, start + columns, channel, LAYER.pitch, LAYER)
                pointers += across * LAYER.window.dilation_w * LAYER.pitch
            inside = x.to(tl.uint32) < tl.where((y >= 0) & (y < height), width, 0).to(tl.uint32)
            values = tl.load(pointers, tile_mask(inside, channel, LAYER.channels), other=0.0)
            tap = weight + (down * kernel_w + across) * LAYER.channels
            acc += values.to(tl.float32) * by_channel(tap, channel, LAYER.channels)
    return acc


@triton.jit
def _stacked(upper, lower):
    both = tl.permute(tl.join(upper, lower), (2, 0, 1))
    return tl.reshape(both, (2 * upper.shape[0], upper.shape[1]))


@triton.jit
def depthwise_tile(
    input, weight, origin, channel, height, width,
    FIRST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LAYER: tl.constexpr,
):  # fmt: skip
    """Float32 [ROWS · COLUMNS, channels], from the tile's row FIRST."""
    if ROWS == 1:
        return _row(input, weight, origin, channel, height, width, FIRST, COLUMNS, LAYER)
    else:
        half: tl.constexpr = ROWS // 2
        return _stacked(
            depthwise_tile(
                input, weight, origin, channel, height, width, FIRST, half, COLUMNS, LAYER
            ),
            depthwise_tile(
                input, weight, origin, channel, height, width, FIRST + half, half, COLUMNS, LAYER
            ),
        )


@triton.jit
def as_operand(tile, DTYPE: tl.constexpr):
    """Stacking left rows adjacent in registers. With channels so, shared memory takes vectors."""
    even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    return tl.reshape(tl.join(opaque(even), odd), tile.shape).to(DTYPE)


@triton.jit(do_not_specialize=["height", "width", "batch", "out_height", "out_width"])
def _depthwise(
    input, weight, projection, inner_bias, inner_parameters,
    output, bias, residual, parameters, final_parameters,
    height, width, batch, out_height, out_width,
    LAYER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (LAYER.steps.channels + OUTPUTS - 1) // OUTPUTS
    activation: tl.constexpr = LAYER.inner_activation
    origin = tile_origin(tl.program_id(0) // blocks, out_height, out_width, ROWS, COLUMNS)
    channel = tl.program_id(0) % blocks * OUTPUTS + tl.arange(0, OUTPUTS)
    if projection is None:
        acc = depthwise_tile(input, weight, origin, channel, height, width, 0, ROWS, COLUMNS, LAYER)
    else:
        acc = tl.zeros((ROWS * COLUMNS, OUTPUTS), tl.float32)
        for first in range(0, LAYER.channels, DEPTH):
            depth = first + tl.arange(0, DEPTH)
            weights = load_weights(
                projection, channel, depth, LAYER.steps.channels, LAYER.row_length, LAYER
            )
            x = depthwise_tile(input, weight, origin, depth, height, width, 0, ROWS, COLUMNS, LAYER)
            if inner_bias is not None:
                x += by_channel(inner_bias, depth, LAYER.channels)
            x = activate(x, inner_parameters, depth, LAYER.channels, activation)
            acc = mma(as_operand(x, weights.dtype), weights, acc, LAYER.tf32)
    pixel, valid, _, _ = tile_pixels(origin, out_height, out_width, ROWS, COLUMNS, LAYER)
    finish(acc, pixel, valid, channel, output, bias, residual, parameters, final_parameters, LAYER)


def tile_programs(
    layer: Any, scalars: tuple[Any, ...], rows: int, columns: int, outputs: int, *_: int
) -> int:
    batch, height, width = scalars[-3:]
    return batch * cdiv(height, rows) * cdiv(width, columns) * cdiv(layer.steps.channels, outputs)


kernel = Kernel(_depthwise, triton_launch.own_tile, tile_programs)


def depthwise(
    x: Tensor, weight: Tensor, window: Window, epilogue: Epilogue,
    projection: Projection | None = None,
) -> None:  # fmt: skip
    """A window that wraps reaches one column to each side."""
    x, channels = triton_operands.by_pixel(x), x.shape[1]
    (batch, outputs, *size), matrix = epilogue.output.shape, None
    inner = projection or Projection()
    if inner.weight is not None:
        matrix = triton_operands.matrix(inner.weight, x.dtype, outputs, channels)
    tensors = x, triton_operands.taps(weight), matrix, *inner[1:3], *epilogue.tensors
    layer = DepthwiseLayer(
        channels,
        pitch(x),
        0 if matrix is None else matrix.shape[1],
        window,
        inner.activation,
        epilogue.steps,
        triton_launch.allows_tf32(x.dtype),
        triton_launch.spans_int64(*tensors),
        triton_tiles.depthwise(channels, outputs * (matrix is not None), x.dtype),
    )
    kernel(tensors, (*x.shape[2:], batch, *size), layer)
