"""Calls the fused kernels. The structs are those of csrc/cpu/api.h."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pano_kernels.ops._core import buffers, native
from pano_kernels.ops.deform import cpu_backend as deform_backend
from pano_kernels.ops.deform.geometry import Geometry
from pano_kernels.ops.fused.packing import Layer, Phase

Pair = Sequence[int]


class Activation(NamedTuple):
    gelu: bool = False
    slopes: Tensor | None = None  # each channel's, below zero

    def struct(self) -> tuple[bool, int]:
        return self.gelu, native.address(self.slopes)


class Ending(NamedTuple):
    """output = after(before(result) + residual), where `after` is no GELU."""

    output: Tensor
    residual: Tensor | None = None
    before: Activation = Activation()
    after: Activation = Activation()

    def struct(self) -> tuple[Any, ...]:
        return *native.views(self.output, self.residual), self.before.struct(), self.after.struct()


class Window(NamedTuple):
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def output_size(self, x: Tensor, round_up: bool = False) -> list[int]:
        sides = []
        for side, kernel, stride, padding, dilation in zip(x.shape[2:], *self):
            room = side + 2 * padding - dilation * (kernel - 1) - 1
            count = (room + round_up * (stride - 1)) // stride + 1
            sides.append(count - (round_up and (count - 1) * stride >= side + padding))
        return sides

    def geometry(self, x: Tensor, output: Tensor, offsets: int = 1, wrap: bool = False) -> Geometry:
        sides = (side for pair in self for side in pair)
        return Geometry._make((*x.shape, *output.shape[1:], *sides, 1, offsets, wrap))


def new_map(*shape: int) -> Tensor:
    return buffers.empty(shape, torch.float32, torch.device("cpu"), torch.channels_last)


def by_pixel(x: Tensor) -> Tensor:
    """The map itself if each pixel's channels adjoin, or else such a copy."""
    return x if x.stride(1) == 1 or x.shape[1] == 1 else new_map(*x.shape).copy_(x)


def _run(kernel: str, ending: Ending, *arguments: Any) -> None:
    native.run_on_cpu(kernel, (), *arguments, ending.struct())


def convolve(x: Tensor, layer: Layer, window: Window, ending: Ending) -> None:
    geometry = window.geometry(x, ending.output)
    _run("convolve", ending, (geometry, native.view(x), layer.struct(), layer.axis))


def convolve_transposed(x: Tensor, phases: Sequence[Phase], stride: Pair, ending: Ending) -> None:
    """The output's rows are dense and reach to a whole stride, as the slopes do. No residual."""
    output, (down, across) = ending.output, stride
    batch, channels, height, width = output.shape
    for remainder, (layer, kernel, padding) in enumerate(phases[:height]):
        rows = output[:, :, remainder::down]
        shape = batch, across * channels, rows.shape[2], -(-width // across)
        wide = rows.as_strided(shape, (rows.stride(0), 1, rows.stride(2), across * channels))
        convolve(x, layer, Window(kernel, padding=padding), ending._replace(output=wide))


def _depthwise(weights: Tensor | None, activation: Activation) -> tuple[Any, ...]:
    return native.address(weights), 0 if weights is None else weights.shape[1], activation.struct()


def feed_forward(
    ending: Ending, x: Tensor, epsilon: float | None, expand: Layer, depthwise: Tensor,
    activation: Activation, project: Layer,
) -> None:  # fmt: skip
    """With `epsilon`, each pixel is first standardised."""
    source = native.view(x), len(x), *x.shape[2:], -1 if epsilon is None else epsilon
    layers = expand.struct(), _depthwise(depthwise, activation), project.struct()
    _run("feed_forward", ending, (*source, *layers))


def _pooling(x: Tensor, window: Window, output: Tensor, affine: Tensor) -> tuple[Any, ...]:
    """`affine` is [B or 1, 2, padded channels]: factors and terms."""
    step, start = affine.stride(0) * (len(affine) > 1), affine.data_ptr()
    return window.geometry(x, output), native.view(x), start, start + 4 * affine.stride(1), step


def normalise(x: Tensor, epsilon: float, affine: Tensor, output: Tensor) -> None:
    norm = _pooling(x, Window(), output, affine)
    native.run_on_cpu("normalise", (), norm, epsilon, native.view(output))


def pool(x: Tensor, window: Window, mean: bool, affine: Tensor, ending: Ending) -> None:
    _run("pool", ending, _pooling(x, window, ending.output, affine), mean)


def resize(x: Tensor, align_corners: bool, ending: Ending) -> None:
    _run("resize", ending, (native.view(x), *x.shape, *ending.output.shape[2:], align_corners))


class Predictor(NamedTuple):
    depthwise: Tensor | None
    layer: Layer


def deform_layer(
    x: Tensor, predictor: Predictor, limit: int, weight: Tensor, bias: Tensor | None,
    window: Window, wrap: bool, ending: Ending,
) -> None:  # fmt: skip
    """DPE or, with a depthwise predictor, DMLP. A bare ending's output has any layout."""
    offset_groups = 1 if predictor.depthwise is None else x.shape[1]
    weight = weight.contiguous()
    native.run_on_cpu(
        "deform_layer",
        [ending.output],
        window.geometry(x, ending.output, offset_groups, wrap),
        native.views(x, None, weight, bias, None),
        (_depthwise(predictor.depthwise, Activation()), predictor.layer.struct(), limit),
        ending.struct(),
        deform_backend.WINDOW_BYTES,
    )
