"""The Mix Transformer encoder of SegFormer and Trans4PASS.

It works on channels-last tensors throughout, so its linear layers are 1×1 convolutions.
"""

from collections import OrderedDict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pano_kernels as pk
from pano_models.networks.layers import depthwise, recomputed

HEADS = (1, 2, 5, 8)
REDUCTIONS = (8, 4, 2, 1)
SMALLEST_SIDE = 32  # leaves each stage one key
_DROP_PATH = 0.1


class Size(NamedTuple):
    widths: tuple[int, ...]
    depths: tuple[int, ...]


_WIDTHS = (64, 128, 320, 512)
SIZES = {
    "b0": Size((32, 64, 160, 256), (2, 2, 2, 2)),
    "b1": Size(_WIDTHS, (2, 2, 2, 2)),
    "b2": Size(_WIDTHS, (3, 4, 6, 3)),
    "b3": Size(_WIDTHS, (3, 4, 18, 3)),
    "b4": Size(_WIDTHS, (3, 8, 27, 3)),
    "b5": Size(_WIDTHS, (3, 6, 40, 3)),
}


class ChannelNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Linear(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1)


def initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d | pk.nn.DeformConv2d):
        fan_out = module.weight[:, 0].numel() // module.groups
        nn.init.normal_(
            module.weight, std=0.02 if isinstance(module, Linear) else (2 / fan_out) ** 0.5
        )
        if module.bias is not None:
            nn.init.zeros_(module.bias)


def attend_with_kernel(
    query: Tensor, key: Tensor, value: Tensor, heads: int, scale: float
) -> Tensor:
    return pk.position_attention(query, key, value, heads=heads, scale=scale)


def attend_with_sdpa(query: Tensor, key: Tensor, value: Tensor, heads: int, scale: float) -> Tensor:
    queries, keys, values = (
        each.flatten(2).unflatten(1, (heads, -1)).mT for each in (query, key, value)
    )
    attended = F.scaled_dot_product_attention(queries, keys, values, scale=scale)
    return attended.transpose(1, 2).flatten(2).mT.unflatten(2, query.shape[2:])


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int, scale: float) -> Tensor:
    # Keys and values are equally narrow here, which is what SDPA's GPU kernels are made for.
    chosen = attend_with_kernel if query.device.type == "cpu" else attend_with_sdpa
    return chosen(query, key, value, heads, scale)


class ReducedAttention(nn.Module):
    def __init__(self, width: int, heads: int, reduction: int) -> None:
        super().__init__()
        self.heads, self.scale = heads, (width // heads) ** -0.5
        self.query, self.key_value = Linear(width, width), Linear(width, 2 * width)
        self.reduce = nn.Sequential()
        if reduction > 1:
            self.reduce.extend([nn.Conv2d(width, width, reduction, reduction), ChannelNorm(width)])
        self.output = Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, (key, value) = self.query(x), self.key_value(self.reduce(x)).chunk(2, 1)
        return self.output(attend(query, key, value, self.heads, self.scale))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, reduction: int, drop: float, eps: float) -> None:
        super().__init__()
        self.drop = drop
        self.attention_norm = ChannelNorm(width, eps)
        self.attention = ReducedAttention(width, heads, reduction)
        self.mlp_norm = ChannelNorm(width, eps)
        self.mlp = nn.Sequential(
            OrderedDict(
                expand=Linear(width, 4 * width),
                depthwise=depthwise(4 * width),
                activation=nn.GELU(),
                project=Linear(4 * width, width),
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self._drop_path(recomputed(x, self.attention_norm, self.attention))
        return x + self._drop_path(recomputed(x, self.mlp_norm, self.mlp))

    def _drop_path(self, branch: Tensor) -> Tensor:
        if not (self.training and self.drop):
            return branch
        return branch * F.dropout(torch.ones_like(branch[:, :1, :1, :1]), self.drop)


class MixTransformer(nn.Module):
    """Gives the four stages' feature maps, at strides 4 to 32. `eps` is for their norms."""

    def __init__(self, size: Size, *, deformable_stem: bool, eps: float) -> None:
        super().__init__()
        self.size = size
        drops = (_DROP_PATH * i / (sum(size.depths) - 1) for i in range(sum(size.depths)))
        for index, (inputs, width, depth) in enumerate(zip((3, *size.widths), *size)):
            kernel, stride = (3, 2) if index else (7, 4)
            blocks = (
                Block(width, HEADS[index], REDUCTIONS[index], next(drops), eps)
                for _ in range(depth)
            )
            parts: OrderedDict[str, nn.Module] = OrderedDict(
                embed=nn.Conv2d(inputs, width, kernel, stride, kernel // 2),
                embed_norm=ChannelNorm(width),
                blocks=nn.Sequential(*blocks),
                norm=ChannelNorm(width, eps),
            )
            stage = nn.Sequential(parts).apply(initialise)
            if deformable_stem and index == 0:
                stage.embed = stem = pk.nn.DeformablePatchEmbed(inputs, width, kernel, stride)
                initialise(stem.conv)
            self.add_module(f"stage{index + 1}", stage)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [x := stage(x) for stage in self.children()]
