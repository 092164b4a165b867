"""Torch's layers, composed from Caffe's stock ones. Arguments are those of the aten operators."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.export.caffe.layers import Blob, Layers, Pair
from pano_kernels.export.onnx.rewrites import halves
from pano_kernels.ops._core.tensors import as_pair

_STEP_SLOPE = 1e30  # takes any difference between two of a network's values past 1


class Unsupported(Exception):
    pass


class _Indices(NamedTuple):
    source: Blob
    pooled: Blob


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def _pair(value: Any) -> Pair:
    return as_pair("to_caffe", "window", value[0] if len(value) == 1 else value)


def _convolution(
    net: Layers, x: Blob, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair,
    dilation: Pair, groups: int,
) -> Blob:  # fmt: skip
    rates = {rate for rate, side in zip(_pair(dilation), weight.shape[2:]) if side > 1} or {1}
    _require(len(rates) == 1, "its two dilations differ")
    return net.convolve(x, weight, bias, _pair(stride), _pair(padding), rates.pop(), groups)


def _transposed(
    net: Layers, x: Blob, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair,
    output_padding: Pair, groups: int, dilation: Pair,
) -> Blob:  # fmt: skip
    _require(set(dilation) == {1}, "it is dilated")
    rows, columns = _pair(output_padding)
    padded_weight = F.pad(weight, (0, columns, 0, rows))
    return net.convolve(
        x, padded_weight, bias, _pair(stride), _pair(padding), 1, groups, transposed=True
    )


def _batch_norm(
    net: Layers, x: Blob, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None,
    variance: Tensor | None, training: bool, momentum: float, eps: float, *_: object,
) -> Blob:  # fmt: skip
    if mean is None or variance is None:
        raise Unsupported("it has no running statistics")
    factor = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return net.scale(x, factor, (0 if bias is None else bias) - mean * factor)


def _prelu(net: Layers, x: Blob, slope: Tensor | float) -> Blob:
    if (torch.as_tensor(slope) <= 1).all():
        return net.eltwise("MAX", x, net.scale(x, slope))
    return net.eltwise("SUM", net.scale(x, slope), net.scale(net.relu(x), 1 - slope))


def _depthwise(net: Layers, x: Blob, kernel: Tensor, **options: Any) -> Blob:
    return net.convolve(x, kernel.repeat(x.channels, 1, 1, 1), groups=x.channels, **options)


def _max_pool(
    net: Layers, x: Blob, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil_mode: bool
) -> Blob:
    _require(set(dilation) == {1}, "it is dilated")
    kernel, stride, padding = _pair(kernel), _pair(stride or kernel), _pair(padding)
    sides = zip(x.value.shape[2:], kernel, stride, padding)
    if ceil_mode or not any((side + 2 * pad - size) % step for side, size, step, pad in sides):
        return net.pool(x, kernel, stride, padding)
    unstrided = net.pool(x, kernel, (1, 1), padding)  # A convolution's sizes round down.
    return _depthwise(net, unstrided, torch.ones(1, 1), stride=stride)


def _max_pool_with_indices(net: Layers, x: Blob, *window: Any) -> tuple[Blob, _Indices]:
    _require(halves(*window), "it is not 2x2")
    height, width = x.value.shape[2:]
    _require(
        height % 2 == width % 2 == 0,
        f"its input is {height}x{width}, and must be even; give ENet sides that 8 divides",
    )
    pooled = _max_pool(net, x, *window)
    return pooled, _Indices(x, pooled)


def _max_unpool(net: Layers, x: Blob, indices: _Indices, size: Pair) -> Blob:
    _require(tuple(size) == indices.source.value.shape[2:], "it does not undo its pooling")

    def upsample(blob: Blob, kernel: Tensor) -> Blob:
        return _depthwise(net, blob, kernel, stride=(2, 2), transposed=True)

    def equals(blob: Blob, maximum: Blob) -> Blob:
        """1 where a pixel is its window's maximum, and else 0."""
        below = net.eltwise("SUM", blob, upsample(maximum, -torch.ones(2, 2)))
        return net.relu(net.scale(below, _STEP_SLOPE, 1))

    # Of equal maxima, the first wins: it has the highest rank.
    ranks = upsample(net.scale(x, 0, 1), torch.tensor([[4.0, 3], [2, 1]]))
    ranked = net.eltwise("PROD", equals(indices.source, indices.pooled), ranks)
    first = equals(ranked, net.pool(ranked, (2, 2), (2, 2)))
    return net.eltwise("PROD", upsample(x, torch.ones(2, 2)), first)


def _pad(net: Layers, x: Blob, pad: Sequence[int], mode: str, value: float | None) -> Blob:
    only_channels = len(pad) == 6 and not any(pad[:5]) and pad[5] >= 0
    _require(only_channels and mode == "constant" and not value, "it does not append zero channels")
    return net.convolve(x, torch.eye(x.channels + pad[5], x.channels)[..., None, None])


def _slice(net: Layers, x: Blob, axis: int, start: int | None, end: int | None, step: int) -> Blob:
    side = x.value.shape[axis]
    kept = range(side)[start:end:step]
    if len(kept) == side:
        return x
    _require(axis % 4 > 1 and step == 1, "it is no crop")
    kernel = torch.eye(side - len(kept) + 1)[kept.start]
    return _depthwise(net, x, kernel[:, None] if axis % 4 == 2 else kernel[None])


def _elementwise(operation: str) -> Callable[..., Blob]:
    def convert(net: Layers, left: Blob, right: Blob, alpha: float = 1) -> Blob:
        both_blobs = isinstance(left, Blob) and isinstance(right, Blob)
        _require(
            both_blobs and left.value.shape == right.value.shape,
            "it needs two tensors of one shape",
        )
        return net.eltwise(operation, left, right if alpha == 1 else net.scale(right, alpha))

    return convert


def _concat(net: Layers, parts: Sequence[Blob], axis: int) -> Blob:
    _require(
        axis % 4 == 1 and all(isinstance(each, Blob) for each in parts),
        "it does not concatenate along channels",
    )
    return net.concat(parts)


CONVERTERS: dict[str, Callable[..., Any]] = {
    "add": _elementwise("SUM"),
    "batch_norm": _batch_norm,
    "cat": _concat,
    "conv2d": _convolution,
    "conv_transpose2d": _transposed,
    "leaky_relu": _prelu,
    "max_pool2d": _max_pool,
    "max_pool2d_with_indices": _max_pool_with_indices,
    "max_unpool2d": _max_unpool,
    "mul": _elementwise("PROD"),
    "pad": _pad,
    "prelu": _prelu,
    "relu": Layers.relu,
    "slice": _slice,
    **dict.fromkeys(
        ("alias", "clone", "contiguous", "dropout", "feature_dropout"), lambda net, x, *_: x
    ),
}
