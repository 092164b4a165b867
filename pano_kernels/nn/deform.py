"""Deformable layers. With `wrap=True`, each joins the left and right edges."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pano_kernels.ops import fused
from pano_kernels.ops._core import tensors
from pano_kernels.ops._core.tensors import IntPair, as_pair
from pano_kernels.ops._core.tracing import fx_leaf
from pano_kernels.ops.deform import deform_conv2d, deform_mlp, geometry
from pano_kernels.ops.fused import cpu_backend as kernels
from pano_kernels.ops.fused import packing


class DeformConv2d(nn.Module):
    """A drop-in for `torchvision.ops.DeformConv2d`, with the same state dict."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair = 1,
        padding: IntPair = 0,
        dilation: IntPair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        wrap: bool = False,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: groups must divide in_channels ({in_channels}) "
                f"and out_channels ({out_channels}), got {groups}"
            )
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = as_pair(name, "kernel_size", kernel_size)
        self.stride = as_pair(name, "stride", stride)
        self.padding = as_pair(name, "padding", padding)
        self.dilation = as_pair(name, "dilation", dilation)
        self.groups, self.wrap = groups, wrap
        self.weight = nn.Parameter(
            torch.empty(out_channels, in_channels // groups, *self.kernel_size)
        )
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `nn.Conv2d` does."""
        bound = math.prod(self.weight.shape[1:]) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        window = self.stride, self.padding, self.dilation
        return deform_conv2d(input, offset, self.weight, self.bias, *window, mask, wrap=self.wrap)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "groups", "wrap"
        options = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {options}, bias={self.bias is not None}"


class _ZeroedConv2d(nn.Conv2d):
    """Starts at 0 in whatever order a model's parts are reset."""

    def reset_parameters(self) -> None:
        super().reset_parameters()  # It draws as a plain one does, so a seed keeps its meaning.
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


@fx_leaf
def _wrapped(x: Tensor, columns: int) -> Tensor:
    """Extend both sides across the seam, more than once round if the map is that narrow."""
    turns = x.repeat(1, 1, 1, columns // x.shape[3] + 1) if columns > x.shape[3] else x
    return torch.cat([turns[..., turns.shape[3] - columns :], x, turns[..., :columns]], 3)


@fx_leaf
def _quarter_side(x: Tensor, longer: bool) -> Any:
    return (torch.sym_max if longer else torch.sym_min)(x.shape[2], x.shape[3]) // 4


@fx_leaf
def _sampled(x: Tensor, offset: Tensor, mask: Tensor, wrap: bool) -> Tensor:
    """What DMLP's linear layer reads."""
    identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    return deform_mlp(x, offset, identity, None, mask, wrap=wrap)


def _is_bare_linear(layer: nn.Module) -> bool:
    """Whether its weight and bias are all there is to a call. Pruning, for one, adds a hook."""
    return (
        type(layer) is nn.Linear
        and "forward" not in vars(layer)
        and not (layer._forward_pre_hooks or layer._forward_hooks)
        and not (layer._backward_pre_hooks or layer._backward_hooks)
    )


def _moves(predicted: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """The offsets and mask in a predictor's output, of which the first two thirds are offsets."""
    offset, gate = predicted.split([2 * predicted.shape[1] // 3, predicted.shape[1] // 3], 1)
    return offset.clamp(-limit, limit), 2 * gate.sigmoid()


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (nn.Parameter, Tensor) and tensor.is_cpu and tensor.dtype == torch.float32
    )


class PredictingLayer(nn.Module):
    """A layer that predicts its own offsets. Without gradients, a CPU does it all in one kernel."""

    _as_built: list[object] | None = None

    def _structure(self) -> list[object]:
        """All that decides what the parts do, their weights' values aside."""
        return [
            (
                type(part),
                part.extra_repr(),
                len(part._forward_hooks) + len(part._forward_pre_hooks),
                [each if each is None else each.shape for each in part._parameters.values()],
            )
            for child in self.children()
            for part in child.modules()
        ]

    def unfused(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def packed_predictor(self, dtype: torch.dtype = torch.float32) -> kernels.Predictor:
        raise NotImplementedError

    def _product(self) -> tuple[Tensor, Tensor | None, kernels.Window, bool]:
        """The weight, the bias, their window, and whether it wraps."""
        raise NotImplementedError

    def _limit(self, x: Tensor) -> int:
        raise NotImplementedError

    def fused_shape(self, x: Tensor) -> Sequence[int] | None:
        """Of the result, if the one kernel can give it: no part was changed, wrapped or hooked."""
        if self._structure() != self._as_built or not all(map(_is_plain, self.parameters())):
            return None
        weight, _, window, _ = self._product()
        shape = x.shape[0], weight.shape[0], *window.output_size(x)
        fits = x.shape[1] == weight.shape[1] and x.shape[2] * (x.shape[3] + 2) < geometry.MAX_SIDE
        return shape if fits else None

    def fill(self, ending: kernels.Ending, predictor: kernels.Predictor, x: Tensor) -> None:
        kernels.deform_layer(x, predictor, self._limit(x), *self._product(), ending)

    def forward(self, x: Tensor) -> Tensor:
        if not fused.takes(x) or (shape := self.fused_shape(x)) is None:
            return self.unfused(x)
        ending = kernels.Ending(tensors.empty_like(x, tuple(shape)))
        self.fill(ending, self.packed_predictor(), kernels.by_pixel(x))
        return ending.output


class DeformablePatchEmbed(PredictingLayer):
    """Trans4PASS's DPE: a convolution that predicts its own offsets and mask.

    It pads by half the kernel, and starts as a plain convolution. Offsets reach at most a quarter
    of the input's shorter side.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        stride: int = 1,
        *,
        wrap: bool = False,
    ) -> None:
        super().__init__()
        padding = kernel_size // 2
        self.conv = DeformConv2d(in_channels, out_channels, kernel_size, stride, padding, wrap=wrap)
        self.predictor = _ZeroedConv2d(
            in_channels, 3 * kernel_size**2, kernel_size, stride, (padding, 0 if wrap else padding)
        )
        self._as_built = self._structure()

    def unfused(self, x: Tensor) -> Tensor:
        predicted = self.predictor(_wrapped(x, self.conv.padding[1]) if self.conv.wrap else x)
        return self.conv(x, *_moves(predicted, self._limit(x)))

    def packed_predictor(self, dtype: torch.dtype = torch.float32) -> kernels.Predictor:
        layer = packing.layer(self.predictor.weight, self.predictor.bias, dtype)
        return kernels.Predictor(None, layer)

    def _product(self) -> tuple[Tensor, Tensor | None, kernels.Window, bool]:
        conv = self.conv
        window = kernels.Window(conv.kernel_size, conv.stride, conv.padding)
        return conv.weight, conv.bias, window, conv.wrap

    def _limit(self, x: Tensor) -> int:
        return _quarter_side(x, False)


class DeformableMLP(PredictingLayer):
    """Trans4PASS's DMLP: a linear layer that reads each channel at its own predicted offset.

    [B, C, H, W] in and out. Offsets reach at most a quarter of the input's longer side.
    """

    def __init__(self, in_channels: int, out_channels: int, *, wrap: bool = False) -> None:
        super().__init__()
        self.wrap = wrap
        self.linear = nn.Linear(in_channels, out_channels)
        self.predictor = nn.Sequential(
            nn.Conv2d(
                in_channels,
                in_channels,
                3,
                1,
                (1, 0 if wrap else 1),
                groups=in_channels,
                bias=False,
            ),
            nn.Conv2d(in_channels, 3 * in_channels, 1, bias=False),
        )
        self._as_built = self._structure()

    def unfused(self, x: Tensor) -> Tensor:
        predicted = self.predictor(_wrapped(x, 1) if self.wrap else x)
        offset, mask = _moves(predicted, self._limit(x))
        if not _is_bare_linear(self.linear):
            return self.linear(_sampled(x, offset, mask, self.wrap).movedim(1, 3)).movedim(3, 1)
        return deform_mlp(x, offset, self.linear.weight, self.linear.bias, mask, wrap=self.wrap)

    def packed_predictor(self, dtype: torch.dtype = torch.float32) -> kernels.Predictor:
        depthwise, mix = ((each.weight, each.bias) for each in self.predictor)
        return kernels.Predictor(packing.depthwise(*depthwise), packing.layer(*mix, dtype))  # type: ignore[arg-type]

    def _product(self) -> tuple[Tensor, Tensor | None, kernels.Window, bool]:
        return self.linear.weight, self.linear.bias, kernels.Window(), self.wrap

    def _limit(self, x: Tensor) -> int:
        return _quarter_side(x, True)
