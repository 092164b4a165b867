"""Pooling and the moments of whole feature maps, in Triton. All are bound by memory."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pano_kernels.ops._core import triton_launch
from pano_kernels.ops._core.triton_affine import (
    broadcast_strides,
    pixelwise_programs,
    pixelwise_tile,
    scale_and_shift,
    split_k,
)
from pano_kernels.ops._core.triton_epilogue import (
    Epilogue,
    Steps,
    finish,
    pitch,
    tile_mask,
    tile_of,
)
from pano_kernels.ops._core.triton_launch import Config, Kernel, cdiv, promote_index
from pano_kernels.ops.fused.triton_tiles import Window

_SPLITS = 32  # of a large feature map's pixels


class PoolLayer(NamedTuple):
    kind: str
    window: Window
    pitch: int
    steps: Steps
    int64_indices: bool
    tile: Config


class MomentsLayer(NamedTuple):
    channels: int
    groups: int  # or 0 for the means alone
    pitch: int
    splits: int
    int64_indices: bool
    tile: Config


@triton.jit
def _span(index, size, count, kernel, stride, padding, LAYER: tl.constexpr):
    """Of a window along one axis: its first pixel, its end, and its share of the divisor."""
    if LAYER.kind == "adaptive average":
        first = (index.to(tl.int64) * size // count).to(tl.int32)
        end = (((index.to(tl.int64) + 1) * size + count - 1) // count).to(tl.int32)
    else:
        first = (index * stride - padding).to(tl.int32)
        end = tl.minimum(first + kernel, size + padding)
    low, high = tl.maximum(first, 0), tl.minimum(end, size)
    return low, high, end - first if LAYER.kind == "average with padding" else high - low


@triton.jit(do_not_specialize=["height", "width", "pixels", "out_height", "out_width"])
def _pool(
    input, scale, shift, output, bias, residual, parameters, final_parameters,
    scale_strides, shift_strides, height, width, pixels, out_height, out_width,
    LAYER: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (LAYER.steps.channels + CHANNELS - 1) // CHANNELS
    pixel = promote_index(tl.program_id(0) // blocks, LAYER) * PIXELS + tl.arange(0, PIXELS)
    channel = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)
    top, bottom, rows = _span(
        pixel // out_width % out_height, height, out_height,
        LAYER.window.kernel_h, LAYER.window.stride_h, LAYER.window.top, LAYER,
    )  # fmt: skip
    left, right, columns = _span(
        pixel % out_width, width, out_width,
        LAYER.window.kernel_w, LAYER.window.stride_w, LAYER.window.left, LAYER,
    )  # fmt: skip
    corner = (pixel // out_width // out_height * height + top) * width + left
    empty: tl.constexpr = -float("inf") if LAYER.kind == "max" else 0.0
    acc = tl.full((PIXELS, CHANNELS), empty, tl.float32)
    for down in range(LAYER.window.kernel_h):
        for across in range(LAYER.window.kernel_w):
            inside = (pixel < pixels) & (top + down < bottom) & (left + across < right)
            pointers = tile_of(input, corner + down * width + across, channel, LAYER.pitch, LAYER)
            x = tl.load(pointers, tile_mask(inside, channel, LAYER.steps.channels), other=empty)
            if LAYER.kind == "max":
                acc = tl.maximum(acc, x.to(tl.float32), tl.PropagateNan.ALL)
            else:
                acc += x.to(tl.float32)
    if LAYER.kind != "max":
        acc *= (1.0 / (rows * columns))[:, None]
    mask = tile_mask(pixel < pixels, channel, LAYER.steps.channels)
    acc = scale_and_shift(
        acc, scale, shift, scale_strides, shift_strides, pixel, channel, mask, out_height,
        out_width, LAYER,
    )  # fmt: skip
    finish(
        acc, pixel, pixel < pixels, channel, output, bias, residual, parameters, final_parameters,
        LAYER,
    )  # fmt: skip


@triton.jit(do_not_specialize=["batch", "pixels"])
def _moments(
    input, means, squares, batch, pixels,
    LAYER: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Each split's share of the mean, and of the mean square. Those two are about pixel 0."""
    blocks: tl.constexpr = (LAYER.channels + CHANNELS - 1) // CHANNELS
    channel = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)
    row, exists = tl.program_id(0) // blocks, channel < LAYER.channels
    input += (row % batch).to(tl.int64) * pixels * LAYER.pitch
    total, total_squares = (
        tl.zeros((PIXELS, CHANNELS), tl.float32),
        tl.zeros((PIXELS, CHANNELS), tl.float32),
    )
    if squares is not None:
        origin = tl.load(input + channel, exists, other=0.0).to(tl.float32)
    for first in tl.range(row // batch * PIXELS, pixels, LAYER.splits * PIXELS, num_stages=4):
        pixel = first + tl.arange(0, PIXELS)
        mask = tile_mask(pixel < pixels, channel, LAYER.channels)
        x = tl.load(tile_of(input, pixel, channel, LAYER.pitch, LAYER), mask, other=0.0)
        x = x.to(tl.float32)
        if squares is not None:
            x = tl.where(mask, x - origin[None, :], 0.0)
            total_squares += x * x
        total += x
    place = row.to(tl.int64) * LAYER.channels + channel
    tl.store(means + place, tl.sum(total, 0) / pixels, exists)
    if squares is not None:
        tl.store(squares + place, tl.sum(total_squares, 0) / pixels, exists)


@triton.jit(do_not_specialize=["batch", "pixels"])
def _normalizer(
    input, means, squares, weight, bias, output, epsilon, batch, pixels,
    LAYER: tl.constexpr, SPLITS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """A program joins one group's moments, and writes its channels' scales and shifts."""
    size: tl.constexpr = LAYER.channels // LAYER.groups
    entry = (tl.program_id(0) // LAYER.groups).to(tl.int64)
    channel = tl.program_id(0) % LAYER.groups * size + tl.arange(0, CHANNELS)
    exists = tl.arange(0, CHANNELS) < size
    place = (tl.arange(0, SPLITS) * batch + entry)[:, None] * LAYER.channels + channel[None, :]
    own = tl.sum(tl.load(means + place, exists[None, :], other=0.0), 0)
    variances = tl.sum(tl.load(squares + place, exists[None, :], other=0.0), 0) - own * own
    own += tl.load(input + entry * pixels * LAYER.pitch + channel, exists, other=0.0).to(tl.float32)
    mean = tl.sum(own) / size
    variance = tl.sum(tl.where(exists, variances + (own - mean) * (own - mean), 0.0)) / size
    scale = tl.load(weight + channel, exists) * tl.rsqrt(tl.maximum(variance, 0.0) + epsilon)
    output += entry * 2 * LAYER.channels + channel
    tl.store(output, scale, exists)
    tl.store(output + LAYER.channels, tl.load(bias + channel, exists) - mean * scale, exists)


def _moments_programs(layer: MomentsLayer, scalars: tuple[Any, ...], _: int, channels: int) -> int:
    return int(scalars[0] * layer.splits * cdiv(layer.channels, channels))


pool_kernel = Kernel(_pool, triton_launch.own_tile, pixelwise_programs)
moments_kernel = Kernel(_moments, triton_launch.own_tile, _moments_programs)
normalizer_kernel = Kernel(
    _normalizer, triton_launch.own_tile, lambda layer, scalars, *_: scalars[1] * layer.groups
)


def pool(
    x: Tensor, kind: str, window: Window, epilogue: Epilogue, scale: Tensor | None,
    shift: Tensor | None,
) -> None:  # fmt: skip
    batch, channels, height, width = epilogue.output.shape
    if kind == "adaptive average":
        window = Window(cdiv(x.shape[2], height) + 1, cdiv(x.shape[3], width) + 1)
    tensors = x, scale, shift, *epilogue.tensors
    wide = triton_launch.spans_int64(*tensors)
    tile = pixelwise_tile(channels, 1024)
    sizes = *x.shape[2:], batch * height * width, height, width
    pool_kernel(
        tensors,
        (broadcast_strides(scale), broadcast_strides(shift), *sizes),
        PoolLayer(kind, window, pitch(x), epilogue.steps, wide, tile),
    )


def _moments_layer(x: Tensor, groups: int) -> tuple[MomentsLayer, tuple[int, int]]:
    batch, channels, height, width = x.shape
    block = min(16, triton_launch.next_power_of_2(channels))
    splits = _SPLITS if height * width > 2048 else 1
    wide = triton_launch.spans_int64(x)
    layer = MomentsLayer(channels, groups, pitch(x), splits, wide, Config((128, block)))
    return layer, (batch, height * width)


def global_average(x: Tensor, output: Tensor) -> None:
    layer, sizes = _moments_layer(x, 0)
    with split_k(Epilogue(output), layer.splits) as own:
        moments_kernel((x, own.output, None), sizes, layer)


def group_norm_affine(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, epsilon: float,
    output: Tensor,
) -> None:  # fmt: skip
    layer, sizes = _moments_layer(x, groups)
    means, squares = (
        x.new_empty((layer.splits, *x.shape[:2]), dtype=torch.float32) for _ in range(2)
    )
    moments_kernel((x, means, squares), sizes, layer)
    tile = Config((layer.splits, triton_launch.next_power_of_2(x.shape[1] // groups)))
    normalizer_kernel(
        (x, means, squares, weight, bias, output), (epsilon, *sizes), layer._replace(tile=tile)
    )
