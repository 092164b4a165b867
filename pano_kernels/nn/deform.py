"""Deformable layers. With `wrap=True`, each joins the left and right edges."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pano_kernels.ops._core import backends
from pano_kernels.ops._core.tensors import IntPair, as_pair
from pano_kernels.ops._core.tracing import fx_leaf
from pano_kernels.ops.deform import deform_conv2d, deform_mlp
from pano_kernels.ops.fused.deform_layer import (
    deform_layer,
    fits,
    offset_and_mask,
    offset_limit,
    wrapped,
)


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


def _suits_the_fused_op(x: object, weights: Iterable[Tensor]) -> bool:
    """Whether its kernel would run, where nothing needs to see the layer's steps.

    A GPU's runs only in an optimized module, which checks it there and keeps its packed weights.
    Export's passes, too, take the layer whole.
    """
    return (
        not torch.compiler.is_dynamo_compiling()
        and isinstance(x, Tensor)
        and (
            backends.is_tracing()
            or (type(x) is Tensor and not torch._C._len_torch_dispatch_stack())
        )
        and not torch.is_grad_enabled()
        and (backends.is_tracing() or not backends.is_lowering())
        and (x.is_cpu or backends.is_tracing())
        and all((each.device, each.dtype) == (x.device, x.dtype) for each in weights)
        and x.dim() == 4
        and x.numel() > 0
        and fits(x)
        and backends.requested() in (backends.AUTO, "cpu")
        and deform_layer.backend_for(x.device, x.dtype) is not None
        and not torch.is_autocast_enabled(x.device.type)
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
                "forward" in vars(part),
                [each if each is None else each.shape for each in part._parameters.values()],
            )
            for child in self.children()
            for part in child.modules()
        ]

    def unfused(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _fused_arguments(self) -> dict[str, Any]:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        if _suits_the_fused_op(x, self.parameters()) and self._structure() == self._as_built:
            arguments = self._fused_arguments()
            if x.shape[1] == arguments["weight"].shape[1]:
                return deform_layer(*deform_layer.positional(input=x, **arguments))
        return self.unfused(x)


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
        predicted = self.predictor(wrapped(x, self.conv.padding[1]) if self.conv.wrap else x)
        return self.conv(x, *offset_and_mask(predicted, offset_limit(x, False)))

    def _fused_arguments(self) -> dict[str, Any]:
        conv, predictor = self.conv, self.predictor
        weights = {"weight": conv.weight, "predictor": predictor.weight}
        biases = {"bias": conv.bias, "predictor_bias": predictor.bias}
        return {**weights, **biases, "stride": conv.stride[0], "wrap": conv.wrap}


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
        predicted = self.predictor(wrapped(x, 1) if self.wrap else x)
        offset, mask = offset_and_mask(predicted, offset_limit(x, True))
        if not _is_bare_linear(self.linear):
            return self.linear(_sampled(x, offset, mask, self.wrap).movedim(1, 3)).movedim(3, 1)
        return deform_mlp(x, offset, self.linear.weight, self.linear.bias, mask, wrap=self.wrap)

    def _fused_arguments(self) -> dict[str, Any]:
        depthwise, predictor = (each.weight for each in self.predictor)
        linear = {"weight": self.linear.weight, "bias": self.linear.bias}
        return {**linear, "depthwise": depthwise, "predictor": predictor, "wrap": self.wrap}
