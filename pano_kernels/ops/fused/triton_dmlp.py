"""DMLP in one Triton kernel: depthwise, the predictor's GEMMs, sampling, and the linear layer.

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
    await_inputs,
    cdiv,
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
from pano_kernels.ops.fused.triton_tiles import Window

_ROUNDER = tl.constexpr(1.5 * 2**23)  # A float32 sum with it holds an integer in its low bits.
_ROUNDER_BITS = tl.constexpr(0x4B400000)
_BORDER = tl.constexpr(2)
GROUP = 8
APART = False


class DmlpLayer(NamedTuple):
    channels: int
    padded: int  # to a power of two
    pitch: int
    window: Window
    group: int
    steps: Steps
    tf32: bool
    int64_indices: bool
    pdl: bool
    tile: Config


@triton.constexpr_function
def _load_asm(bits, offset, masked):
    load = f"ld.global.nc.b{bits} $0, [$1+{offset * bits // 8}];"
    return (
        f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b{bits} $0, 0; @p {load} }}"
        if masked
        else load
    )


@triton.constexpr_function
def _constraints(bits, masked):
    return ("=r,l" if bits == 32 else "=h,l") + ",r" * masked


@triton.jit
def _gather(pointers, inside, OFFSET: tl.constexpr):
    """As a plain load, which would take its addresses out of the MMA layout."""
    bits: tl.constexpr = pointers.dtype.element_ty.primitive_bitwidth
    if INTERPRETED:
        values = tl.load(pointers + OFFSET, inside, other=None if inside is None else 0.0)
    elif inside is None:
        values = tl.inline_asm_elementwise(
            _load_asm(bits, OFFSET, False),
            _constraints(bits, False),
            [pointers],
            pointers.dtype.element_ty,
            True,
            1,
        )
    else:
        values = tl.inline_asm_elementwise(
            _load_asm(bits, OFFSET, True),
            _constraints(bits, True),
            [pointers, inside.to(tl.int32)],
            pointers.dtype.element_ty,
            True,
            1,
        )
    return values.to(tl.float32)


@triton.jit
def _split(offset, low, high):
    """The whole part of a clamped offset, plus _ROUNDER_BITS, and the fraction, which may be 1."""
    offset = tl.minimum(tl.maximum(offset, low), high)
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
    input, table, apart, depthwise, predictor, predictor_bias, weight,
    output, bias, residual, parameters, final_parameters, limit, batch, height, width,
    LAYER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (LAYER.steps.channels + OUTPUTS - 1) // OUTPUTS
    origin = tile_origin(tl.program_id(0) // blocks, height, width, ROWS, COLUMNS)
    outputs = tl.program_id(0) % blocks * OUTPUTS + tl.arange(0, OUTPUTS)
    pixel, valid, y, x = tile_pixels(origin, height, width, ROWS, COLUMNS, LAYER)
    y, x = tl.minimum(y, height - 1)[:, None], tl.minimum(x, width - 1)[:, None]
    await_inputs(LAYER)
    if apart is None:
        smoothed = depthwise_tile(
            input,
            depthwise,
            origin,
            tl.arange(0, LAYER.padded),
            height,
            width,
            0,
            ROWS,
            COLUMNS,
            LAYER,
        )
        smoothed = as_operand(smoothed, weight.dtype.element_ty)
    else:
        smoothed = tl.load(
            apart + pixel[:, None] * LAYER.padded + tl.arange(0, LAYER.padded)[None, :],
            valid[:, None],
            other=0.0,
        )

    G: tl.constexpr = LAYER.group
    if G > 0:
        row = (width + 2 * _BORDER) * G
        plane = (height + 2 * _BORDER) * row
        table += origin[0].to(tl.int64) * plane * (LAYER.padded // G)
        start = (y + _BORDER - _ROUNDER_BITS) * row + (x + _BORDER - _ROUNDER_BITS) * G
        low_y, high_y = tl.maximum(-limit, -2.0 - y), tl.minimum(limit, height - y + 0.25)
        low_x, high_x = tl.maximum(-limit, -2.0 - x), tl.minimum(limit, width - x + 0.25)
        low_y, low_x = tl.maximum(low_y, -1.75 - y), tl.maximum(low_x, -1.75 - x)
        if LAYER.window.wrap:
            low_x, high_x = -limit, limit
    else:
        row = width * LAYER.pitch
        input += origin[0].to(tl.int64) * height * row
    acc = tl.zeros((ROWS * COLUMNS, OUTPUTS), tl.float32)
    for first in range(0, LAYER.channels, DEPTH):
        channel = first + tl.arange(0, DEPTH)
        dy = _predict(smoothed, predictor, predictor_bias, channel, 0, LAYER)
        dx = _predict(smoothed, predictor, predictor_bias, channel, 1, LAYER)
        if G > 0:
            top, fy = _split(dy, low_y, high_y)
            left, fx = _split(dx, low_x, high_x)
            if LAYER.window.wrap:
                left = (left - _ROUNDER_BITS + x) % width
                left = tl.where(left < 0, left + width, left) - x + _ROUNDER_BITS
            place = start + (channel // G * plane + channel % G)[None, :] + top * row + left * G
            upper, lower = table + place, table + row + place
            a, b = _gather(upper, None, 0), _gather(upper, None, G)
            c, d = _gather(lower, None, 0), _gather(lower, None, G)
        else:
            top, fy = _split(dy, -limit, limit)
            left, fx = _split(dx, -limit, limit)
            top, left = top + (y - _ROUNDER_BITS), left + (x - _ROUNDER_BITS)
            place = (
                top * row + left * LAYER.pitch + tl.minimum(channel, LAYER.channels - 1)[None, :]
            )
            upper, lower = input + place, input + row + place
            y0, y1 = (
                top.to(tl.uint32) < height.to(tl.uint32),
                (top + 1).to(tl.uint32) < height.to(tl.uint32),
            )
            x0, x1 = (
                left.to(tl.uint32) < width.to(tl.uint32),
                (left + 1).to(tl.uint32) < width.to(tl.uint32),
            )
            a, b = _gather(upper, y0 & x0, 0), _gather(upper, y0 & x1, LAYER.pitch)
            c, d = _gather(lower, y1 & x0, 0), _gather(lower, y1 & x1, LAYER.pitch)
        gate = sigmoid(_predict(smoothed, predictor, predictor_bias, channel, 2, LAYER))
        a, c = a + fx * (b - a), c + fx * (d - c)
        samples = (a + fy * (c - a)) * (2 * gate)
        weights = load_weights(weight, outputs, channel, LAYER.steps.channels, LAYER.padded, LAYER)
        acc = mma(samples.to(weights.dtype), weights, acc, LAYER.tf32)
    finish(acc, pixel, valid, outputs, output, bias, residual, parameters, final_parameters, LAYER)


@triton.jit(do_not_specialize=["batch", "height", "width"])
def _bordered(input, table, batch, height, width, LAYER: tl.constexpr, PIXELS: tl.constexpr):
    G: tl.constexpr = LAYER.group
    wide = width + 2 * _BORDER
    count = (height + 2 * _BORDER) * wide
    blocks = tl.cdiv(count, PIXELS)
    entry = (tl.program_id(0) // blocks).to(tl.int64)
    place = tl.program_id(0) % blocks * PIXELS + tl.arange(0, PIXELS)
    y, x = place // wide - _BORDER, place % wide - _BORDER
    if LAYER.window.wrap:
        x = (x + _BORDER * width) % width
    channel = tl.arange(0, LAYER.padded)[None, :]
    inside = ((y >= 0) & (y < height) & (x >= 0) & (x < width))[:, None] & (
        channel < LAYER.channels
    )
    await_inputs(LAYER)
    values = tl.load(
        input
        + entry * height * width * LAYER.pitch
        + ((y * width + x) * LAYER.pitch)[:, None]
        + channel,
        inside,
        other=0.0,
    )
    values = tl.permute(tl.reshape(values, (PIXELS, LAYER.padded // G, G)), (1, 0, 2))
    values = tl.reshape(values, (LAYER.padded // G, PIXELS * G))
    within = (tl.program_id(0) % blocks * PIXELS * G + tl.arange(0, PIXELS * G))[None, :]
    target = (
        table
        + entry * count * LAYER.padded
        + tl.arange(0, LAYER.padded // G)[:, None] * (count * G)
        + within
    )
    tl.store(target, values, within < count * G)


kernel = Kernel(_dmlp, triton_launch.own_tile, tile_programs)
bordered = Kernel(
    _bordered,
    lambda _: [Config((32,))],
    lambda _, s, pixels: s[0] * cdiv((s[1] + 4) * (s[2] + 4), pixels),
)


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
    table = x.new_empty(batch * padded * (height + 4) * (width + 4)) if GROUP else None
    apart = triton_operands.empty_map(x, channels) if APART else None
    if APART:
        from pano_kernels.ops.fused import triton_depthwise

        triton_depthwise.depthwise(x, depthwise, Window(3, 3, top=1, left=1), Epilogue(apart))
    tensors = (
        x,
        table,
        apart,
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
        GROUP,
        epilogue.steps,
        triton_launch.allows_tf32(x.dtype),
        triton_launch.spans_int64(*tensors),
        triton_launch.has_pdl(x.device),
        triton_tiles.dmlp(batch * height * width, channels, outputs, x.dtype, x.device),
    )
    if GROUP:
        bordered((x, table), (batch, height, width), layer._replace(tile=Config(())))
    kernel(tensors, (float(limit), batch, height, width), layer)
