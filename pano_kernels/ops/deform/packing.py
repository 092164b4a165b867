"""How the GPU backends lay channels out, so that a sample's channels load as whole vectors.

A segment is a run of channels that share a weight group and an offset group. A packed tensor is
channels-last, with each segment padded by zeros to a width that vector loads divide. Packing the
weight the same way orders each output's row by tap, segment, then channel.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pano_kernels.ops._core import tensors
from pano_kernels.ops.deform.geometry import Geometry

# copy(target, source, segments) between dense tensors, cutting or zero-padding each segment.
Copy = Callable[[Tensor, Tensor, int], None]


def padded_width(channels: int) -> int:
    return -(-channels // 16) * 16 if channels > 8 else 1 << (channels - 1).bit_length()


def padded_segment(g: Geometry) -> int:
    return padded_width(g.segment)


def is_planar(g: Geometry, offset: Tensor) -> bool:
    """Whether to sample [B, C, H, W] unpacked: every channel has its own planar offsets."""
    return g.channels == g.offset_groups and offset.stride(3) <= offset.stride(1)


def _packed_shape(tensor: Tensor, g: Geometry) -> tuple[int, int, int, int]:
    batch, channels, height, width = tensor.shape
    return batch, channels // g.segment * padded_segment(g), height, width


def _allocate(tensor: Tensor, g: Geometry, dtype: torch.dtype, planar: bool = False) -> Tensor:
    layout = torch.contiguous_format if planar else torch.channels_last
    return torch.empty(
        _packed_shape(tensor, g), dtype=dtype, device=tensor.device, memory_format=layout
    )


def pack(tensor: Tensor, g: Geometry, copy: Copy, planar: bool = False) -> Tensor:
    """An input or a weight in packed or planar form: itself, where it already is."""
    layout = torch.contiguous_format if planar else torch.channels_last
    if (
        g.segment == padded_segment(g)
        and tensor.is_contiguous(memory_format=layout)
        and tensor.data_ptr() % 16 == 0
    ):
        return tensor
    packed = _allocate(tensor, g, tensor.dtype, planar)
    copy(packed, tensors.dense(tensor), tensor.shape[1] // g.segment)
    return packed


def accumulator(gradient: Tensor, g: Geometry, planar: bool = False) -> Tensor:
    """A zeroed, packed float32 accumulator for `gradient`: the gradient itself, if it qualifies."""
    layout = torch.contiguous_format if planar else torch.channels_last
    if (
        gradient.dtype == torch.float32
        and g.segment == padded_segment(g)
        and gradient.is_contiguous(memory_format=layout)
    ):
        return gradient.zero_()
    return _allocate(gradient, g, torch.float32, planar).zero_()


def unpack(gradient: Tensor | None, packed: Tensor | None, g: Geometry, copy: Copy) -> None:
    if gradient is not None and packed is not None and packed is not gradient:
        copy(gradient, packed, gradient.shape[1] // g.segment)
