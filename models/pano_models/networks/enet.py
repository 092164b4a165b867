"""ENet (Paszke et al., 2016), as David Silva's PyTorch release defines it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pano_kernels.nn.units import conv_bn_act
from pano_models.networks.segmenter import Heads, Segmenter


class Bottleneck(nn.Module):
    def __init__(
        self,
        width: int,
        activation: Callable[[], nn.Module] = nn.PReLU,
        *,
        dilation: int = 1,
        asymmetric: bool = False,
        drop: float = 0.1,
        halving_from: int | None = None,
    ) -> None:
        super().__init__()
        inputs, step = (halving_from, 2) if halving_from else (width, 1)
        inner, self.added_channels = inputs // 4, width - inputs
        self.reduce = conv_bn_act(inputs, inner, step, activation(), stride=step)
        self.spatial = nn.Sequential()
        for kernel in ((5, 1), (1, 5)) if asymmetric else ((3, 3),):
            self.spatial.extend(conv_bn_act(inner, inner, kernel, activation(), dilation=dilation))
        self.expand = conv_bn_act(inner, width, 1, activation())
        self.dropout, self.activation = nn.Dropout2d(drop), activation()

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        branch = self.dropout(self.expand(self.spatial(self.reduce(x))))
        if skip is not None:
            x = F.pad(skip, (0, 0, 0, 0, 0, self.added_channels))
        return self.activation(branch + x)


class Doubling(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        inner = inputs // 4
        self.skip, self.reduce = (
            conv_bn_act(inputs, outputs, 1),
            conv_bn_act(inputs, inner, 1, nn.ReLU()),
        )
        self.transposed = nn.ConvTranspose2d(inner, inner, 2, 2, bias=False)
        self.norm, self.expand = nn.BatchNorm2d(inner), conv_bn_act(inner, outputs, 1)
        self.dropout = nn.Dropout2d(0.1)

    def forward(self, x: Tensor, indices: Tensor, size: torch.Size) -> Tensor:
        branch = self.expand(self.norm(self.transposed(self.reduce(x), output_size=size)).relu_())
        return F.relu(
            self.dropout(branch) + F.max_unpool2d(self.skip(x), indices, [2, 2], output_size=size)
        )


def _context() -> list[Bottleneck]:
    plain_then_dilated = ((False, 2), (True, 4), (False, 8), (True, 16))
    return [
        block
        for asymmetric, dilation in plain_then_dilated
        for block in (Bottleneck(128, asymmetric=asymmetric), Bottleneck(128, dilation=dilation))
    ]


def _run_stage(stage: nn.ModuleList, x: Tensor, *first_arguments: object) -> Tensor:
    for index, block in enumerate(stage):
        x = block(x) if index else block(x, *first_arguments)
    return x


class ENet(Segmenter):
    smallest_side = 8

    def __init__(self, num_classes: int) -> None:
        super().__init__(num_classes)
        self.stem_conv = nn.Conv2d(3, 13, 3, 2, 1, bias=False)
        self.stem_norm, self.stem_activation = nn.BatchNorm2d(16), nn.PReLU()
        self.stage1 = nn.ModuleList(
            Bottleneck(64, drop=0.01, halving_from=None if i else 16) for i in range(5)
        )
        self.stage2 = nn.ModuleList([Bottleneck(128, halving_from=64), *_context()])
        self.stage3 = nn.Sequential(*_context())
        self.stage4 = nn.ModuleList(
            [Doubling(128, 64), Bottleneck(64, nn.ReLU), Bottleneck(64, nn.ReLU)]
        )
        self.stage5 = nn.ModuleList([Doubling(64, 16), Bottleneck(16, nn.ReLU)])
        self.classifier = nn.ConvTranspose2d(16, num_classes, 3, 2, 1, bias=False)

    def run(self, x: Tensor, aux: bool) -> Heads:
        size, pooled = x.shape[2:], []
        x = self.stem_activation(
            self.stem_norm(torch.cat([self.stem_conv(x), F.max_pool2d(x, 3, 2, 1)], 1))
        )
        for stage in (self.stage1, self.stage2):
            skip, indices = F.max_pool2d(x, 2, return_indices=True)
            pooled.append((indices, x.shape[2:]))
            x = _run_stage(stage, x, skip)
        x = encoded = self.stage3(x)
        for stage in (self.stage4, self.stage5):
            x = _run_stage(stage, x, *pooled.pop())
        return Heads(self.classifier(x, output_size=size), None, encoded, encoded)
