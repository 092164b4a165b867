"""DMLP in Triton: depthwise, the predictor's GEMMs, sampling and the linear layer in one kernel.

Offsets and gates stay in the registers that the predictor's GEMMs leave them in, which are also
those from which the last GEMM reads its samples.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from pano_kernels.ops._core import triton_launch
from pano_kernels.ops._core.triton_epilogue import Epilogue, Steps, finish, pitch, sigmoid
from pano_kernels.ops._core.triton_launch import (
    INTERPRETED,
    Config,
    Kernel,
    mma,
    mma_size,
)
from pano_kernels.ops.fused import packing, triton_operands, triton_tiles
from pano_kernels.ops.fused.triton_conv import load_weights
from pano_kernels.ops.fused.triton_depthwise import (
    as_operand,
    depthwise_tile,
    tile_origin,
    tile_pixels,
    tile_programs,
)
from pano_kernels.ops.fused.triton_planes import BORDER, LANES, entry_size, to_planes
from pano_kernels.ops.fused.triton_tiles import Window

_ROUNDER = tl.constexpr(1.5 * 2**23)  # A float32 sum with it holds an integer in its low bits.
_ROUNDER_BITS = tl.constexpr(0x4B400000)
_WIDEST = 256  # A tile holds all its channels.


class DmlpLayer(NamedTuple):
    channels: int
    padded: int  # to a power of two
    pitch: int
    window: Window
    steps: Steps
    tf32: bool
    int64_indices: bool
    tile: Config


@triton.constexpr_function
def _load_asm(bits, offset):
    return f"ld.global.nc.b{bits} $0, [$1+{offset * bits // 8}];"


@triton.jit
def _gather(pointers, OFFSET: tl.constexpr):
    """A plain load would take its addresses out of the MMA layout, through shared memory."""
    bits: tl.constexpr = pointers.dtype.element_ty.primitive_bitwidth
    if INTERPRETED:
        values = tl.load(pointers + OFFSET)
    else:
        constraints: tl.constexpr = "=r,l" if bits == 32 else "=h,l"
        values = tl.inline_asm_elementwise(
            _load_asm(bits, OFFSET), constraints, [pointers], pointers.dtype.element_ty, True, 1
        )
    return values.to(tl.float32)


@triton.jit
def _reach(position, size, limit):
    """The lowest and the highest offset. Further ones would give the border's zeros too."""
    return tl.maximum(-limit, 0.25 - BORDER - position), tl.minimum(limit, size - position + 0.25)


@triton.jit
def _split(offset, reach):
    """The whole part of a clamped offset, plus _ROUNDER_BITS, and the fraction, which may be 1."""
    offset = tl.minimum(tl.maximum(offset, reach[0]), reach[1])
    rounded = offset - 0.5 + _ROUNDER
    return rounded.to(tl.int32, bitcast=True), offset - (rounded - _ROUNDER)


@triton.jit
def _predict(smoothed, predictor, bias, channel, PART: tl.constexpr, LAYER: tl.constexpr):
    padded: tl.constexpr = LAYER.padded
    depth = tl.arange(0, padded)
    row = PART * LAYER.padded + channel
    weights = tl.load(predictor + (row * LAYER.padded)[None, :] + depth[:, None])
    acc = tl.zeros((smoothed.shape[0], channel.shape[0]), tl.float32)
    acc = mma(smoothed, weights, acc, LAYER.tf32)
    if bias is not None:
        acc += tl.load(bias + row)[None, :]
    return acc


@triton.jit(do_not_specialize=["batch", "height", "width"])
def _dmlp(
    input, planes, depthwise, predictor, predictor_bias, weight,
    output, bias, residual, parameters, final_parameters, limit, batch, height, width,
    LAYER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (LAYER.steps.channels + OUTPUTS - 1) // OUTPUTS
    origin = tile_origin(tl.program_id(0) // blocks, height, width, ROWS, COLUMNS)
    outputs = tl.program_id(0) % blocks * OUTPUTS + tl.arange(0, OUTPUTS)
    pixel, valid, y, x = tile_pixels(origin, height, width, ROWS, COLUMNS, LAYER)
    y, x = tl.minimum(y, height - 1)[:, None], tl.minimum(x, width - 1)[:, None]
    smoothed = depthwise_tile(
        input, depthwise, origin, tl.arange(0, LAYER.padded), height, width, 0, ROWS, COLUMNS, LAYER
    )
    smoothed = as_operand(smoothed, weight.dtype.element_ty)

    row = (width + 2 * BORDER) * LANES
    plane = (height + 2 * BORDER) * row
    planes += origin[0].to(tl.int64) * plane * (LAYER.padded // LANES)
    # This wraps round in 32 bits, and back again where the offsets' whole parts are added.
    start = (y + BORDER - _ROUNDER_BITS) * row + (x + BORDER - _ROUNDER_BITS) * LANES
    reach_y = _reach(y, height, limit)
    reach_x = (-limit, limit) if LAYER.window.wrap else _reach(x, width, limit)
    acc = tl.zeros((ROWS * COLUMNS, OUTPUTS), tl.float32)
    for first in range(0, LAYER.channels, DEPTH):
        channel = first + tl.arange(0, DEPTH)
        top, fy = _split(_predict(smoothed, predictor, predictor_bias, channel, 0, LAYER), reach_y)
        left, fx = _split(_predict(smoothed, predictor, predictor_bias, channel, 1, LAYER), reach_x)
        if LAYER.window.wrap:
            left = (left - _ROUNDER_BITS + x) % width
            left = tl.where(left < 0, left + width, left) - x + _ROUNDER_BITS
        lane = (channel // LANES * plane + channel % LANES)[None, :]
        place = start + lane + top * row + left * LANES
        upper, lower = planes + place, planes + row + place
        a, b = _gather(upper, 0), _gather(upper, LANES)
        c, d = _gather(lower, 0), _gather(lower, LANES)
        gate = sigmoid(_predict(smoothed, predictor, predictor_bias, channel, 2, LAYER))
        a, c = a + fx * (b - a), c + fx * (d - c)
        samples = (a + fy * (c - a)) * (2 * gate)
        weights = load_weights(weight, outputs, channel, LAYER.steps.channels, LAYER.padded, LAYER)
        acc = mma(samples.to(weights.dtype), weights, acc, LAYER.tf32)
    finish(acc, pixel, valid, outputs, output, bias, residual, parameters, final_parameters, LAYER)


kernel = Kernel(_dmlp, triton_launch.own_tile, tile_programs)


def fits(x: Tensor) -> bool:
    """Its offsets must also stay within _ROUNDER's bits."""
    return x.shape[1] <= _WIDEST and entry_size(x) < 2**31 and max(x.shape[2:]) < 2**22


def _by_part(values: Tensor, dtype: torch.dtype, padded: int) -> Tensor:
    """A predictor's weight or bias, as three padded blocks: for dy, for dx and for the gate."""
    channels = len(values) // 3
    rows = values.reshape(3 * channels, -1)
    parts = torch.stack(
        [rows[: 2 * channels : 2], rows[1 : 2 * channels : 2], rows[2 * channels :]]
    )
    spare = padded - channels
    return F.pad(parts, (0, spare * (values.dim() > 1), 0, spare)).to(dtype).contiguous()


def dmlp(
    x: Tensor, depthwise: Tensor, predictor: Tensor, predictor_bias: Tensor | None, weight: Tensor,
    limit: int, wrap: bool, epilogue: Epilogue,
) -> None:  # fmt: skip
    x, (batch, channels, height, width) = triton_operands.by_pixel(x), x.shape
    outputs, padded = len(weight), mma_size(channels)
    tensors = (
        x,
        to_planes(x, wrap),
        triton_operands.taps(depthwise),
        packing.once(_by_part, predictor, x.dtype, padded),
        None
        if predictor_bias is None
        else packing.once(_by_part, predictor_bias, torch.float32, padded),
        triton_operands.matrix(weight, x.dtype, outputs, padded),
        *epilogue.tensors,
    )
    layer = DmlpLayer(
        channels,
        padded,
        pitch(x),
        Window(3, 3, top=1, left=1, wrap=wrap),
        epilogue.steps,
        triton_launch.allows_tf32(x.dtype),
        triton_launch.spans_int64(*tensors),
        triton_tiles.dmlp(channels, outputs, x.dtype),
    )
    kernel(tensors, (float(limit), batch, height, width), layer)
