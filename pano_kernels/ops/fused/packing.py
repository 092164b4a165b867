"""Weights in the order that the kernels read them. The structs are those of csrc/cpu/api.h."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops import fused
from pano_kernels.ops._core import backends, native

PANEL, VECTOR = 64, 16  # floats; every instruction set's own sizes divide these
DIRECT, DOWN, ACROSS = range(3)
# Winograd's F(4, 3), at the points 0, 1, −1, 2, −2 and ∞. The second counts once in each output.
_WINOGRAD = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_BIASED_COMPONENT = 1


def padded(values: Tensor, multiple: int = VECTOR) -> Tensor:
    """Along the last axis, and contiguous."""
    return F.pad(values, (0, -values.shape[-1] % multiple)).contiguous()


class Layer(NamedTuple):
    weights: Tensor
    bias: Tensor
    depth: int
    outputs: int
    axis: int  # of Winograd's transform

    def struct(self) -> tuple[Any, ...]:
        _, components, _, width = self.weights.shape[:4]
        paired = self.weights.dtype == torch.bfloat16
        if paired and not fused.has_bfloat16():
            raise backends.BackendError("these weights were packed for a CPU with bfloat16")
        addresses = self.weights.data_ptr(), self.bias.data_ptr()
        return *addresses, self.depth, self.outputs, width, components, paired


def winograd_axis(weight: Tensor, stride: Sequence[int], dtype: torch.dtype) -> int:
    outputs, inputs, height, width = weight.shape
    if dtype != torch.float32 or inputs % VECTOR or outputs < VECTOR or tuple(stride) != (1, 1):
        return DIRECT
    return ACROSS if width == 3 else DOWN if (height, width) == (3, 1) else DIRECT


def layer(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype = torch.float32, axis: int = DIRECT
) -> Layer:
    """From a convolution's [O, C, kh, kw]."""
    outputs, taps = len(weight), weight.permute(2, 3, 1, 0)
    if axis == DIRECT:
        matrices = taps.reshape(1, -1, outputs)
    else:
        along = taps.transpose(0, 1) if axis == ACROSS else taps
        matrices = (taps.new_tensor(_WINOGRAD) @ along.reshape(3, -1)).div_(24).view(6, -1, outputs)
    components, depth, _ = matrices.shape
    width = min(PANEL, outputs + -outputs % VECTOR)
    panels = padded(matrices, width).unflatten(2, (-1, width)).permute(2, 0, 1, 3)
    if dtype == torch.bfloat16:
        panels = F.pad(panels.to(dtype), (0, 0, 0, depth % 2)).unflatten(2, (-1, 2)).mT
    biases = weight.new_zeros(components, outputs + -outputs % PANEL)
    if bias is not None:
        biases[_BIASED_COMPONENT if axis else 0, :outputs] = bias
    return Layer(native.in_large_pages(panels), biases, depth, outputs, axis)


def depthwise(weight: Tensor, bias: Tensor | None) -> Tensor:
    """From [C, 1, 3, 3]."""
    biases = weight.new_zeros(len(weight)) if bias is None else bias
    return padded(torch.cat([weight.flatten(1).T, biases[None]]))


class Phase(NamedTuple):
    """The output rows of a transposed convolution that leave one remainder by its stride.

    They are a plain convolution, whose outputs for a pixel are a stride's worth of columns.
    """

    layer: Layer
    kernel: tuple[int, int]
    padding: tuple[int, int]


def phases(
    weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int],
    dtype: torch.dtype,
) -> list[Phase]:  # fmt: skip
    """From [C, O, kh, kw]."""

    def sources(axis: int, remainders: Sequence[int]) -> tuple[Tensor, int]:
        """The tap [remainders, inputs] through which each neighbouring input arrives, or −1."""
        size, step, pad = weight.shape[2 + axis], stride[axis], padding[axis]
        first = min(0, -((size - 1 - min(remainders) - pad) // step))
        shifts = torch.arange(first, (max(remainders) + pad) // step + 1, device="cpu")
        taps = shifts.new_tensor(remainders)[:, None] + pad - shifts * step
        return taps.masked_fill((taps < 0) | (taps >= size), -1), -first

    zero_ended, found = F.pad(weight, (0, 1, 0, 1)), []
    columns, left = sources(1, range(stride[1]))
    for remainder in range(stride[0]):
        (rows,), top = sources(0, [remainder])
        kernel = zero_ended[:, :, rows][..., columns].permute(3, 1, 0, 2, 4).flatten(0, 1)
        packed = layer(kernel, None if bias is None else bias.repeat(stride[1]), dtype)
        found.append(Phase(packed, (len(rows), columns.shape[1]), (top, left)))
    return found
