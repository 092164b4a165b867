"""x · scale + shift with an epilogue, which also sums the partials of a split-K GEMM."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pano_kernels.ops._core import triton_launch
from pano_kernels.ops._core.triton_epilogue import (
    Epilogue,
    Steps,
    finish,
    pitch,
    tile_mask,
    tile_of,
)
from pano_kernels.ops._core.triton_launch import Config, Kernel, cdiv, promote_index

_TILE = 2048  # values


class AffineLayer(NamedTuple):
    pitch: int
    splits: int
    steps: Steps
    int64_indices: bool
    tile: Config


@triton.jit
def _operand(x, strides, pixel, channel, mask, height, width, LAYER: tl.constexpr):
    if len(strides) == 1:  # the same for every pixel
        pointers = x + (channel * strides[0])[None, :] + tl.zeros_like(pixel)[:, None]
    else:
        pixel = promote_index(pixel, LAYER)
        row = pixel // width
        place = row // height * strides[0] + row % height * strides[2] + pixel % width * strides[3]
        pointers = x + place[:, None] + (promote_index(channel, LAYER) * strides[1])[None, :]
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def scale_and_shift(
    x, scale, shift, scale_strides, shift_strides, pixel, channel, mask, height, width,
    LAYER: tl.constexpr,
):  # fmt: skip
    if scale is not None:
        x *= _operand(scale, scale_strides, pixel, channel, mask, height, width, LAYER)
    if shift is not None:
        x += _operand(shift, shift_strides, pixel, channel, mask, height, width, LAYER)
    return x


def broadcast_strides(x: Tensor | None) -> tuple[int, ...] | None:
    """Of a scale or shift: only its channels' if it is the same for every pixel."""
    if x is None:
        return None
    strides = tuple(stride * (size > 1) for size, stride in zip(x.shape, x.stride()))
    return strides[1:2] if x.numel() == x.shape[1] else strides


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def _affine(
    input, scale, shift, output, bias, residual, parameters, final_parameters,
    scale_strides, shift_strides, pixels, height, width,
    LAYER: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (LAYER.steps.channels + CHANNELS - 1) // CHANNELS
    pixel = promote_index(tl.program_id(0) // blocks, LAYER) * PIXELS + tl.arange(0, PIXELS)
    channel = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)
    mask = tile_mask(pixel < pixels, channel, LAYER.steps.channels)
    x = tl.load(tile_of(input, pixel, channel, LAYER.pitch, LAYER), mask).to(tl.float32)
    splits: tl.constexpr = LAYER.splits
    for split in tl.static_range(1, splits):
        row = pixel + split * promote_index(pixels, LAYER)
        x += tl.load(tile_of(input, row, channel, LAYER.pitch, LAYER), mask)
    x = scale_and_shift(
        x, scale, shift, scale_strides, shift_strides, pixel, channel, mask, height, width, LAYER
    )
    finish(
        x, pixel, pixel < pixels, channel, output, bias, residual, parameters, final_parameters,
        LAYER,
    )  # fmt: skip


def pixelwise_tile(channels: int, values: int = _TILE) -> Config:
    block = min(128, triton_launch.next_power_of_2(channels))
    block = 64 if block == 128 and -channels % 128 >= 64 else block
    return Config((max(1, values // block), block))


def pixelwise_programs(layer: Any, scalars: tuple[Any, ...], pixels: int, channels: int) -> int:
    """The last three scalars start with the number of pixels."""
    return cdiv(scalars[-3], pixels) * cdiv(layer.steps.channels, channels)


kernel = Kernel(_affine, triton_launch.own_tile, pixelwise_programs)


def affine(
    x: Tensor, epilogue: Epilogue, scale: Tensor | None = None, shift: Tensor | None = None
) -> None:
    """A longer batch than the output's holds partials, which are summed."""
    batch, channels, height, width = epilogue.output.shape
    tensors, splits = (x, scale, shift, *epilogue.tensors), len(x) // batch
    layer = AffineLayer(
        pitch(x),
        splits,
        epilogue.steps,
        triton_launch.spans_int64(*tensors),
        pixelwise_tile(channels, _TILE if splits == 1 else _TILE // 4),
    )
    strides = broadcast_strides(scale), broadcast_strides(shift)
    kernel(tensors, (*strides, batch * height * width, height, width), layer)


@contextlib.contextmanager
def split_k(epilogue: Epilogue, splits: int) -> Iterator[Epilogue]:
    """The epilogue of a GEMM whose partials are stacked along the batch, and then summed."""
    if splits == 1:
        yield epilogue
        return
    batch, *rest = epilogue.output.shape
    partials = torch.empty(
        (splits * batch, *rest),
        dtype=torch.float32,
        device=epilogue.output.device,
        memory_format=torch.channels_last,
    )
    yield Epilogue(partials)
    affine(partials, epilogue)
