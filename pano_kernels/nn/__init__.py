"""Modules that hold parameters and call the ops."""

from pano_kernels.nn.attention import ChannelAttention, FastAttention, PositionAttention
from pano_kernels.nn.deform import DeformableMLP, DeformablePatchEmbed, DeformConv2d

__all__ = [
    "ChannelAttention",
    "DeformConv2d",
    "DeformableMLP",
    "DeformablePatchEmbed",
    "FastAttention",
    "PositionAttention",
]
