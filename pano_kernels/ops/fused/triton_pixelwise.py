"""LayerNorm and resizing in Triton. Both are bound by memory."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pano_kernels.ops._core import triton_launch
from pano_kernels.ops._core.triton_affine import pixelwise_programs, pixelwise_tile
from pano_kernels.ops._core.triton_epilogue import (
    Epilogue,
    Steps,
    by_channel,
    finish,
    pitch,
    tile_mask,
    tile_of,
)
from pano_kernels.ops._core.triton_launch import Config, Kernel, promote_index
from pano_kernels.ops.fused import triton_tiles
from pano_kernels.ops.upsample.triton_backend import neighbours, resize_step


class PixelwiseLayer(NamedTuple):
    pitch: int
    steps: Steps
    nearest: bool
    align_corners: bool
    int64_indices: bool
    tile: Config


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def _layer_norm(
    input, weight, output, bias, residual, parameters, final_parameters,
    epsilon, pixels, height, width,
    LAYER: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    channels: tl.constexpr = LAYER.steps.channels
    pixel = promote_index(tl.program_id(0), LAYER) * PIXELS + tl.arange(0, PIXELS)
    channel = tl.arange(0, CHANNELS)
    mask = tile_mask(pixel < pixels, channel, channels)
    x = tl.load(tile_of(input, pixel, channel, LAYER.pitch, LAYER), mask, other=0.0).to(tl.float32)
    x -= (tl.sum(x, 1) * (1 / channels))[:, None]
    if channels != CHANNELS:
        x = tl.where(mask, x, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) * (1 / channels) + epsilon)[:, None]
    finish(
        x * by_channel(weight, channel, channels), pixel, pixel < pixels, channel,
        output, bias, residual, parameters, final_parameters, LAYER,
    )  # fmt: skip


@triton.jit
def _corner(input, pixel, channel, mask, LAYER: tl.constexpr):
    return tl.load(tile_of(input, pixel, channel, LAYER.pitch, LAYER), mask).to(tl.float32)


@triton.jit(do_not_specialize=["height", "width", "pixels", "out_height", "out_width"])
def _resize(
    input, output, bias, residual, parameters, final_parameters,
    step_y, step_x, height, width, pixels, out_height, out_width,
    LAYER: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (LAYER.steps.channels + CHANNELS - 1) // CHANNELS
    pixel = promote_index(tl.program_id(0) // blocks, LAYER) * PIXELS + tl.arange(0, PIXELS)
    channel = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)
    mask = tile_mask(pixel < pixels, channel, LAYER.steps.channels)
    y, x = pixel // out_width % out_height, pixel % out_width
    first_row = pixel // out_width // out_height * height
    if LAYER.nearest:
        top = tl.minimum((y * step_y).to(tl.int32), height - 1)
        left = tl.minimum((x * step_x).to(tl.int32), width - 1)
        acc = _corner(input, (first_row + top) * width + left, channel, mask, LAYER)
    else:
        top, bottom, fy = neighbours(y, step_y, height, LAYER.align_corners)
        left, right, fx = neighbours(x, step_x, width, LAYER.align_corners)
        upper, lower = (first_row + top) * width, (first_row + bottom) * width
        acc = _corner(input, upper + left, channel, mask, LAYER) * ((1 - fy) * (1 - fx))[:, None]
        acc += _corner(input, upper + right, channel, mask, LAYER) * ((1 - fy) * fx)[:, None]
        acc += _corner(input, lower + left, channel, mask, LAYER) * (fy * (1 - fx))[:, None]
        acc += _corner(input, lower + right, channel, mask, LAYER) * (fy * fx)[:, None]
    finish(
        acc, pixel, pixel < pixels, channel, output, bias, residual, parameters, final_parameters,
        LAYER,
    )  # fmt: skip


norm_kernel = Kernel(_layer_norm, triton_launch.own_tile, pixelwise_programs)
resize_kernel = Kernel(_resize, triton_launch.own_tile, pixelwise_programs)


def _layer(
    x: Tensor, epilogue: Epilogue, tile: Config, nearest: bool = False, corners: bool = False
) -> PixelwiseLayer:
    wide = triton_launch.spans_int64(x, *epilogue.tensors)
    return PixelwiseLayer(pitch(x), epilogue.steps, nearest, corners, wide, tile)


def _sizes(output: Tensor) -> tuple[Any, ...]:
    batch, _, height, width = output.shape
    return batch * height * width, height, width


def layer_norm(x: Tensor, weight: Tensor | None, epsilon: float, epilogue: Epilogue) -> None:
    sizes = _sizes(epilogue.output)
    layer = _layer(x, epilogue, triton_tiles.layer_norm(x.shape[1]))
    norm_kernel((x, weight, *epilogue.tensors), (epsilon, *sizes), layer)


def resize(x: Tensor, nearest: bool, align_corners: bool, epilogue: Epilogue) -> None:
    sizes = _sizes(epilogue.output)
    steps = (resize_step(*each, align_corners) for each in zip(x.shape[2:], sizes[1:]))
    layer = _layer(x, epilogue, pixelwise_tile(x.shape[1], 1024), nearest, align_corners)
    resize_kernel((x, *epilogue.tensors), (*steps, *x.shape[2:], *sizes), layer)
