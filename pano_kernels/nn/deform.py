"""Deformable layers. With `wrap=True`, each joins the left and right edges."""

import math

import torch
from torch import Tensor, nn

from pano_kernels.ops.deform import deform_conv2d, deform_mlp
from pano_kernels.ops.tensors import IntPair, as_pair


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


def _wrapped(x: Tensor, columns: int) -> Tensor:
    """Extend both sides across the seam, more than once round if the map is that narrow."""
    turns = x.repeat(1, 1, 1, columns // x.shape[3] + 1) if columns > x.shape[3] else x
    return torch.cat([turns[..., turns.shape[3] - columns :], x, turns[..., :columns]], 3)


def _moves(predicted: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """The offsets and mask in a predictor's output, of which the first two thirds are offsets."""
    offset, gate = predicted.split([2 * predicted.shape[1] // 3, predicted.shape[1] // 3], 1)
    return offset.clamp(-limit, limit), 2 * gate.sigmoid()


class DeformablePatchEmbed(nn.Module):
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
        self.predictor = nn.Conv2d(
            in_channels, 3 * kernel_size**2, kernel_size, stride, (padding, 0 if wrap else padding)
        )
        for parameter in self.predictor.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        predicted = self.predictor(_wrapped(x, self.conv.padding[1]) if self.conv.wrap else x)
        return self.conv(x, *_moves(predicted, min(x.shape[2], x.shape[3]) // 4))


class DeformableMLP(nn.Module):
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

    def forward(self, x: Tensor) -> Tensor:
        predicted = self.predictor(_wrapped(x, 1) if self.wrap else x)
        offset, mask = _moves(predicted, max(x.shape[2], x.shape[3]) // 4)
        return deform_mlp(x, offset, self.linear.weight, self.linear.bias, mask, wrap=self.wrap)
