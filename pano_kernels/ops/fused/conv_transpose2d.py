"""A transposed convolution, as a plain one for each phase of its stride."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import native
from pano_kernels.ops.fused import int8, packing
from pano_kernels.ops.fused.definition import (
    FusedOp,
    Shape,
    WithEpilogue,
    by_pixel,
    gemm_operand,
    geometry,
    require_shape,
)
from pano_kernels.ops.fused.int8 import QParams

Pair = tuple[int, ...]


class _Phase(NamedTuple):
    """The output pixels that leave these remainders by the stride."""

    row: int
    column: int
    weights: packing.Matrix
    kernel: Pair
    padding: Pair


def by_output(weight: Tensor, groups: int) -> Tensor:
    """[O, C / groups, kh, kw] from [C, O / groups, kh, kw], and back."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def _phases(
    weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, dilation: Pair, groups: int,
    bf16: bool, scale: Tensor | None, qparams: QParams, whole_rows: bool,
) -> list[_Phase]:  # fmt: skip
    """With `whole_rows`, a phase's outputs for a pixel are a stride's worth of columns."""

    def sources(axis: int, remainders: Sequence[int]) -> tuple[Tensor, int]:
        """The tap [remainders, inputs] through which each neighbouring input arrives, or −1."""
        step, pad, rate = stride[axis], padding[axis], dilation[axis]
        reach = (weight.shape[2 + axis] - 1) * rate
        first = min(0, -((reach - min(remainders) - pad) // step))
        shifts = torch.arange(first, (max(remainders) + pad) // step + 1, device="cpu")
        places = shifts.new_tensor(remainders)[:, None] + pad - shifts * step
        missed = (places < 0) | (places > reach) | (places % rate != 0)
        return (places // rate).masked_fill(missed, -1), -first

    zero_ended, found = F.pad(by_output(weight, groups), (0, 1, 0, 1)), []
    for across in [range(stride[1])] if whole_rows else [[each] for each in range(stride[1])]:
        columns, left = sources(1, across)
        biases, scales = (x if x is None else x.repeat(len(across)) for x in (bias, scale))
        for row in range(stride[0]):
            (rows,), top = sources(0, [row])
            kernel = zero_ended[:, :, rows][..., columns].permute(3, 0, 1, 2, 4).flatten(0, 1)
            weights = packing.matrix(kernel, biases, bf16, packing.DIRECT, groups, scales, qparams)
            found.append(_Phase(row, across[0], weights, kernel.shape[2:], (top, left)))
    return found


@dataclass(kw_only=True)
class ConvTranspose2d(WithEpilogue):
    weight: Tensor
    bias: Tensor | None = None
    stride: Shape = (1, 1)
    padding: Shape = (0, 0)
    output_padding: Shape = (0, 0)
    groups: int = 1
    dilation: Shape = (1, 1)
    bf16: bool = False
    weight_scale: Tensor | None = None
    weight_qparams: QParams = ()

    def shape(self) -> Shape:
        batch, channels, *sides = self.input.shape
        window = self.stride, self.padding, self.output_padding, self.dilation
        if (
            self.weight.dim() != 4
            or len(self.weight) != channels
            or self.groups < 1
            or channels % self.groups
        ):
            raise ValueError(
                f"weight must be [{channels}, O / groups, kh, kw], got {list(self.weight.shape)}"
            )
        if (
            {*map(len, window)} != {2}
            or min(*self.stride, *self.dilation) < 1
            or min(self.padding) < 0
        ):
            raise ValueError(f"{window} is no stride, padding, output padding and dilation")
        outputs = self.weight.shape[1] * self.groups
        require_shape("bias", self.bias, [outputs])
        int8.check_gemm("weight", self.weight_scale, self.weight_qparams, outputs)
        axes = zip(sides, self.weight.shape[2:], *window)
        return (
            batch,
            outputs,
            *((n - 1) * s - 2 * p + (k - 1) * d + e + 1 for n, k, s, p, e, d in axes),
        )

    def gemms(self) -> list[str]:
        return ["weight"]

    def gemm_inputs(self) -> dict[str, Tensor]:
        return {"weight": self.input}

    def takes_bytes(self) -> bool:
        return bool(self.weight_qparams) and len(self.weight) % (4 * self.groups) == 0

    def reference(self) -> Tensor:
        x, weight = self.input, self.weight
        if self.weight_qparams:
            weight = by_output(weight, self.groups)
            x, weight = int8.rounded(x, weight, self.weight_scale, self.weight_qparams)
            weight = by_output(weight, self.groups)
        window = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return F.conv_transpose2d(x, weight, self.bias, *window)

    def flops(self) -> int:
        x, weight = map(list, (self.input, self.weight))
        return 2 * math.prod([x[0], *x[2:], *weight])

    def launch(self, output: Tensor) -> None:
        x, (down, across), channels = gemm_operand(self.input), self.stride, output.shape[1]
        maps = [output] if self.residual is None else [output, by_pixel(self.residual)]
        # That fills the GEMM's panel where outputs are few.
        whole_rows = (
            channels < packing.PANEL
            and self.groups == 1
            and output.shape[3] % across == 0
            and all((each.stride(1), each.stride(3)) == (1, channels) for each in maps)
        )
        window = map(tuple, (self.stride, self.padding, self.dilation))
        precision = self.bf16, self.weight_scale, tuple(self.weight_qparams)
        for phase in packing.once(
            _phases, self.weight, self.bias, *window, self.groups, *precision, whole_rows
        ):
            parts = [each[:, :, phase.row :: down, phase.column :: across] for each in maps]
            if not parts[0].numel():
                continue
            if whole_rows:
                shape = len(x), across * channels, *parts[0].shape[2:]
                parts = [each.as_strided(shape, each.stride()) for each in parts]
            sizes = geometry(
                x.shape,
                parts[0].shape,
                phase.kernel,
                (1, 1),
                phase.padding,
                groups=phase.weights.groups,
            )
            layer = (
                sizes,
                native.view(x),
                phase.weights.struct(self.input.dtype == torch.uint8),
                packing.DIRECT,
                (None, None),
                (0, 0),
            )
            native.run_on_cpu("conv2d", (), layer, self.epilogue(*parts))

    def describe(self) -> list[str]:
        layer = "{}×{}".format(*self.weight.shape[2:]) + " int8" * bool(self.weight_qparams)
        return [layer, *super().describe()]


conv_transpose2d = FusedOp("conv_transpose2d", ConvTranspose2d)
