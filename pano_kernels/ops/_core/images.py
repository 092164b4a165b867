"""Pictures as remap and stitching take them: their types, limits and layout for the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pano_kernels.ops._core import native, sampling, tensors

BLENDED_DTYPES = (*tensors.FLOAT_DTYPES, torch.uint8)
MAX_SIDE = int(sampling.FAR)

Picture = tuple[native.View | None, int, int]


def check(op: str, name: str, value: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    tensors.check_tensor(op, name, value, "B, C, H, W", dtypes=dtypes)
    tensors.check_filled(op, name, value)
    height, width = value.shape[2:]
    if height > MAX_SIDE or width > MAX_SIDE:
        raise ValueError(f"{op}: {name} is {height}x{width}; a side may be at most 2^23")


def rounded_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Blended values in a picture's type. Halves go up in uint8."""
    return (values + 0.5).clamp(0, 255).byte() if dtype == torch.uint8 else values.to(dtype)


def arranged(picture: Tensor, layout: torch.memory_format) -> Tensor:
    """The picture itself if its rows are dense in that layout, as a crop's are, or else a copy."""
    channels = picture.shape[1]
    if layout == torch.channels_last and channels > 1:
        fits = picture.stride(1) == 1 and picture.stride(3) == channels
    else:
        fits = picture.stride(3) == 1
    return picture if fits else torch.empty_like(picture, memory_format=layout).copy_(picture)


def described(picture: Tensor | None) -> Picture:
    """Picture of csrc/common/resample.h."""
    return (
        (None, 0, 0)
        if picture is None
        else (native.view(picture), picture.shape[2], picture.shape[3])
    )


def by_pixel(dense: Tensor) -> native.View | None:
    """A dense output, or its gradient, as [B, C, pixels]."""
    return native.view(dense.flatten(2))


def sums_for(gradient: Tensor, layout: torch.memory_format, cleared: bool) -> Tensor:
    """Where a kernel sums `gradient`: in itself, if that is float32 and in the layout."""
    fits = gradient.dtype == torch.float32 and tensors.memory_format(gradient) == layout
    sums = (
        gradient if fits else torch.empty_like(gradient, dtype=torch.float32, memory_format=layout)
    )
    return sums.zero_() if cleared else sums


def store_sums(gradients: Sequence[Tensor | None], sums: Sequence[Tensor | None]) -> None:
    """Moves what a kernel left in each `sums_for` into its gradient."""
    for gradient, each in zip(gradients, sums):
        if gradient is not None and each is not None:
            gradient.copy_(each)
