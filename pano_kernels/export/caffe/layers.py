"""Caffe's stock layers, written so that TensorRT's parser cannot misread them.

That parser ignores Eltwise's coefficients, takes two inputs there, and swaps the sides of a listed
kernel size. Each layer also computes its result by Caffe's rule, which gives sizes and a check.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.export import targets
from pano_kernels.export.caffe.schema import Net

Pair = tuple[int, ...]
_OPERATIONS: dict[str, Any] = {"SUM": torch.add, "PROD": torch.mul, "MAX": torch.maximum}


@dataclass(frozen=True)
class Blob:
    name: str
    value: Tensor

    @property
    def channels(self) -> int:
        return self.value.shape[1]


def _window(kernel: Pair, stride: Pair, padding: Pair) -> dict[str, int]:
    pairs = {"kernel": kernel, "stride": stride, "pad": padding}
    return {f"{name}_{axis}": side for name in pairs for axis, side in zip("hw", pairs[name])}


class Layers:
    def __init__(self) -> None:
        self.net = Net()
        self.scope = ""  # starts each name

    def input(self, value: Tensor) -> Blob:
        self.net.input.append("input")
        self.net.input_shape.add(dim=value.shape)
        return Blob("input", value)

    def _add(
        self, kind: str, bottoms: Sequence[Blob], value: Tensor, *weights: Tensor, **settings: Any
    ) -> Blob:
        assert kind in targets.named("drive-px2").operators
        name = f"{self.scope}/{kind.lower()}{len(self.net.layer)}".lstrip("/")
        bottom = [each.name for each in bottoms]
        layer = self.net.layer.add(name=name, type=kind, bottom=bottom, top=[name], **settings)
        for each in weights:
            layer.blobs.add(shape={"dim": each.shape}, data=each.flatten().tolist())
        return Blob(name, value)

    def convolve(
        self, x: Blob, weight: Tensor, bias: Tensor | None = None, stride: Pair = (1, 1),
        padding: Pair = (0, 0), dilation: int = 1, groups: int = 1, transposed: bool = False,
    ) -> Blob:  # fmt: skip
        value = torch.convolution(
            x.value, weight, bias, stride, padding, [dilation] * 2, transposed, [0, 0], groups
        )
        settings = {
            "num_output": value.shape[1],
            "bias_term": bias is not None,
            "group": groups,
            "dilation": [dilation] if dilation > 1 else [],
            **_window(weight.shape[2:], stride, padding),
        }
        weights = [weight] if bias is None else [weight, bias]
        kind = "Deconvolution" if transposed else "Convolution"
        return self._add(kind, [x], value, *weights, convolution_param=settings)

    def pool(self, x: Blob, kernel: Pair, stride: Pair, padding: Pair = (0, 0)) -> Blob:
        """The maximum. Sizes round up."""
        value = F.max_pool2d(x.value, kernel, stride, padding, ceil_mode=True)
        return self._add("Pooling", [x], value, pooling_param=_window(kernel, stride, padding))

    def scale(self, x: Blob, factor: Tensor | float, shift: Tensor | float = 0) -> Blob:
        scales, biases = (torch.ones(x.channels) * each for each in (factor, shift))
        value = torch.addcmul(biases[:, None, None], x.value, scales[:, None, None])
        return self._add("Scale", [x], value, scales, biases, scale_param={"bias_term": True})

    def relu(self, x: Blob) -> Blob:
        return self._add("ReLU", [x], x.value.relu())

    def eltwise(self, operation: str, left: Blob, right: Blob) -> Blob:
        value = _OPERATIONS[operation](left.value, right.value)
        return self._add("Eltwise", [left, right], value, eltwise_param={"operation": operation})

    def concat(self, parts: Sequence[Blob]) -> Blob:
        return self._add("Concat", parts, torch.cat([each.value for each in parts], 1))
