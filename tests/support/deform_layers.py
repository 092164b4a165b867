"""DPE and DMLP as whole layers to test, with an oracle made of torch's and torchvision's layers."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from support.deform import Conv
from support.fused import ACTIVATIONS


@dataclass(frozen=True)
class Layer:
    channels: int
    outputs: int
    size: tuple
    side: int = 3
    stride: int = 1
    mlp: bool = False
    batch: int = 1
    bias: bool = True
    wrap: bool = False
    residual: bool = False
    activation: str = ""
    final_activation: str = ""
    spread: float = 2  # the offsets' standard deviation in pixels, before they are clamped

    @property
    def options(self):
        names = "stride", "wrap", "activation", "final_activation"
        return {name: getattr(self, name) for name in names}

    @property
    def out_shape(self):
        sides = ((n + self.side // 2 * 2 - self.side) // self.stride + 1 for n in self.size)
        return self.batch, self.outputs, *sides

    def offset_limit(self, size):
        return (max if self.mlp else min)(size) // 4

    def operands(self, dtype=torch.float32):
        generator = torch.Generator().manual_seed(0)

        def normal(*shape):
            return torch.randn(shape, generator=generator)

        window = self.channels, self.side, self.side
        predicted = 3 * (self.channels if self.mlp else self.side**2)
        scale = 1 / (self.side * self.channels**0.5)
        drawn = {
            "input": normal(self.batch, self.channels, *self.size),
            "weight": scale * normal(self.outputs, *window[: 1 if self.mlp else 3]),
            "predictor": self.spread * scale * normal(predicted, *window),
        }
        if self.mlp:
            drawn["depthwise"] = normal(self.channels, 1, 3, 3) / 3
        if self.bias:
            drawn |= {"bias": normal(self.outputs), "predictor_bias": normal(predicted) / 4}
        if self.residual:
            drawn["residual"] = normal(*self.out_shape)
        for prefix in ("", "final_"):
            if draw := ACTIVATIONS[getattr(self, f"{prefix}activation")][0]:
                drawn[f"{prefix}parameters"] = draw(self.outputs)
        return {name: each.to(dtype) for name, each in drawn.items()}

    def _convolve(self, x, weight, bias=None, **options):
        half, width = weight.shape[-1] // 2, x.shape[3]
        if self.wrap:
            x = x[..., torch.arange(-half, width + half) % width]
        return F.conv2d(x, weight, bias, padding=(half, 0 if self.wrap else half), **options)

    def oracle(self, operands):
        get = {name: each.cpu().double() for name, each in operands.items()}.get
        x = source = get("input")
        if self.mlp:
            source = self._convolve(x, get("depthwise"), groups=self.channels)
        predicted = self._convolve(
            source, get("predictor"), get("predictor_bias"), stride=self.stride
        )
        slots, limit = predicted.shape[1] // 3, self.offset_limit(x.shape[2:])
        conv = Conv(stride=(self.stride,) * 2, padding=(self.side // 2,) * 2, wrap=self.wrap)
        result = conv.oracle(
            x,
            predicted[:, : 2 * slots].clamp(-limit, limit),
            get("weight").reshape(self.outputs, self.channels, self.side, self.side),
            get("bias"),
            2 * predicted[:, 2 * slots :].sigmoid(),
        )
        result = ACTIVATIONS[self.activation][1](result, get("parameters")) + get("residual", 0)
        return ACTIVATIONS[self.final_activation][1](result, get("final_parameters"))


def dmlp(channels, outputs, size, **others):
    return Layer(channels, outputs, size, side=1, mlp=True, **others)
