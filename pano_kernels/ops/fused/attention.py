"""`position_attention` for inference: nothing is kept for a backward pass, and it has bfloat16."""

import math
from dataclasses import dataclass

from torch import Tensor

from pano_kernels.ops._core import native
from pano_kernels.ops.attention import cpu_backend, reference
from pano_kernels.ops.fused import packing
from pano_kernels.ops.fused.definition import (
    FusedOp,
    Layer,
    Shape,
    by_pixel,
    require_shape,
)


@dataclass(kw_only=True)
class Attention(Layer):
    """The input is the query."""

    key: Tensor
    value: Tensor
    heads: int = 1
    scale: float = 1.0
    bf16: bool = False

    def shape(self) -> Shape:
        batch, depth, *sides = self.input.shape
        if self.value.dim() != 4 or not math.prod(self.value.shape[1:]):
            raise ValueError(f"value must be [B, C, h, w], got {list(self.value.shape)}")
        channels, *keys = self.value.shape[1:]
        require_shape("key", self.key, [batch, depth, *keys])
        require_shape("value", self.value, [batch, channels, *keys])
        if self.heads < 1 or depth % self.heads or channels % self.heads:
            raise ValueError(f"heads must divide {depth} and {channels} channels, got {self.heads}")
        return batch, channels, *sides

    def reference(self) -> Tensor:
        return reference.position_attention(
            self.input, self.key, self.value, self.heads, self.scale
        )

    def flops(self) -> int:
        query, value = map(list, (self.input, self.value))
        return 2 * math.prod([query[0], *query[2:], *value[2:], query[1] + value[1]])

    def launch(self, output: Tensor) -> None:
        maps = [by_pixel(each, even_rows=True) for each in (self.input, self.key, self.value)]
        # Two depths of a head share a word.
        bf16 = packing.check_bfloat16(self.bf16) and self.input.shape[1] % (2 * self.heads) == 0
        sizes = cpu_backend.attention_sizes(self.input, self.value, self.heads, self.scale, bf16)
        views = native.views(*(each.view(*each.shape[:2], -1) for each in (*maps, output)))
        native.run_on_cpu("position_forward", (), sizes, views, 0)


attention = FusedOp("attention", Attention)
