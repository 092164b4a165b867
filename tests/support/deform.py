"""Deformable convolutions to test, and torchvision as their oracle."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import torchvision

import pano_kernels as pk
from support.case import Case


@dataclass(frozen=True)
class Conv(Case):
    channels: int = 6
    outputs: int = 5
    size: tuple = (6, 9)
    kernel: tuple = (3, 2)
    stride: tuple = (1, 1)
    padding: tuple = (1, 1)
    dilation: tuple = (1, 1)
    groups: int = 1
    offset_groups: int = 1
    batch: int = 2
    mask: bool = True
    bias: bool = True
    wrap: bool = False

    op = "deform_conv2d"

    @property
    def window(self):
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}

    def draw(self, normal):
        axes = zip(self.size, self.kernel, self.stride, self.padding, self.dilation)
        out_size = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
        samples = self.offset_groups * self.kernel[0] * self.kernel[1]
        operands = {
            "input": normal(self.batch, self.channels, *self.size),
            "offset": 2 * normal(self.batch, 2 * samples, *out_size),
            "weight": normal(self.outputs, self.channels // self.groups, *self.kernel),
        }
        if self.bias:
            operands["bias"] = normal(self.outputs)
        if self.mask:
            operands["mask"] = normal(self.batch, samples, *out_size)
        return operands

    def ours(self, **operands):
        return pk.deform_conv2d(**operands, **self.window, wrap=self.wrap)

    def oracle(self, input, offset, weight, bias=None, mask=None):
        window, extra = self.window, 0
        if self.wrap:
            # Repeat the image further than any offset reaches, and crop the result.
            extra = int(offset.detach().abs().max()) + 2
            margin, width = extra * self.stride[1] + self.padding[1], input.shape[3]
            input = input[..., torch.arange(-margin, width + margin) % width]
            offset = F.pad(offset, (extra, extra))
            mask = None if mask is None else F.pad(mask, (extra, extra))
            window["padding"] = (self.padding[0], 0)
        output = torchvision.ops.deform_conv2d(input, offset, weight, bias, mask=mask, **window)
        return output[..., extra : output.shape[3] - extra]


def mlp(channels, outputs, **others):
    return Conv(channels, outputs, kernel=(1, 1), padding=(0, 0), offset_groups=channels, **others)


def random_conv(seed):
    rng = random.Random(seed)

    def pair(low, high):
        return rng.randint(low, high), rng.randint(low, high)

    groups, offset_groups = rng.choice(
        [(1, 1), (1, 1), (2, 1), (1, 3), (2, 2), (2, 3), (4, 2), (2, 4)]
    )
    kernel, dilation = pair(1, 3), pair(1, 2)
    segments = max(groups, offset_groups) if offset_groups != 3 else 3 * groups
    return Conv(
        channels=segments * rng.choice([1, 2, 3, 5, 8, 17]),
        outputs=groups * rng.choice([1, 3, 7, 19]),
        size=tuple(
            d * (k - 1) + rng.randint(1, most) for k, d, most in zip(kernel, dilation, (6, 20))
        ),
        kernel=kernel,
        stride=pair(1, 3),
        padding=pair(0, 2),
        dilation=dilation,
        groups=groups,
        offset_groups=offset_groups,
        batch=rng.randint(1, 2),
        mask=rng.random() < 0.7,
        bias=rng.random() < 0.7,
        wrap=rng.random() < 0.4,
    )


# One of each kind that the kernels treat differently.
KINDS = {
    "stem": Conv(3, 20, (11, 70), (7, 7), (4, 4), (3, 3), batch=1),
    "wide": Conv(64, 72, (5, 18), (3, 3), batch=1),
    "mlp": mlp(40, 24, size=(5, 19)),
    "depthwise": Conv(4, 4, groups=4),
}
