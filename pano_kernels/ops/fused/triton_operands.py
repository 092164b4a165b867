"""Feature maps and weights in the layouts that the Triton kernels read."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import tensors
from pano_kernels.ops._core.triton_copy import copy_channels
from pano_kernels.ops._core.triton_epilogue import Epilogue, pitch
from pano_kernels.ops.fused import packing
from pano_kernels.ops.fused.definition import WithEpilogue


def empty_map(like: Tensor, channels: int, size: tuple[int, ...] | None = None) -> Tensor:
    shape = len(like), channels, *(size or like.shape[2:])
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )


def by_pixel(x: Tensor, channels: int | None = None) -> Tensor:
    """The feature map itself if it has a pitch, or else a copy. Added `channels` are zeros."""
    if channels in (None, x.shape[1]) and pitch(x):
        return x
    copy_channels(copy := empty_map(x, channels or x.shape[1]), tensors.dense(x), 1)
    return copy


def _vector(values: Tensor, length: int, repeat: bool) -> Tensor:
    values = values.float().expand(length) if repeat else values.float()
    return F.pad(values, (0, length - len(values))).contiguous()


def vector(values: Tensor | None, length: int | None = None) -> Tensor | None:
    """Contiguous float32, padded with zeros."""
    return None if values is None else packing.once(_vector, values, length or len(values), False)


def parameters(activation: str, values: Tensor | None, channels: int) -> Tensor | None:
    if activation == "prelu":
        return packing.once(_vector, values, channels, True)
    return vector(values)


def activated(
    output: Tensor, bias: Tensor | None, activation: str, values: Tensor | None
) -> Epilogue:
    """That of an inner layer, which has no residual."""
    own = parameters(activation, values, output.shape[1])
    return Epilogue(output, vector(bias), None, own, None, activation)


def epilogue_of(layer: WithEpilogue, output: Tensor, bias: Tensor | None = None) -> Epilogue:
    return Epilogue(
        output,
        vector(bias),
        None if layer.residual is None else by_pixel(layer.residual),
        parameters(layer.activation, layer.parameters, output.shape[1]),
        parameters(layer.final_activation, layer.final_parameters, output.shape[1]),
        layer.activation,
        layer.final_activation,
    )


def _matrix(weight: Tensor, dtype: torch.dtype, outputs: int, channels: int) -> Tensor:
    taps = weight.reshape(*weight.shape[:2], -1).mT
    rows = F.pad(taps, (0, channels - taps.shape[2], 0, 0, 0, outputs - len(taps))).flatten(1)
    return packing.padded(rows.to(dtype))


def matrix(weight: Tensor, dtype: torch.dtype, outputs: int, channels: int) -> Tensor:
    """[outputs, taps · channels], padded with zeros, and each row to whole vectors."""
    return packing.once(_matrix, weight, dtype, outputs, channels)


def _taps(weight: Tensor) -> Tensor:
    return weight.flatten(1).T.float().contiguous()


def taps(weight: Tensor) -> Tensor:
    """A depthwise weight as float32 [taps, channels]."""
    return packing.once(_taps, weight)
