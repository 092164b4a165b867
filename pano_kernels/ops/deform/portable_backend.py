"""The deformable ops on torch's own float32 ops, a strip of rows at a time: where no kernel runs.

The input becomes a matrix with a row of channels for each pixel and offset group, and a last row
of zeros for all that lies outside. A sample is a weighted `embedding_bag` of four of its rows.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import sampling, tensors
from pano_kernels.ops.deform.geometry import Geometry, Gradients, describe
from pano_kernels.ops.deform.reference import tap_positions

# Of scratch memory. A CPU's stays near its cache, and a GPU needs few launches.
STRIP_BYTES = {"cpu": 16 * 2**20, "other": 256 * 2**20}
_BYTES_PER_SAMPLE, _BYTES_PER_CHANNEL = 160, 12

Axis = list[tuple[Tensor, Tensor, Tensor]]


class _Strip(NamedTuple):
    """Its samples are [batch, offset groups, taps, pixels]."""

    region: tuple[slice, slice, slice]  # in a [B, C, h, w]
    rows: Tensor  # [samples, 4]: of the input's matrix
    y_axis: Axis
    x_axis: Axis
    mask: Tensor | float

    def bilinear_weights(self) -> list[Tensor]:
        return [y[1] * x[1] for y, x in itertools.product(self.y_axis, self.x_axis)]

    def samples(self, matrix: Tensor) -> Tensor:
        weights = torch.stack([each * self.mask for each in self.bilinear_weights()], -1)
        return F.embedding_bag(
            self.rows, matrix, per_sample_weights=weights.view(-1, 4), mode="sum"
        ).view(*weights.shape[:4], -1)


def _strips(offset: Tensor, mask: Tensor | None, g: Geometry) -> Iterator[_Strip]:
    row_bytes = (
        g.taps
        * g.out_width
        * (g.offset_groups * _BYTES_PER_SAMPLE + g.channels * _BYTES_PER_CHANNEL)
    )
    height = max(1, STRIP_BYTES["cpu" if offset.is_cpu else "other"] // row_bytes)
    entries, pixels = max(1, height // g.out_height), g.height * g.width
    planes = torch.arange(g.batch * g.offset_groups, device=offset.device).view(g.batch, -1, 1, 1)
    positions = torch.broadcast_tensors(*tap_positions(g, offset.device))
    for entry, top in itertools.product(range(0, g.batch, entries), range(0, g.out_height, height)):
        region = slice(entry, entry + entries), slice(None), slice(top, top + height)
        y, x = (each[:, :, region[2]].reshape(g.taps, -1) for each in positions)
        shape = -1, g.offset_groups, *y.shape
        dy, dx = (offset[region][:, axis::2].float().reshape(shape) for axis in range(2))
        y_axis = list(sampling.neighbours(y, dy, g.height, False))
        x_axis = list(sampling.neighbours(x, dx, g.width, g.wrap))
        first, outside = planes[region[0]] * pixels, planes.numel() * pixels
        rows = [
            torch.where(y_inside & x_inside, first + row * g.width + column, outside)
            for (row, _, y_inside), (column, _, x_inside) in itertools.product(y_axis, x_axis)
        ]
        modulation = 1.0 if mask is None else mask[region].float().reshape(shape)
        yield _Strip(region, torch.stack(rows, -1).view(-1, 4), y_axis, x_axis, modulation)


def _zero_matrix(input: Tensor, g: Geometry) -> Tensor:
    rows = g.batch * g.offset_groups * g.height * g.width + 1
    return input.new_zeros(rows, g.channels // g.offset_groups, dtype=torch.float32)


def _as_feature_map(matrix: Tensor, g: Geometry) -> Tensor:
    """A view, [B, offset groups, their channels, H, W]."""
    return matrix[:-1].view(g.batch, g.offset_groups, g.height, g.width, -1).movedim(4, 2)


def _as_matrix(input: Tensor, g: Geometry) -> Tensor:
    matrix = _zero_matrix(input, g)
    _as_feature_map(matrix, g).copy_(input.unflatten(1, (g.offset_groups, -1)))
    return matrix


def _columns(samples: Tensor, g: Geometry) -> Tensor:
    """The im2col matrix: [batch, groups, channels and taps, pixels]."""
    return samples.movedim(4, 2).reshape(len(samples), g.groups, -1, samples.shape[3])


def _kernel(weight: Tensor, g: Geometry) -> Tensor:
    return weight.float().reshape(g.groups, g.out_channels // g.groups, -1)


def _write(target: Tensor, values: Tensor) -> None:
    target.copy_(values.reshape(target.shape))


def forward(
    output: Tensor, input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None,
    mask: Tensor | None, window: Sequence[int], wrap: bool,
) -> None:  # fmt: skip
    g = describe(input, offset, weight, window, wrap)
    matrix, kernel = _as_matrix(input, g), _kernel(weight, g)
    with tensors.without_autocast(input):
        for strip in _strips(offset, mask, g):
            acc = kernel @ _columns(strip.samples(matrix), g)
            _write(output[strip.region], acc if bias is None else acc + bias.view(g.groups, -1, 1))


def _scatter(acc: Tensor, strip: _Strip, grad_samples: Tensor) -> None:
    """In a fixed order. On a GPU that takes a sort, whose index check would synchronise."""
    for rows, weight in zip(strip.rows.unbind(1), strip.bilinear_weights()):
        contributions = (grad_samples * (weight * strip.mask)[..., None]).flatten(0, 3)
        if acc.is_cpu:
            acc.index_add_(0, rows, contributions)
        else:
            torch.ops.aten._index_put_impl_(acc, [rows], contributions, True, True)


def _offset_and_mask_gradients(
    wanted: Gradients, strip: _Strip, matrix: Tensor, grad_samples: Tensor
) -> None:
    dots = [
        (matrix.index_select(0, rows).view(grad_samples.shape) * grad_samples).sum(4)
        for rows in strip.rows.unbind(1)
    ]
    (top, bottom), (left, right) = (
        [each[1] for each in axis] for axis in (strip.y_axis, strip.x_axis)
    )
    upper, lower = left * dots[0] + right * dots[1], left * dots[2] + right * dots[3]
    if wanted.mask is not None:
        _write(wanted.mask[strip.region], top * upper + bottom * lower)
    if wanted.offset is not None:
        slope_x = top * (dots[1] - dots[0]) + bottom * (dots[3] - dots[2])
        for axis, slope in enumerate((lower - upper, slope_x)):
            _write(wanted.offset[strip.region][:, axis::2], slope * strip.mask)


def backward(
    results: Sequence[Tensor | None], grad_output: Tensor, input: Tensor, offset: Tensor,
    weight: Tensor, bias: Tensor | None, mask: Tensor | None, window: Sequence[int], wrap: bool,
) -> None:  # fmt: skip
    g = describe(input, offset, weight, window, wrap)
    fill(Gradients(*results), grad_output, input, offset, weight, mask, g)


def fill(
    wanted: Gradients, grad_output: Tensor, input: Tensor, offset: Tensor, weight: Tensor,
    mask: Tensor | None, g: Geometry,
) -> None:  # fmt: skip
    """Deterministic. `input` is read only for other gradients than its own."""
    needs_positions = wanted.offset is not None or wanted.mask is not None
    matrix = _as_matrix(input, g) if needs_positions or wanted.weight is not None else input
    input_acc = None if wanted.input is None else _zero_matrix(input, g)
    weight_acc = torch.zeros_like(kernel := _kernel(weight, g))
    with tensors.without_autocast(grad_output):
        for strip in _strips(offset, mask, g):
            grad_matrix = grad_output[strip.region].float().flatten(2).unflatten(1, (g.groups, -1))
            if wanted.weight is not None:
                weight_acc += (grad_matrix @ _columns(strip.samples(matrix), g).mT).sum(0)
            if needs_positions or input_acc is not None:
                shape = len(grad_matrix), g.offset_groups, -1, g.taps, grad_matrix.shape[3]
                grad_samples = (kernel.mT @ grad_matrix).reshape(shape).movedim(2, 4).contiguous()
            if input_acc is not None:
                _scatter(input_acc, strip, grad_samples)
            if needs_positions:
                _offset_and_mask_gradients(wanted, strip, matrix, grad_samples)
    if wanted.input is not None and input_acc is not None:
        wanted.input.unflatten(1, (g.offset_groups, -1)).copy_(_as_feature_map(input_acc, g))
    if wanted.weight is not None:
        _write(wanted.weight, weight_acc)
    if wanted.bias is not None:
        wanted.bias.copy_(grad_output.sum((0, 2, 3), dtype=torch.float32))
