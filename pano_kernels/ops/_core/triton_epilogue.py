"""What a Triton kernel does to its float32 accumulator: bias, activations and the residual.

A kernel takes its last five tensors in the order of `Epilogue.tensors`. Pixels are numbered over
the whole batch, and a feature map's `pitch` is the distance from one to the next.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pano_kernels.ops._core.triton_launch import is_ragged, promote_index

_LOG2_E = tl.constexpr(1.4426950408889634)


class Steps(NamedTuple):
    """The part of an epilogue that a kernel is compiled for."""

    channels: int
    residual_pitch: int
    activation: str
    final_activation: str


class Epilogue(NamedTuple):
    """output = final_activation(activation(accumulator + bias) + residual)."""

    output: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    parameters: Tensor | None = None  # PReLU's are one for each channel
    final_parameters: Tensor | None = None
    activation: str = ""
    final_activation: str = ""

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[:5]

    @property
    def steps(self) -> Steps:
        residual_pitch = 0 if self.residual is None else pitch(self.residual)
        return Steps(self.output.shape[1], residual_pitch, self.activation, self.final_activation)


def pitch(x: Tensor) -> int:
    """0 unless the pixels are evenly spaced, each with its channels adjacent."""
    (batch, channels, height, width), (entry, channel, row, column) = x.shape, x.stride()
    step = column if width > 1 else row if height > 1 else entry if batch > 1 else channels
    even = (height == 1 or row == width * step) and (batch == 1 or entry == height * width * step)
    return step if even and (channel == 1 or channels == 1) else 0


@triton.jit
def _at_least(x, low):
    return tl.maximum(x, low, tl.PropagateNan.ALL)


@triton.jit
def _clamp(x, low, high):
    return tl.minimum(_at_least(x, low), high, tl.PropagateNan.ALL)


@triton.jit
def sigmoid(x):
    return tl.fdiv(1.0, 1 + tl.exp2(x * -_LOG2_E))


@triton.jit
def _expm1(x):
    series = x + x * x * (0.5 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120))))
    return tl.where(tl.abs(x) < 0.1, series, tl.exp2(x * _LOG2_E) - 1)


@triton.jit
def _gelu(x):
    """The polynomial is log2 of the normal distribution's tail, as in csrc/cpu/core/math.h."""
    s = tl.minimum(tl.abs(x), 5.8)
    tail = (2.971709602e-05 * s - 7.387760111e-04) * s + 7.977052155e-03
    tail = ((tail * s - 5.324464439e-02) * s - 4.589027486e-01) * s - 1.151155770
    return _at_least(x, 0.0) - s * tl.exp2(tail * s - 9.999982057e-01)


@triton.jit
def by_channel(values, channel, CHANNELS: tl.constexpr):
    """[1, channels] in float32."""
    return tl.load(values + channel, channel < CHANNELS, other=0.0).to(tl.float32)[None, :]


@triton.jit
def activate(x, parameters, channel, CHANNELS: tl.constexpr, NAME: tl.constexpr):
    """One of ops/fused/activations.py, for a tile [pixels, channels]. NaN stays NaN."""
    if NAME == "relu":
        x = _at_least(x, 0.0)
    elif NAME == "prelu":
        x = tl.where(x > 0, x, x * by_channel(parameters, channel, CHANNELS))
    elif NAME == "clamp":
        x = _clamp(x, tl.load(parameters).to(tl.float32), tl.load(parameters + 1).to(tl.float32))
    elif NAME == "gelu":
        x = _gelu(x)
    elif NAME == "gelu_tanh":
        x *= sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif NAME == "silu":
        x *= sigmoid(x)
    elif NAME == "hardswish":
        x *= _clamp(x * (1 / 6) + 0.5, 0.0, 1.0)
    elif NAME == "sigmoid":
        x = sigmoid(x)
    elif NAME == "hardsigmoid":
        x = _clamp(x * (1 / 6) + 0.5, 0.0, 1.0)
    elif NAME == "tanh":
        grown = _expm1(2 * _clamp(x, -15.0, 15.0))
        x = tl.fdiv(grown, grown + 2)
    elif NAME == "elu":
        x = tl.where(x < 0, tl.load(parameters).to(tl.float32) * _expm1(x), x)
    elif NAME == "mish":
        grown = tl.exp2(tl.minimum(x, 20.0) * _LOG2_E)
        x *= tl.fdiv(grown * (grown + 2), grown * (grown + 2) + 2)
    else:
        tl.static_assert(NAME == "")
    return x


@triton.jit
def tile_of(x, pixel, channel, PITCH: tl.constexpr, LAYER: tl.constexpr):
    """Pointers [pixels, channels]."""
    return x + (promote_index(pixel, LAYER) * PITCH)[:, None] + channel[None, :]


@triton.jit
def tile_mask(valid, channel, CHANNELS: tl.constexpr):
    mask = valid[:, None]
    if is_ragged(CHANNELS, channel.shape[0]):
        mask &= (channel < CHANNELS)[None, :]
    return mask


@triton.jit
def apply(
    acc, pixel, valid, channel, bias, residual, parameters, final_parameters, LAYER: tl.constexpr
):
    channels: tl.constexpr = LAYER.steps.channels
    first: tl.constexpr = LAYER.steps.activation
    last: tl.constexpr = LAYER.steps.final_activation
    if bias is not None:
        acc += by_channel(bias, channel, channels)
    acc = activate(acc, parameters, channel, channels, first)
    if residual is not None:
        pointers = tile_of(residual, pixel, channel, LAYER.steps.residual_pitch, LAYER)
        acc += tl.load(pointers, tile_mask(valid, channel, channels)).to(tl.float32)
    return activate(acc, final_parameters, channel, channels, last)


@triton.jit
def finish(
    acc, pixel, valid, channel, output, bias, residual, parameters, final_parameters,
    LAYER: tl.constexpr,
):  # fmt: skip
    """Applies it, and stores the tile in a dense channels-last output."""
    acc = apply(acc, pixel, valid, channel, bias, residual, parameters, final_parameters, LAYER)
    pointers = tile_of(output, pixel, channel, LAYER.steps.channels, LAYER)
    tl.store(pointers, acc, tile_mask(valid, channel, LAYER.steps.channels))
