"""LayerNorm, 1×1, depthwise and 1×1 convolutions, or some of them, as one op.

It is MobileNet's block, a transformer's feed-forward, and a separable convolution.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import native
from pano_kernels.ops.fused import activations, int8, packing
from pano_kernels.ops.fused.activations import ACTIVATIONS
from pano_kernels.ops.fused.definition import (
    FusedOp,
    Shape,
    WithEpilogue,
    by_pixel,
    geometry,
    require_shape,
    window_size,
)
from pano_kernels.ops.fused.int8 import QParams
from pano_kernels.ops.fused.norms import standardized

TALLEST_DEPTHWISE = 64  # as in csrc/cpu/gemm/depthwise.h


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Shape, padding: Shape, dilation: Shape,
    groups: int,
) -> Tensor:  # fmt: skip
    """`conv2d` with padding above, to the left, below and to the right."""
    top, left, bottom, right = padding
    if (top, left) != (bottom, right):
        x, top, left = F.pad(x, (left, right, top, bottom)), 0, 0
    return F.conv2d(x, weight, bias, stride, (top, left), dilation, groups)


@dataclass(kw_only=True)
class InvertedResidual(WithEpilogue):
    """Without `project`, the epilogue's activation is the depthwise layer's."""

    epsilon: float = -1.0  # of a LayerNorm without weights, ahead of `expand`; negative for none
    expand: Tensor | None = None
    expand_bias: Tensor | None = None
    expand_activation: str = ""
    expand_parameters: Tensor | None = None
    depthwise: Tensor | None = None
    depthwise_bias: Tensor | None = None
    depthwise_activation: str = ""
    depthwise_parameters: Tensor | None = None
    stride: Shape = (1, 1)
    padding: Shape = (0, 0, 0, 0)
    dilation: Shape = (1, 1)
    project: Tensor | None = None
    project_bias: Tensor | None = None
    bf16: bool = False
    expand_scale: Tensor | None = None
    expand_qparams: QParams = ()
    project_scale: Tensor | None = None
    project_qparams: QParams = ()

    @property
    def _kernel(self) -> Shape:
        return (1, 1) if self.depthwise is None else self.depthwise.shape[2:]

    def shape(self) -> Shape:
        batch, channels, *sides = self.input.shape
        hidden = channels if self.expand is None else len(self.expand)
        outputs = hidden if self.project is None else len(self.project)
        plain_window = (*self.stride, *self.dilation) == (1, 1, 1, 1) and not any(self.padding)
        if (
            (
                self.depthwise is None
                and (self.expand is None or self.project is None or not plain_window)
            )
            or (self.expand is None and (self.epsilon >= 0 or self.expand_activation))
            or ((self.project is None or self.depthwise is None) and self.depthwise_activation)
            or len(self._kernel) != 2
            or self._kernel[0] > TALLEST_DEPTHWISE
        ):
            raise ValueError("no kernel has this combination of layers")
        for name, shape in (
            ("expand", [hidden, channels, 1, 1]),
            ("depthwise", [hidden, 1, *self._kernel]),
            ("project", [outputs, hidden, 1, 1]),
        ):
            require_shape(name, getattr(self, name), shape)
            require_shape(f"{name}_bias", getattr(self, f"{name}_bias"), shape[:1])
        int8.check_gemm("expand", self.expand_scale, self.expand_qparams, hidden)
        int8.check_gemm("project", self.project_scale, self.project_qparams, outputs)
        activations.check(self.expand_activation, self.expand_parameters, hidden)
        activations.check(self.depthwise_activation, self.depthwise_parameters, hidden)
        return (
            batch,
            outputs,
            *window_size(sides, self._kernel, self.stride, self.padding, self.dilation),
        )

    def gemms(self) -> list[str]:
        return [name for name in ("expand", "project") if getattr(self, name) is not None]

    def gemm_inputs(self) -> dict[str, Tensor]:
        x = first = standardized(self.input, self.epsilon)
        if self.expand is not None:
            operands = int8.rounded(x, self.expand, self.expand_scale, self.expand_qparams)
            x = F.conv2d(*operands, self.expand_bias)
            x = ACTIVATIONS[self.expand_activation](x, self.expand_parameters)
        if self.depthwise is not None:
            window = self.stride, self.padding, self.dilation
            x = convolve(x, self.depthwise, self.depthwise_bias, *window, x.shape[1])
            x = ACTIVATIONS[self.depthwise_activation](x, self.depthwise_parameters)
        return {"expand": first, "project": x}

    def reference(self) -> Tensor:
        x = self.gemm_inputs()["project"]
        if self.project is None:
            return x
        operands = int8.rounded(x, self.project, self.project_scale, self.project_qparams)
        return F.conv2d(*operands, self.project_bias)

    def _matrix(self, name: str) -> tuple[Any, ...]:
        weight, bias, scale, qparams = (
            getattr(self, name + part) for part in ("", "_bias", "_scale", "_qparams")
        )
        if weight is None:
            return packing.NO_MATRIX
        precision = self.bf16, packing.DIRECT, 1, scale, tuple(qparams)
        return packing.once(packing.matrix, weight, bias, *precision).struct()

    def flops(self) -> int:
        x, expand, depthwise, project = (
            list(each or [0, 0, 1, 1])
            for each in (self.input, self.expand, self.depthwise, self.project)
        )
        sides = window_size(x[2:], depthwise[2:], self.stride, self.padding, self.dilation)
        later = math.prod(sides) * (math.prod(depthwise) + math.prod(project))
        return 2 * x[0] * (math.prod(x[2:]) * math.prod(expand) + later)

    def launch(self, output: Tensor) -> None:
        x = by_pixel(self.input)
        hidden = x.shape[1] if self.expand is None else len(self.expand)
        window = self._kernel, self.stride, self.padding, self.dilation
        layers = (
            geometry((len(x), hidden, *x.shape[2:]), output.shape, *window),
            native.view(x),
            self.epsilon,
            self._matrix("expand"),
            activations.struct(self.expand_activation, self.expand_parameters, hidden),
            packing.depthwise(
                self.depthwise,
                self.depthwise_bias,
                activations.struct(self.depthwise_activation, self.depthwise_parameters, hidden),
            ),
            self._matrix("project"),
        )
        native.run_on_cpu("inverted_residual", (), layers, self.epilogue(output))

    def describe(self) -> list[str]:
        return [
            "LayerNorm" * (self.epsilon >= 0),
            ("1×1" + " int8" * bool(self.expand_qparams)) * (self.expand is not None),
            self.expand_activation,
            "{}×{} depthwise".format(*self._kernel) * (self.depthwise is not None),
            self.depthwise_activation,
            ("1×1" + " int8" * bool(self.project_qparams)) * (self.project is not None),
            *super().describe(),
        ]


inverted_residual = FusedOp(
    "inverted_residual", InvertedResidual, triton="triton_backend:inverted_residual"
)
