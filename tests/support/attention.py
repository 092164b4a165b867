"""Attention to test. The oracles follow the papers' matrices, or use torch's own attention."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import pano_kernels as pk
from support.case import Case


def _rows(x):
    return x.flatten(2).mT


@dataclass(frozen=True)
class Position(Case):
    depth: int = 6
    channels: int = 20
    size: tuple = (5, 7)
    key_size: tuple = (3, 6)
    heads: int = 1
    scale: float = 1.0
    batch: int = 2

    op = "position_attention"

    def draw(self, normal):
        return {
            "query": normal(self.batch, self.heads * self.depth, *self.size) / self.depth**0.5,
            "key": normal(self.batch, self.heads * self.depth, *self.key_size),
            "value": normal(self.batch, self.heads * self.channels, *self.key_size),
        }

    def ours(self, **operands):
        return pk.position_attention(**operands, heads=self.heads, scale=self.scale)

    def oracle(self, query, key, value):
        split = (
            _rows(each).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for each in (query, key, value)
        )
        output = F.scaled_dot_product_attention(*split, scale=self.scale)
        return output.mT.flatten(1, 2).unflatten(2, self.size)


@dataclass(frozen=True)
class Fast(Position):
    averaged: bool = False

    op = "fast_attention"

    def ours(self, **operands):
        return pk.fast_attention(**operands, averaged=self.averaged)

    def oracle(self, query, key, value):
        queries, keys = (
            _rows(each) / _rows(each).norm(dim=2, keepdim=True).clamp(min=1e-12)
            for each in (query, key)
        )
        weights = queries @ keys.mT / (keys.shape[1] if self.averaged else 1)
        return (weights @ _rows(value)).mT.unflatten(2, self.size)


@dataclass(frozen=True)
class Channel(Case):
    channels: int = 20
    size: tuple = (5, 7)
    batch: int = 2

    op = "channel_attention"

    def draw(self, normal):
        """Small enough that the softmax spreads over many channels."""
        return {
            "x": normal(self.batch, self.channels, *self.size)
            / (self.size[0] * self.size[1]) ** 0.25
        }

    def ours(self, x):
        return pk.channel_attention(x)

    def oracle(self, x):
        gram = torch.einsum("bihw,bjhw->bij", x, x)
        weights = (gram.amax(2, keepdim=True) - gram).softmax(2)
        return torch.einsum("bij,bjhw->bihw", weights, x)
