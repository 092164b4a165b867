"""DPE and DMLP as one op. Offsets and masks are predicted a tile at a time, in the cache."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import backends, native, tensors
from pano_kernels.ops._core.tracing import fx_leaf
from pano_kernels.ops.deform import cpu_backend, deform_conv2d, deform_mlp
from pano_kernels.ops.deform.geometry import MAX_SIDE
from pano_kernels.ops.fused import deform_lowering, int8, packing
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


@fx_leaf
def wrapped(x: Tensor, columns: int) -> Tensor:
    """Extend both sides across the seam, more than once round if the input is that narrow."""
    turns = x.repeat(1, 1, 1, columns // x.shape[3] + 1) if columns > x.shape[3] else x
    return torch.cat([turns[..., turns.shape[3] - columns :], x, turns[..., :columns]], 3)


@fx_leaf
def offset_limit(x: Tensor, longer: bool) -> Any:
    """A quarter of the longer or the shorter side."""
    return (torch.sym_max if longer else torch.sym_min)(x.shape[2], x.shape[3]) // 4


def offset_and_mask(predicted: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """From a predictor's output, of which the first two thirds are offsets."""
    offset, gate = predicted.split([2 * predicted.shape[1] // 3, predicted.shape[1] // 3], 1)
    return offset.clamp(-limit, limit), 2 * gate.sigmoid()


def fits(x: Tensor) -> bool:
    return x.shape[2] * (x.shape[3] + 2) < MAX_SIDE


@dataclass(kw_only=True)
class DeformLayer(WithEpilogue):
    """DPE or, with `depthwise` ahead of a 1×1 predictor and a weight [O, C], DMLP."""

    weight: Tensor
    bias: Tensor | None = None
    depthwise: Tensor | None = None
    predictor: Tensor
    predictor_bias: Tensor | None = None
    stride: int = 1
    wrap: bool = False
    bf16: bool = False
    keeps_format: bool = True  # Else the result is channels-last.
    weight_scale: Tensor | None = None
    weight_qparams: QParams = ()  # of the samples. The predictor gives coordinates, and stays wide.

    @property
    def has_packed_weights(self) -> bool:
        """Whether each chunk of its samples fills whole words of any type."""
        return self.depthwise is None and self.weight.shape[1] % 8 == 0

    def memory_format(self) -> torch.memory_format:
        keeps = self.keeps_format and not self.output_qparams
        return tensors.memory_format(self.input) if keeps else torch.channels_last

    def _window(self, side: int) -> tuple[Shape, Shape, Shape]:
        return [side] * 2, [self.stride] * 2, [side // 2] * 4

    def shape(self) -> Shape:
        (batch, channels, *sides), side = self.input.shape, self.predictor.shape[-1]
        if self.depthwise is None:
            require_shape("weight", self.weight, [len(self.weight), channels, side, side])
            require_shape("predictor", self.predictor, [3 * side**2, channels, side, side])
        else:
            require_shape("weight", self.weight, [len(self.weight), channels])
            require_shape("depthwise", self.depthwise, [channels, 1, 3, 3])
            require_shape("predictor", self.predictor, [3 * channels, channels, 1, 1])
        require_shape("bias", self.bias, self.weight.shape[:1])
        require_shape("predictor_bias", self.predictor_bias, self.predictor.shape[:1])
        int8.check_gemm("weight", self.weight_scale, self.weight_qparams, len(self.weight))
        if self.weight_qparams and not self.has_packed_weights:
            raise ValueError("int8 is for DPE with channels in multiples of 8")
        if not fits(self.input) or (self.depthwise is not None and self.stride != 1):
            raise ValueError("the input is too large, or DMLP has a stride")
        return batch, len(self.weight), *window_size(sides, *self._window(side))

    def gemms(self) -> list[str]:
        return ["weight"] * self.has_packed_weights

    def gemm_inputs(self) -> dict[str, Tensor]:
        """The samples, [B, C · taps, h, w], are what the identity's weights give."""
        identity = (
            torch.eye(self.weight[0].numel()).to(self.weight).view(-1, *self.weight.shape[1:])
        )
        plain = replace(self, weight=identity, bias=None, weight_scale=None, weight_qparams=())
        return {"weight": plain.reference()}

    def reference(self) -> Tensor:
        if self.weight_qparams:
            samples, weight = self.gemm_inputs()["weight"], self.weight.flatten(1)[..., None, None]
            operands = int8.rounded(samples, weight, self.weight_scale, self.weight_qparams)
            return F.conv2d(*operands, self.bias)
        x, is_mlp = self.input, self.depthwise is not None
        half = 1 if is_mlp else self.predictor.shape[-1] // 2
        source, padding = (wrapped(x, half), (half, 0)) if self.wrap else (x, (half, half))
        if self.depthwise is not None:
            source, padding = (
                F.conv2d(source, self.depthwise, None, 1, padding, 1, x.shape[1]),
                (0, 0),
            )
        limit, weights = offset_limit(x, is_mlp), (self.weight, self.bias)
        if backends.is_lowering() and not (is_mlp and self.predictor_bias is not None):
            sampler = deform_lowering.Sampler(x.shape[2], x.shape[3], limit, self.wrap)
            if is_mlp:
                return deform_lowering.dmlp(sampler, x, source, self.predictor, *weights)
            predictor = self.predictor, self.predictor_bias
            return deform_lowering.dpe(
                sampler, x, source, padding, self.stride, *predictor, *weights
            )
        predicted = F.conv2d(source, self.predictor, self.predictor_bias, self.stride, padding)
        offset, mask = offset_and_mask(predicted, limit)
        if is_mlp:
            return deform_mlp(x, offset, self.weight, self.bias, mask, wrap=self.wrap)
        return deform_conv2d(
            x, offset, self.weight, self.bias, self.stride, half, 1, mask, wrap=self.wrap
        )

    def flops(self) -> int:
        x, *weights = (
            list(each or [0]) for each in (self.input, self.weight, self.depthwise, self.predictor)
        )
        sides = window_size(x[2:], *self._window(weights[-1][-1]))
        return 2 * x[0] * math.prod(sides) * sum(map(math.prod, weights))

    def launch(self, output: Tensor) -> None:
        x, is_mlp = by_pixel(self.input), self.depthwise is not None
        window, groups = self._window(self.predictor.shape[-1]), x.shape[1] if is_mlp else 1
        weight = (
            self.weight
            if self.weight.is_contiguous()
            else packing.once(Tensor.contiguous, self.weight)
        )
        predictor = packing.once(packing.matrix, self.predictor, self.predictor_bias, self.bf16)
        packed = packing.NO_MATRIX
        if self.has_packed_weights and (self.bf16 or self.weight_qparams):
            precision = self.bf16, packing.DIRECT, 1, self.weight_scale, tuple(self.weight_qparams)
            packed = packing.once(packing.matrix, self.weight, self.bias, *precision).struct()
        native.run_on_cpu(
            "deform_layer",
            [output],
            geometry(x.shape, output.shape, *window, offset_groups=groups, wrap=self.wrap),
            native.views(x, None, weight, self.bias, None),
            (packing.depthwise(self.depthwise, None), predictor.struct(), offset_limit(x, is_mlp)),
            packed,
            self.epilogue(output),
            cpu_backend.WINDOW_BYTES,
        )

    def describe(self) -> list[str]:
        layer = "DPE" + " int8" * bool(self.weight_qparams) if self.depthwise is None else "DMLP"
        return [layer, *super().describe()]


deform_layer = FusedOp(
    "deform_layer",
    DeformLayer,
    triton="triton_backend:deform_layer",
    cuda="cuda_backend:deform_layer",
)
