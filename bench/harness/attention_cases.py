"""The attention layers that are timed, and the work in each."""

import functools
from dataclasses import dataclass

import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import pano_kernels as pk
from harness import runtimes
from harness.case import Case, compiled, on_backend, plain
from pano_models.pipeline.op_bench import peers


class Attention(Case):
    def contenders(self):
        return {
            "ours": plain(self.ours),
            "eager": plain(self.trusted),
            "compiled": compiled(self.trusted, ("cpu",)),
            "onnxruntime": runtimes.onnx_runtime(runtimes.traced(self.trusted)),
            "openvino": runtimes.openvino(runtimes.traced(self.trusted)),
        }


@dataclass(frozen=True)
class Triple(Attention):
    depth: int
    channels: int
    size: tuple[int, int]
    reduction: int = 1
    heads: int = 1

    @property
    def key_size(self):
        return tuple(side // self.reduction for side in self.size)

    def draw(self, batch, normal):
        return {
            "query": normal(batch, self.heads * self.depth, *self.size) / self.depth**0.5,
            "key": normal(batch, self.heads * self.depth, *self.key_size),
            "value": normal(batch, self.heads * self.channels, *self.key_size),
        }


class Position(Triple):
    def flops(self, batch):
        pairs = self.size[0] * self.size[1] * self.key_size[0] * self.key_size[1]
        return 2 * batch * self.heads * pairs * (self.depth + self.channels)

    def contenders(self):
        contenders = super().contenders() | {
            "ours-cuda": on_backend("cuda", self.ours),
            "sdpa": plain(self.sdpa),
        }
        # Equal widths admit the CPU's fused kernel and FlashAttention; cuDNN takes wider values.
        if self.channels > self.depth:
            contenders["sdpa-heads"] = plain(functools.partial(self.sdpa, self.depth))
            for width in (128, 256):
                contenders[f"sdpa-{width}"] = plain(functools.partial(self.sdpa, width), ("cuda",))
        return contenders

    def ours(self, **operands):
        return pk.position_attention(**operands, heads=self.heads)

    def _tokens(self, x):
        return x.flatten(2).unflatten(1, (self.heads, -1))

    def trusted(self, query, key, value):
        weights = (self._tokens(query).transpose(2, 3) @ self._tokens(key)).softmax(-1)
        return (self._tokens(value) @ weights.transpose(2, 3)).reshape(len(query), -1, *self.size)

    def sdpa(self, width=None, *, query, key, value):
        """With the values cut into heads of `width`, which all repeat the same scores."""
        copies = max(1, self.channels // (width or self.channels))
        values = value.flatten(2).unflatten(1, (self.heads * copies, -1)).mT.contiguous()
        queries, keys = (
            self._tokens(each).mT.contiguous().repeat_interleave(copies, 1) for each in (query, key)
        )
        fastest_first = [
            SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION,
            SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH,
        ]  # fmt: skip
        with sdpa_kernel(fastest_first, set_priority=True):
            output = F.scaled_dot_product_attention(queries, keys, values, scale=1.0)
        return output.mT.flatten(1, 2).unflatten(2, self.size)


class Fast(Triple):
    def flops(self, batch):
        return 4 * batch * self.size[0] * self.size[1] * self.depth * self.channels

    def ours(self, **operands):
        return pk.fast_attention(**operands)

    def trusted(self, query, key, value):
        return peers.fast_attention(query, key, value)


@dataclass(frozen=True)
class Channel(Attention):
    channels: int
    size: tuple[int, int]

    def draw(self, batch, normal):
        return {
            "x": normal(batch, self.channels, *self.size) / (self.size[0] * self.size[1]) ** 0.25
        }

    def flops(self, batch):
        return 4 * batch * self.size[0] * self.size[1] * self.channels**2

    def ours(self, x):
        return pk.channel_attention(x)

    def trusted(self, x):
        return peers.channel_attention(x)


# DANet at strides 16 and 8, and FANet's finest modules, on a 400×2048 panorama.
TUNED = {
    "position3200": Position(64, 512, (25, 128)),
    "position12800": Position(64, 512, (50, 256)),
    "channel3200": Channel(512, (25, 128)),
    "channel12800": Channel(512, (50, 256)),
    "fast3200": Fast(32, 128, (25, 128)),
    "fast12800": Fast(32, 64, (50, 256)),
}
UNTUNED = {
    "position5673": Position(32, 256, (61, 93)),
    "encoder12800": Position(64, 64, (50, 256), reduction=4, heads=2),
    "channel5673": Channel(200, (61, 93)),
    "fast30351": Fast(24, 96, (151, 201)),
}
HUGE = {"position32768": Position(64, 512, (128, 256))}
