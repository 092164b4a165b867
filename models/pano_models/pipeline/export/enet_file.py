"""The weights that the runtime's ENet kernels read: csrc/runtime/enet/weights_file.h.

docs/deploy-px2.md has the format.
"""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pano_kernels.export.agreement import Agreement, compare
from pano_kernels.export.onnx import tracing
from pano_kernels.files import atomic_write
from pano_models.networks.enet import Bottleneck, Doubling, ENet
from pano_models.networks.segmenter import Segmenter

SUFFIX, MAGIC, VERSION = ".enet", b"pano-kernelsENET", 1
_HEADER = struct.Struct("<16siiI")
_CONTEXT_DILATIONS = (1, 2, None, 4, 1, 8, None, 16)  # None for the asymmetric blocks
_EXAMPLE_SHAPE = 1, 3, 160, 192  # The file serves any size; this one exceeds the widest dilation.

_Filter = tuple[Tensor, Tensor, Tensor]  # weight, bias, slope


def _affine(norm: nn.Module) -> tuple[Tensor, Tensor]:
    assert isinstance(norm, nn.BatchNorm2d)
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    return scale, norm.bias - scale * norm.running_mean


def _slope(activation: nn.Module | None, channels: int) -> Tensor:
    if isinstance(activation, nn.PReLU):
        return activation.weight.expand(channels)
    return torch.full([channels], float(activation is None))


def _folded(conv: nn.Module, norm: nn.Module, activation: nn.Module | None = None) -> _Filter:
    weight: Tensor = conv.get_parameter("weight")
    weight = weight.transpose(0, 1) if isinstance(conv, nn.ConvTranspose2d) else weight
    scale, bias = _affine(norm)
    return weight * scale.view(-1, 1, 1, 1), bias, _slope(activation, len(bias))


def _block_tensors(block: Bottleneck | Doubling) -> Iterator[Tensor]:
    activation: nn.Module = nn.ReLU()
    if isinstance(block, Doubling):
        yield from map(torch.cat, zip(_folded(*block.reduce), _folded(*block.skip)))
        yield from _folded(block.transposed, block.norm, activation)
    else:
        activation, layers = block.activation, [*block.reduce, *block.spatial]
        for first in range(0, len(layers), 3):
            yield from _folded(*layers[first : first + 3])
    yield from (expansion := _folded(*block.expand))
    yield _slope(activation, len(expansion[0]))


def _tensors(model: ENet) -> Iterator[Tensor]:
    scale, bias = _affine(model.stem_norm)
    yield from (model.stem_conv.weight * scale[:13].view(-1, 1, 1, 1), scale[13:], bias)
    yield _slope(model.stem_activation, 16)
    for block in model.modules():
        if isinstance(block, Bottleneck | Doubling):
            yield from _block_tensors(block)
    yield model.classifier.weight.transpose(0, 1)


class _StoredNetwork:
    """Runs a file once, with the layers that the kernels assume and nothing of the module."""

    def __init__(self, content: bytes) -> None:
        _, _, self.classes, count = _HEADER.unpack_from(content)
        self.rest = torch.tensor(np.frombuffer(content, "<f4", count, _HEADER.size))

    def take(self, *shape: int) -> Tensor:
        count = int(np.prod(shape))
        if count > len(self.rest):
            raise ValueError("the model's layers are not ENet's, so nothing was written")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken.view(shape)

    def activate(self, x: Tensor) -> Tensor:
        return F.prelu(x + self.take(x.shape[1], 1, 1), self.take(x.shape[1]))

    def conv(self, x: Tensor, outputs: int, *kernel: int, dilation: int = 1) -> Tensor:
        weight = self.take(outputs, x.shape[1], *kernel)
        if kernel == (2, 2):
            return self.activate(F.conv2d(x, weight, stride=2))
        return self.activate(F.conv2d(x, weight, padding="same", dilation=dilation))

    def expand(self, x: Tensor, skip: Tensor) -> Tensor:
        return F.prelu(self.conv(x, skip.shape[1], 1, 1) + skip, self.take(skip.shape[1]))

    def bottleneck(self, x: Tensor, dilation: int | None = 1) -> Tensor:
        y = self.conv(x, inner := x.shape[1] // 4, 1, 1)
        for kernel in [(3, 3)] if dilation else [(5, 1), (1, 5)]:
            y = self.conv(y, inner, *kernel, dilation=dilation or 1)
        return self.expand(y, x)

    def halving(self, x: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
        skip, indices = F.max_pool2d(x, 2, return_indices=True)
        y = self.conv(self.conv(x, inner := x.shape[1] // 4, 2, 2), inner, 3, 3)
        return self.expand(y, F.pad(skip, (0, 0, 0, 0, 0, outputs - x.shape[1]))), indices

    def doubling(self, x: Tensor, indices: Tensor) -> Tensor:
        inner = x.shape[1] // 4
        both = self.conv(x, inner + indices.shape[1], 1, 1)
        weight = self.take(inner, inner, 2, 2).transpose(0, 1)
        y = self.activate(F.conv_transpose2d(both[:, :inner], weight, stride=2))
        return self.expand(y, F.max_unpool2d(both[:, inner:], indices, [2, 2]))

    def __call__(self, x: Tensor) -> Tensor:
        convolved = F.conv2d(x, self.take(13, 3, 3, 3), stride=2, padding=1)
        x = self.activate(torch.cat([convolved, F.max_pool2d(x, 3, 2, 1) * self.take(3, 1, 1)], 1))
        pooled = []
        for outputs, dilations in ((64, (1,) * 4), (128, _CONTEXT_DILATIONS * 2)):
            x, indices = self.halving(x, outputs)
            pooled.append(indices)
            for dilation in dilations:
                x = self.bottleneck(x, dilation)
        for blocks in (2, 1):
            x = self.doubling(x, pooled.pop())
            for _ in range(blocks):
                x = self.bottleneck(x)
        weight = self.take(self.classes, 16, 3, 3).transpose(0, 1)
        return F.conv_transpose2d(x, weight, stride=2, padding=1, output_padding=1)


@torch.no_grad()
def write(model: Segmenter, path: Path) -> Agreement:
    """The file appears only if its content gives the model's logits on noise."""
    example = torch.randn(_EXAMPLE_SHAPE, generator=torch.Generator().manual_seed(0))
    copy, (x,) = tracing.on_cpu(model, [example])
    if not isinstance(copy, ENet):
        raise TypeError(f"an .enet file holds ENet, got {type(model).__name__}")
    values = torch.cat([each.flatten() for each in _tensors(copy)]).numpy().astype("<f4")
    content = _HEADER.pack(MAGIC, VERSION, copy.classifier.out_channels, len(values))
    content += values.tobytes()
    agreement = compare("logits", _StoredNetwork(content)(x), copy(x))
    agreement.require("float32", True, "the .enet file")  # Unpooling is discontinuous.
    with atomic_write(path) as temporary:
        temporary.write_bytes(content + zlib.crc32(content).to_bytes(4, "little"))
    return agreement
