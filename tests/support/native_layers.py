"""The layers that only the C API and the plugins run: small cases, with torch's layers as oracles.

Operands have the names of the plugins' inputs and attributes.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from support.deform import Conv
from support.deform_layers import ACTIVATIONS


@dataclass(frozen=True, kw_only=True)
class NativeLayer:
    size: tuple = (5, 7)
    batch: int = 1
    bias: bool = True
    residual: bool = False
    activation: str = ""
    final_activation: str = ""

    def activations(self):
        """The name and the channels of each, by its prefix."""
        return {
            "": (self.activation, self.outputs),
            "final_": (self.final_activation, self.outputs),
        }

    def operands(self):
        generator = torch.Generator().manual_seed(0)

        def normal(*shape):
            return torch.randn(shape, generator=generator)

        drawn = {
            name: each
            for name, each in self.draw(normal).items()
            if self.bias or not name.endswith("bias")
        }
        for prefix, (name, channels) in self.activations().items():
            if draw := ACTIVATIONS[name][0]:
                drawn[f"{prefix}parameters"] = draw(channels)
        if self.residual:
            drawn["residual"] = normal(*self.oracle(drawn).shape)
        return drawn

    def activate(self, prefix, x, get):
        return ACTIVATIONS[self.activations()[prefix][0]][1](x, get(f"{prefix}parameters"))

    def oracle(self, operands):
        get = {name: each.double() for name, each in operands.items()}.get
        return self.activate(
            "final_", self.activate("", self.core(get), get) + get("residual", 0), get
        )


def _pointwise(x, weight, bias):
    return F.conv2d(x, weight[..., None, None], bias)


def _normalized(x, epsilon, weight=None, bias=None):
    return F.layer_norm(x.movedim(1, 3), x.shape[1:2], weight, bias, epsilon).movedim(3, 1)


@dataclass(frozen=True)
class DeformConv(NativeLayer):
    conv: Conv

    op = "PanoDeformConv"

    @property
    def outputs(self):
        return self.conv.outputs

    def options(self):
        conv = self.conv
        names = "channels", "stride", "padding", "dilation", "groups", "offset_groups", "wrap"
        own = {"out_channels": conv.outputs, "kernel_size": conv.kernel, "has_mask": conv.mask}
        return own | {name: getattr(conv, name) for name in names}

    def draw(self, normal):
        drawn = self.conv.draw(normal)
        return drawn | {"weight": drawn["weight"].permute(0, 2, 3, 1).contiguous()}

    def core(self, get):
        weight = get("weight").permute(0, 3, 1, 2)
        return self.conv.oracle(get("input"), get("offset"), weight, get("bias"), get("mask"))


@dataclass(frozen=True)
class Attention(NativeLayer):
    depth: int
    outputs: int
    keys: tuple
    heads: int = 1
    channels: int = 0  # of an input that is projected to the queries
    scale: float = 0.3
    key_first: int = 0
    value_first: int = 0

    op = "PanoAttention"

    def options(self):
        names = "heads", "depth", "scale", "key_first", "value_first"
        return {"out_channels": self.outputs} | {name: getattr(self, name) for name in names}

    def draw(self, normal):
        drawn = {
            "input": normal(self.batch, self.channels or self.depth, *self.size),
            "key": normal(self.batch, self.key_first + self.depth, *self.keys),
            "value": normal(self.batch, self.value_first + self.outputs, *self.keys),
        }
        if self.channels:
            drawn["query"] = normal(self.depth, self.channels) / self.channels**0.5
            drawn["query_bias"] = normal(self.depth)
        return drawn

    def core(self, get):
        x = get("input")
        query = _pointwise(x, get("query"), get("query_bias")) if self.channels else x
        maps = query, get("key")[:, self.key_first :], get("value")[:, self.value_first :]
        tokens = (each.flatten(2).unflatten(1, (self.heads, -1)).mT for each in maps)
        attended = F.scaled_dot_product_attention(*tokens, scale=self.scale)
        return attended.mT.reshape(self.batch, self.outputs, *self.size)


@dataclass(frozen=True)
class FeedForward(NativeLayer):
    channels: int
    hidden: int
    outputs: int
    epsilon: float = 1e-2
    expand_activation: str = ""
    depthwise_activation: str = "gelu"

    op = "PanoFeedForward"

    def options(self):
        sizes = self.channels, self.hidden, self.outputs, self.epsilon
        return dict(zip(("channels", "hidden_channels", "out_channels", "epsilon"), sizes))

    def activations(self):
        return super().activations() | {
            "expand_": (self.expand_activation, self.hidden),
            "depthwise_": (self.depthwise_activation, self.hidden),
        }

    def draw(self, normal):
        return {
            "input": 1 + 2 * normal(self.batch, self.channels, *self.size),
            "expand": normal(self.hidden, self.channels) / self.channels**0.5,
            "expand_bias": normal(self.hidden),
            "depthwise": normal(self.hidden, 1, 3, 3) / 3,
            "depthwise_bias": normal(self.hidden),
            "project": normal(self.outputs, self.hidden) / self.hidden**0.5,
            "project_bias": normal(self.outputs),
        }

    def core(self, get):
        x = get("input") if self.epsilon < 0 else _normalized(get("input"), self.epsilon)
        x = self.activate("expand_", _pointwise(x, get("expand"), get("expand_bias")), get)
        x = F.conv2d(x, get("depthwise"), get("depthwise_bias"), padding=1, groups=self.hidden)
        return _pointwise(self.activate("depthwise_", x, get), get("project"), get("project_bias"))


@dataclass(frozen=True)
class LayerNorm(NativeLayer):
    outputs: int
    epsilon: float = 1e-2
    mean: float = 0

    op = "PanoLayerNorm"

    def options(self):
        return {"channels": self.outputs, "epsilon": self.epsilon}

    def draw(self, normal):
        x = self.mean + normal(self.batch, self.outputs, *self.size)
        weights = {"weight": normal(self.outputs), "bias": normal(self.outputs)}
        return {"input": x} | (weights if self.bias else {})

    def core(self, get):
        return _normalized(get("input"), self.epsilon, get("weight"), get("bias"))
