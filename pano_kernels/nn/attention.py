"""Attention layers, [B, C, H, W] in and out. Each adds its result to its input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pano_kernels.nn.units import conv_bn_act
from pano_kernels.ops import attention


class _Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(1))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.gamma)


class PositionAttention(_Gated):
    """DANet's position attention. It starts as the identity, since `gamma` starts at 0."""

    def __init__(self, channels: int, key_channels: int | None = None) -> None:
        """`key_channels` is an eighth of `channels` unless given."""
        super().__init__()
        key_channels = key_channels or max(1, channels // 8)
        self.query = nn.Conv2d(channels, key_channels, 1)
        self.key = nn.Conv2d(channels, key_channels, 1)
        self.value = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.gamma * attention.position_attention(
            self.query(x), self.key(x), self.value(x)
        )

    def attention_map(self, x: Tensor, pixels_yx: Sequence[tuple[int, int]]) -> Tensor:
        """The chosen pixels' attention weights: [B, len(pixels_yx), H, W], each summing to 1."""
        return attention.position_attention_map(self.query(x), self.key(x), pixels_yx)[:, 0]


class ChannelAttention(_Gated):
    """DANet's channel attention. It starts as the identity, since `gamma` starts at 0."""

    def forward(self, x: Tensor) -> Tensor:
        return x + self.gamma * attention.channel_attention(x)


class FastAttention(nn.Module):
    """FANet's fast attention, between its normalised 1×1 projections.

    As released it sums over all pixels, and so suits only the image size that it was trained on.
    `averaged` divides by their number, as the paper does.
    """

    def __init__(self, channels: int, key_channels: int = 32, *, averaged: bool = False) -> None:
        super().__init__()
        self.averaged = averaged
        self.query = conv_bn_act(channels, key_channels, 1)
        self.key = conv_bn_act(channels, key_channels, 1)
        self.value = conv_bn_act(channels, channels, 1, nn.LeakyReLU(inplace=True))
        self.output = conv_bn_act(channels, channels, 1, nn.LeakyReLU(inplace=True))

    def forward(self, x: Tensor) -> Tensor:
        operands = self.query(x), self.key(x), self.value(x)
        attended: Tensor = self.output(attention.fast_attention(*operands, averaged=self.averaged))
        return x + attended
