"""A convolution: dense, grouped, depthwise or dilated."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pano_kernels.ops._core import native
from pano_kernels.ops.fused import activations, int8, packing
from pano_kernels.ops.fused.activations import ACTIVATIONS
from pano_kernels.ops.fused.affine import Affine, WithAffine
from pano_kernels.ops.fused.definition import (
    FusedOp,
    Shape,
    by_pixel,
    gemm_operand,
    geometry,
    require_shape,
    window_size,
)
from pano_kernels.ops.fused.int8 import QParams
from pano_kernels.ops.fused.inverted_residual import TALLEST_DEPTHWISE, InvertedResidual, convolve
from pano_kernels.ops.fused.norms import LayerNorm, standardized
from pano_kernels.ops.fused.packing import (
    DIRECT,
    VECTOR,
    WINOGRAD_2D,
    WINOGRAD_ACROSS,
    WINOGRAD_DOWN,
)

# In units of one vector FMA. The last is for weights that do not stay in the L2 cache.
_TRANSFORM_COST, _TRANSFORM_2D_COST, _STREAMING_COST, _CACHED_VECTORS = 4, 14, 16, 2**14
_ALGORITHMS = "", "Winograd 1D", "Winograd 1D", "Winograd 2D"


def _cells(side: int, dilation: int) -> int:
    return side // (4 * dilation) * dilation + min(side % (4 * dilation), dilation)


@dataclass(kw_only=True)
class Conv2d(WithAffine):
    """A pointwise one may have a prologue: it reads input_activation(input · scale + shift).

    With an `epsilon`, the input first passes a LayerNorm without weights.
    """

    weight: Tensor
    bias: Tensor | None = None
    stride: Shape = (1, 1)
    padding: Shape = (0, 0, 0, 0)  # above, left, below, right
    dilation: Shape = (1, 1)
    groups: int = 1
    input_activation: str = ""
    input_parameters: Tensor | None = None
    epsilon: float = -1.0
    bf16: bool = False  # Rounds the GEMM's operands.
    winograd: bool = True  # Without it, equal patches give equal bits.
    weight_scale: Tensor | None = None
    weight_qparams: QParams = ()
    # With qparams and no scale: Winograd's F(4×4, 3×3), whose transformed operands are int16.
    int16: bool = False

    @property
    def is_pointwise(self) -> bool:
        window = *self.weight.shape[2:], *self.stride, self.groups
        return window == (1, 1, 1, 1, 1) and not any(self.padding)

    @property
    def is_depthwise(self) -> bool:
        channels, depth, height, _ = self.weight.shape
        return (
            (channels, depth) == (self.groups, 1) and channels > 1 and height <= TALLEST_DEPTHWISE
        )

    @property
    def has_narrow_groups(self) -> bool:
        """They run as a depthwise layer does, since each would fill little of a GEMM's tile."""
        channels, depth, *kernel = self.weight.shape
        window = kernel == [3, 3] and self.stride[1] <= 2 and self.dilation[1] == 1
        square = channels == depth * self.groups and channels % VECTOR == 0
        return window and square and self.groups > 1 and depth in (4, 8) and not self.bf16

    @property
    def can_be_int16(self) -> bool:
        _, channels, *kernel = self.weight.shape
        return (*kernel, *self.stride, self.groups, channels % 4) == (3, 3, 1, 1, 1, 0)

    @property
    def is_gemm(self) -> bool:
        return not (self.is_depthwise or self.has_narrow_groups)

    @property
    def has_prologue(self) -> bool:
        return self.scale is not None or self.shift is not None or self.epsilon >= 0

    def shape(self) -> Shape:
        batch, channels, *sides = self.check_affine(self.input.shape)
        if self.weight.dim() != 4 or self.groups < 1 or len(self.weight) % self.groups:
            raise ValueError(
                f"weight must be [O, C / groups, kh, kw], got {list(self.weight.shape)}"
            )
        outputs, depth, *kernel = self.weight.shape
        if depth * self.groups != channels:
            raise ValueError(f"input must have {depth * self.groups} channels, got {channels}")
        require_shape("bias", self.bias, [outputs])
        if self.int16:
            int8.check("weight_qparams", self.weight_qparams, True)
            if not self.can_be_int16 or self.weight_scale is not None:
                raise ValueError("int16 is for dense 3×3 layers of stride 1, and takes no scale")
        else:
            int8.check_gemm("weight", self.weight_scale, self.weight_qparams, outputs)
        if self.weight_qparams and (self.bf16 or not self.is_gemm):
            raise ValueError("int8 is for GEMMs that are not bfloat16")
        activations.check(self.input_activation, self.input_parameters, channels)
        if (self.has_prologue or self.input_activation) and not (
            self.has_prologue and self.is_pointwise
        ):
            raise ValueError("a prologue needs a scale or a shift, and a pointwise convolution")
        return batch, outputs, *window_size(sides, kernel, self.stride, self.padding, self.dilation)

    def gemms(self) -> list[str]:
        return ["weight"] * self.is_gemm

    def gemm_inputs(self) -> dict[str, Tensor]:
        x = self.apply_affine(standardized(self.input, self.epsilon))
        return {"weight": ACTIVATIONS[self.input_activation](x, self.input_parameters)}

    def takes_bytes(self) -> bool:
        return bool(self.weight_qparams) and not (self.has_prologue or self.weight.shape[1] % 4)

    def reference(self) -> Tensor:
        x = self.gemm_inputs()["weight"]
        operands = int8.rounded(x, self.weight, self.weight_scale, self.weight_qparams)
        return convolve(*operands, self.bias, self.stride, self.padding, self.dilation, self.groups)

    def flops(self) -> int:
        x, weight = map(list, (self.input, self.weight))
        sides = window_size(x[2:], weight[2:], self.stride, self.padding, self.dilation)
        return 2 * math.prod([x[0], *sides, *weight])

    def algorithm(self) -> int:
        if self.weight_qparams:
            return WINOGRAD_2D if self.int16 else DIRECT
        costs = self.costs()
        return min(costs, key=costs.__getitem__)

    def costs(self, rate: float = 1) -> dict[int, float]:
        """Of each algorithm that it may use, by a count of FMAs, transforms and weights.

        `rate` is the GEMM's, over float32's.
        """
        batch, outputs, height, width = self.shape()
        groups = packing.merged_groups(outputs, self.groups)
        channels, vectors = self.input.shape[1] // groups, -(-outputs // groups // VECTOR)
        transformed, (rows, columns) = -(-channels // VECTOR), self.weight.shape[2:]
        down, across = map(_cells, (height, width), self.dilation)
        # Direct kernels skip the kernel rows that lie in the padding.
        inside = max(1 / rows, 1 - self.padding[0] * (rows + 1) / (2 * rows * height))

        def cost(cells: int, matrices: int, transforms: int, share: float = 1) -> float:
            weights = matrices * channels * vectors
            streamed = _STREAMING_COST * (weights * groups > _CACHED_VECTORS)
            return (
                weights * max(batch * cells * share, streamed) / rate + batch * cells * transforms
            )

        costs = {DIRECT: cost(height * width, rows * columns, rows * columns * transformed, inside)}
        if self.bf16 or not self.winograd or tuple(self.stride) != (1, 1):
            return costs
        each = 6 * _TRANSFORM_COST
        if columns == 3:
            costs[WINOGRAD_ACROSS] = cost(
                height * across, 6 * rows, each * (rows * transformed + vectors), inside
            )
        elif (rows, columns) == (3, 1):
            costs[WINOGRAD_DOWN] = cost(down * width, 6, each * (transformed + vectors))
        if (rows, columns, groups) == (3, 3, 1):
            costs[WINOGRAD_2D] = cost(
                down * across, 36, 36 * _TRANSFORM_2D_COST * (transformed + vectors)
            )
        return costs

    def launch(self, output: Tensor) -> None:
        if self.epsilon >= 0:
            x = native.keep(torch.empty_like(self.input, memory_format=torch.channels_last))
            ones, zeros = x.new_ones(x.shape[1]), x.new_zeros(x.shape[1])
            LayerNorm(input=self.input, weight=ones, bias=zeros, epsilon=self.epsilon).launch(x)
            replace(self, input=x, epsilon=-1.0).launch(output)
            return
        if not self.is_gemm:
            kept = InvertedResidual.__dataclass_fields__.keys() & vars(self)
            shared = {name: getattr(self, name) for name in kept}
            InvertedResidual(depthwise=self.weight, depthwise_bias=self.bias, **shared).launch(
                output
            )
            return
        if self.int16 and self.input.dtype != torch.uint8:
            x = torch.empty_like(self.input, dtype=torch.uint8, memory_format=torch.channels_last)
            Affine(input=self.input, output_qparams=self.weight_qparams).launch(native.keep(x))
            replace(self, input=x).launch(output)
            return
        x, algorithm = (by_pixel if self.int16 else gemm_operand)(self.input), self.algorithm()
        weights = packing.once(
            packing.matrix, self.weight, self.bias, self.bf16, algorithm, self.groups,
            self.weight_scale, tuple(self.weight_qparams),
        )  # fmt: skip
        residual = None if self.residual is None else by_pixel(self.residual)
        if self.is_pointwise and not self.has_prologue:
            x, output, residual = _as_one_entry(x, output, residual)
        window = self.weight.shape[2:], self.stride, self.padding, self.dilation
        sizes = geometry(x.shape, output.shape, *window, groups=weights.groups)
        activation = activations.struct(self.input_activation, self.input_parameters, x.shape[1])
        matrix = weights.struct(self.input.dtype == torch.uint8)
        layer = sizes, native.view(x), matrix, algorithm, self.affine(x.shape), activation
        kernel = "conv2d_winograd" if algorithm == WINOGRAD_2D else "conv2d"
        native.run_on_cpu(kernel, (), layer, self.epilogue(output, residual))

    def describe(self) -> list[str]:
        kind = "depthwise" if self.is_depthwise else "grouped" * (self.groups > 1)
        algorithm = _ALGORITHMS[self.algorithm()] if self.is_gemm else ""
        precision = "int16" if self.int16 else "int8" * bool(self.weight_qparams)
        window = "{}×{}".format(*self.weight.shape[2:])
        layer = " ".join(filter(None, [window, kind, algorithm, precision]))
        prologue = "LayerNorm" * (self.epsilon >= 0), *self.describe_affine(), self.input_activation
        return [*prologue, layer, *super().describe()]


def _as_one_entry(*maps: Tensor | None) -> tuple[Any, ...]:
    """Stacks the entries' rows where strides allow, so that small entries fill a tile together."""
    given = [each for each in maps if each is not None]
    batch, _, height, width = given[0].shape
    if not 1 < batch < 2**20 // (height * width) or any(
        height > 1 and each.stride(0) != height * each.stride(2) for each in given
    ):
        return maps
    return tuple(x if x is None else x.transpose(0, 1).flatten(1, 2)[None] for x in maps)


conv2d = FusedOp("conv2d", Conv2d, triton="triton_backend:conv2d")
