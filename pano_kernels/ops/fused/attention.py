"""`position_attention` for inference, which may have a bias, and GEMMs in bfloat16 or int16."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import native
from pano_kernels.ops.attention import cpu_backend
from pano_kernels.ops.attention.functional import position_op
from pano_kernels.ops.fused import packing
from pano_kernels.ops.fused.definition import (
    FusedOp,
    Layer,
    Shape,
    by_pixel,
    require_shape,
)


def _by_key(bias: Tensor) -> Tensor:
    return packing.padded(bias.mT / math.log(2))


@dataclass(kw_only=True)
class Attention(Layer):
    """The input is the query. `bias` broadcasts to the scores, [B, heads, queries, keys]."""

    key: Tensor
    value: Tensor
    bias: Tensor | None = None
    heads: int = 1
    scale: float = 1.0
    bf16: bool = False
    int16: bool = False  # Each block of an operand is scaled by its own largest value.

    def shape(self) -> Shape:
        batch, depth, *sides = self.input.shape
        if self.value.dim() != 4 or not math.prod(self.value.shape[1:]):
            raise ValueError(f"value must be [B, C, h, w], got {list(self.value.shape)}")
        channels, *keys = self.value.shape[1:]
        require_shape("key", self.key, [batch, depth, *keys])
        require_shape("value", self.value, [batch, channels, *keys])
        if self.heads < 1 or depth % self.heads or channels % self.heads:
            raise ValueError(f"heads must divide {depth} and {channels} channels, got {self.heads}")
        scores = batch, self.heads, math.prod(sides), math.prod(keys)
        if self.bias is not None and (
            self.bias.shape[2:] != scores[2:]
            or any(own not in (1, side) for own, side in zip(self.bias.shape, scores))
        ):
            raise ValueError(f"bias must broadcast to {list(scores)}, got {list(self.bias.shape)}")
        if self.int16 and (self.bf16 or self.bias is not None):
            raise ValueError("int16 takes no bias, and is not bfloat16")
        return batch, channels, *sides

    @property
    def _fills_words(self) -> bool:
        """Two depths of a head share a word."""
        return self.input.shape[1] % (2 * self.heads) == 0

    def describe(self) -> list[str]:
        return ["int16" * (self.int16 and self._fills_words)]

    def reference(self) -> Tensor:
        if self.bias is not None:
            query, key, value = (
                x.flatten(2).unflatten(1, (self.heads, -1)).mT
                for x in (self.input, self.key, self.value)
            )
            return F.scaled_dot_product_attention(
                query, key, value, self.bias, scale=self.scale
            ).mT.reshape(self.shape())
        return position_op(self.input, self.key, self.value, self.heads, self.scale)

    def flops(self) -> int:
        query, value = map(list, (self.input, self.value))
        return 2 * math.prod([query[0], *query[2:], *value[2:], query[1] + value[1]])

    def launch(self, output: Tensor) -> None:
        maps = [by_pixel(each, even_rows=True) for each in (self.input, self.key, self.value)]
        kind = packing.int16_operands() if self.int16 else packing.FLOATS
        kind = packing.BF16 if packing.check_bfloat16(self.bf16) else kind
        kind = kind if self._fills_words else packing.FLOATS
        sizes = cpu_backend.attention_sizes(self.input, self.value, self.heads, self.scale, kind)
        views = native.views(*(each.view(*each.shape[:2], -1) for each in (*maps, output)))
        bias = (
            None
            if self.bias is None
            else packing.once(_by_key, self.bias).expand(len(output), self.heads, -1, -1)
        )
        native.run_on_cpu("position_forward", (), sizes, views, native.view(bias), 0)


attention = FusedOp("attention", Attention, triton="triton_backend:attention")
