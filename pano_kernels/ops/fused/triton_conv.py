"""A dense convolution in Triton: an implicit GEMM whose depth runs over taps, then channels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pano_kernels.ops._core import triton_launch
from pano_kernels.ops._core.triton_affine import broadcast_strides, scale_and_shift, split_k
from pano_kernels.ops._core.triton_epilogue import (
    Epilogue,
    Steps,
    activate,
    finish,
    pitch,
    tile_mask,
    tile_of,
)
from pano_kernels.ops._core.triton_launch import (
    Config,
    Kernel,
    cdiv,
    is_ragged,
    mma,
    promote_index,
)
from pano_kernels.ops.fused import triton_operands, triton_tiles
from pano_kernels.ops.fused.triton_tiles import Window


class Prologue(NamedTuple):
    """A pointwise layer reads activation(x · scale + shift), or x normalised over its channels."""

    scale: Tensor | None = None
    shift: Tensor | None = None
    parameters: Tensor | None = None
    activation: str = ""
    epsilon: float = -1.0  # negative for no LayerNorm


class ConvLayer(NamedTuple):
    channels: int
    pitch: int
    row_length: int  # of the weight
    window: Window
    pointwise: bool
    input_activation: str
    epsilon: float
    splits: int
    steps: Steps
    tf32: bool
    int64_indices: bool
    tile: Config


@triton.jit
def load_weights(
    weight, output, depth, OUTPUTS: tl.constexpr, ROW: tl.constexpr, LAYER: tl.constexpr
):
    """[depth, outputs] of a weight [OUTPUTS, ROW]."""
    if is_ragged(OUTPUTS, output.shape[0]):
        output = tl.minimum(output, OUTPUTS - 1)
    pointers = weight + (promote_index(output, LAYER) * ROW)[None, :] + depth[:, None]
    if is_ragged(ROW, depth.shape[0]):
        return tl.load(pointers, (depth < ROW)[:, None], other=0.0)
    else:
        return tl.load(pointers)


@triton.jit
def _load_pixels(input, pixel, channel, LAYER: tl.constexpr):
    pointers = tile_of(input, pixel, channel, LAYER.pitch, LAYER)
    if is_ragged(LAYER.channels, channel.shape[0]):
        return tl.load(pointers, (channel < LAYER.channels)[None, :], other=0.0)
    else:
        return tl.load(pointers)


@triton.jit
def _moments(input, pixel, DEPTH: tl.constexpr, LAYER: tl.constexpr):
    """Each pixel's mean and inverse deviation. Sums are about its first value, not to cancel."""
    origin = tl.load(input + promote_index(pixel, LAYER) * LAYER.pitch).to(tl.float32)
    total = tl.zeros((pixel.shape[0], DEPTH), tl.float32)
    squares = tl.zeros((pixel.shape[0], DEPTH), tl.float32)
    for first in tl.range(0, LAYER.channels, DEPTH, num_stages=1, loop_unroll_factor=4):
        channel = first + tl.arange(0, DEPTH)
        x = _load_pixels(input, pixel, channel, LAYER).to(tl.float32) - origin[:, None]
        if is_ragged(LAYER.channels, DEPTH):
            x = tl.where((channel < LAYER.channels)[None, :], x, 0.0)
        total, squares = total + x, squares + x * x
    mean = tl.sum(total, 1) / LAYER.channels
    variance = tl.maximum(tl.sum(squares, 1) / LAYER.channels - mean * mean, 0.0)
    return origin + mean, tl.rsqrt(variance + LAYER.epsilon)


@triton.jit
def _load_patches(
    input, corner, top, left, first, height, width, DEPTH: tl.constexpr, LAYER: tl.constexpr
):
    """`corner` is the pixel at (top, left) of each patch, and `first` a place in the depth."""
    if LAYER.channels % DEPTH == 0:
        tap, channel = first // LAYER.channels, first % LAYER.channels + tl.arange(0, DEPTH)
        channel = tl.max_contiguous(tl.multiple_of(channel, DEPTH), DEPTH)[None, :]
    else:
        depth = (first + tl.arange(0, DEPTH))[None, :]
        tap, channel = depth // LAYER.channels, depth % LAYER.channels
    down = tap // LAYER.window.kernel_w * LAYER.window.dilation_h
    across = tap % LAYER.window.kernel_w * LAYER.window.dilation_w
    inside = (top[:, None] + down).to(tl.uint32) < height.to(tl.uint32)
    if LAYER.window.wrap:
        across = (left[:, None] + across + LAYER.window.left * width) % width - left[:, None]
    else:
        inside &= (left[:, None] + across).to(tl.uint32) < width.to(tl.uint32)
    if is_ragged(LAYER.channels, DEPTH):
        inside &= tap < LAYER.window.kernel_h * LAYER.window.kernel_w
    step = promote_index(down * width + across, LAYER) * LAYER.pitch + channel
    return tl.load(input + ((corner * LAYER.pitch)[:, None] + step), inside, other=0.0)


@triton.jit(do_not_specialize=["height", "width", "pixels", "out_height", "out_width"])
def _conv(
    input, weight, scale, shift, input_parameters,
    output, bias, residual, parameters, final_parameters,
    scale_strides, shift_strides, height, width, pixels, out_height, out_width,
    LAYER: tl.constexpr, PIXELS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (LAYER.steps.channels + OUTPUTS - 1) // OUTPUTS
    activation: tl.constexpr = LAYER.input_activation
    program = tl.program_id(0)
    channel = program % blocks * OUTPUTS + tl.arange(0, OUTPUTS)
    split = program // blocks % LAYER.splits
    own = promote_index(program // (blocks * LAYER.splits), LAYER) * PIXELS + tl.arange(0, PIXELS)
    pixel = tl.minimum(own, pixels - 1)
    if not LAYER.pointwise:
        row = pixel // out_width
        top = (row % out_height * LAYER.window.stride_h - LAYER.window.top).to(tl.int32)
        left = (pixel % out_width * LAYER.window.stride_w - LAYER.window.left).to(tl.int32)
        corner = (row // out_height * height + top) * width + left
    if LAYER.epsilon >= 0:
        mean, gain = _moments(input, pixel, min(DEPTH, 64), LAYER)

    acc = tl.zeros((PIXELS, OUTPUTS), tl.float32)
    count: tl.constexpr = (LAYER.row_length + DEPTH - 1) // DEPTH // LAYER.splits
    for step in range(count):
        first = (split * count + step) * DEPTH
        depth = first + tl.arange(0, DEPTH)
        if LAYER.pointwise:
            x = _load_pixels(input, pixel, depth, LAYER)
        else:
            x = _load_patches(input, corner, top, left, first, height, width, DEPTH, LAYER)
        if LAYER.epsilon >= 0:
            x = (x.to(tl.float32) - mean[:, None]) * gain[:, None]
        if scale is not None or shift is not None:
            exists = tile_mask(pixel >= 0, depth, LAYER.channels)
            x = scale_and_shift(
                x.to(tl.float32), scale, shift, scale_strides, shift_strides, pixel, depth, exists,
                height, width, LAYER,
            )  # fmt: skip
            x = activate(x, input_parameters, depth, LAYER.channels, activation)
        if LAYER.epsilon >= 0 and is_ragged(LAYER.channels, DEPTH):  # The padding could overflow.
            x = tl.where((depth < LAYER.channels)[None, :], x, 0.0)
        weights = load_weights(
            weight, channel, depth, LAYER.steps.channels, LAYER.row_length, LAYER
        )
        acc = mma(x.to(weights.dtype), weights, acc, LAYER.tf32)
    finish(
        acc, own + split * promote_index(pixels, LAYER), own < pixels, channel,
        output, bias, residual, parameters, final_parameters, LAYER,
    )  # fmt: skip


def _programs(layer: ConvLayer, scalars: tuple[Any, ...], pixels: int, outputs: int, _: int) -> int:
    return cdiv(scalars[-3], pixels) * cdiv(layer.steps.channels, outputs) * layer.splits


kernel = Kernel(_conv, triton_launch.own_tile, _programs)


def conv(
    x: Tensor, weight: Tensor, window: Window, epilogue: Epilogue, prologue: Prologue | None = None
) -> None:
    """The output may have more channels than the weight, which get zeros."""
    (batch, outputs, *size), channels = epilogue.output.shape, x.shape[1]
    pointwise = window.is_pointwise and x.shape[2:] == epilogue.output.shape[2:]
    if not pointwise:
        channels += -channels % (4 if channels <= 4 else 8)
    x, pixels = triton_operands.by_pixel(x, channels), batch * size[0] * size[1]
    matrix = triton_operands.matrix(weight, x.dtype, outputs, channels)
    tile, splits = triton_tiles.conv(pixels, outputs, matrix.shape[1], x.dtype, x.device)
    prologue = prologue or Prologue()
    with split_k(epilogue, splits) as own:
        tensors = x, matrix, *prologue[:3], *own.tensors
        layer = ConvLayer(
            channels,
            pitch(x),
            matrix.shape[1],
            window,
            pointwise,
            prologue.activation,
            prologue.epsilon,
            splits,
            own.steps,
            triton_launch.allows_tf32(x.dtype, convolution=not pointwise),
            triton_launch.spans_int64(*tensors),
            tile,
        )
        strides = broadcast_strides(prologue.scale), broadcast_strides(prologue.shift)
        kernel(tensors, (*strides, *x.shape[2:], pixels, *size), layer)
