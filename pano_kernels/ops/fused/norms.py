"""LayerNorm over channels, and the statistics of GroupNorm and InstanceNorm."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import native, tensors
from pano_kernels.ops.fused import packing
from pano_kernels.ops.fused.definition import (
    FusedOp,
    Layer,
    Shape,
    WithEpilogue,
    by_pixel,
    geometry,
    require_shape,
)


def _affine(weight: Tensor, bias: Tensor) -> tuple[native.View | None, ...]:
    return native.views(*(packing.once(packing.padded, each)[None] for each in (weight, bias)))


def standardized(x: Tensor, epsilon: float) -> Tensor:
    """After a LayerNorm without weights, unless `epsilon` is negative."""
    if epsilon < 0:
        return x
    return F.layer_norm(x.movedim(1, 3), x.shape[1:2], eps=epsilon).movedim(3, 1)


@dataclass(kw_only=True)
class LayerNorm(WithEpilogue):
    weight: Tensor
    bias: Tensor
    epsilon: float = 1e-5

    def shape(self) -> Shape:
        require_shape("weight", self.weight, self.input.shape[1:2])
        require_shape("bias", self.bias, self.input.shape[1:2])
        return self.input.shape

    def reference(self) -> Tensor:
        x = self.input.movedim(1, 3)
        return F.layer_norm(x, x.shape[3:], self.weight, self.bias, self.epsilon).movedim(3, 1)

    def launch(self, output: Tensor) -> None:
        x = by_pixel(self.input)
        rest = self.epsilon, _affine(self.weight, self.bias), self.epilogue(output)
        native.run_on_cpu("layer_norm", (), geometry(x.shape, x.shape), native.view(x), *rest)


@dataclass(kw_only=True)
class GroupNormAffine(Layer):
    """[B, C, 1, 2]: the scale and the shift that normalise the input, for another op to apply."""

    weight: Tensor
    bias: Tensor
    groups: int
    epsilon: float = 1e-5

    def shape(self) -> Shape:
        channels = self.input.shape[1]
        require_shape("weight", self.weight, [channels])
        require_shape("bias", self.bias, [channels])
        if self.groups < 1 or channels % self.groups:
            raise ValueError(f"groups must divide {channels} channels, got {self.groups}")
        return len(self.input), channels, 1, 2

    def dtype(self) -> torch.dtype:
        return tensors.compute_dtype(self.input.dtype)

    def reference(self) -> Tensor:
        grouped = self.input.unflatten(1, (self.groups, -1))
        variance, mean = torch.var_mean(grouped, (2, 3, 4), correction=0)
        scale = (variance + self.epsilon).rsqrt()[..., None] * self.weight.view(self.groups, -1)
        shift = self.bias.view(self.groups, -1) - mean[..., None] * scale
        return torch.stack([scale, shift], 3).flatten(1, 2)[:, :, None]

    def launch(self, output: Tensor) -> None:
        x = by_pixel(self.input)
        sizes = geometry(x.shape, output.shape, groups=self.groups)
        rest = self.epsilon, _affine(self.weight, self.bias), native.views(*output.split(1, 3))
        native.run_on_cpu("group_norm_affine", (), sizes, native.view(x), *rest)


layer_norm = FusedOp("layer_norm", LayerNorm, triton="triton_backend:layer_norm")
group_norm_affine = FusedOp(
    "group_norm_affine", GroupNormAffine, triton="triton_backend:group_norm_affine"
)
