"""Images as remap and stitching take them: their types, limits and layout for the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pano_kernels.ops._core import native, sampling, tensors

BLENDED_DTYPES = (*tensors.FLOAT_DTYPES, torch.uint8)
MAX_SIDE = int(sampling.FAR)

ImageDescriptor = tuple[native.View | None, int, int]


def check_image(op: str, name: str, value: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    tensors.check_tensor(op, name, value, "B, C, H, W", dtypes=dtypes)
    tensors.check_filled(op, name, value)
    height, width = value.shape[2:]
    if height > MAX_SIDE or width > MAX_SIDE:
        raise ValueError(f"{op}: {name} is {height}x{width}; a side may be at most 2^23")


def round_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Blended values in an image's type. Halves round up in uint8."""
    return (values + 0.5).clamp(0, 255).byte() if dtype == torch.uint8 else values.to(dtype)


def with_dense_rows(image: Tensor, layout: torch.memory_format) -> Tensor:
    """The image itself if its rows are dense in that layout, as a crop's are, or else a copy."""
    channels = image.shape[1]
    if layout == torch.channels_last and channels > 1:
        fits = image.stride(1) == 1 and image.stride(3) == channels
    else:
        fits = image.stride(3) == 1
    return image if fits else torch.empty_like(image, memory_format=layout).copy_(image)


def descriptor(image: Tensor | None) -> ImageDescriptor:
    """Image of csrc/common/resample.h."""
    return (None, 0, 0) if image is None else (native.view(image), image.shape[2], image.shape[3])


def flat_view(dense: Tensor) -> native.View | None:
    """A dense output, or its gradient, as [B, C, pixels]."""
    return native.view(dense.flatten(2))


def accumulator_for(gradient: Tensor, layout: torch.memory_format, zeroed: bool) -> Tensor:
    """The float32 accumulator of `gradient`: itself, if it is float32 and has the layout."""
    fits = gradient.dtype == torch.float32 and tensors.memory_format(gradient) == layout
    accumulator = (
        gradient if fits else torch.empty_like(gradient, dtype=torch.float32, memory_format=layout)
    )
    return accumulator.zero_() if zeroed else accumulator


def store_accumulators(
    gradients: Sequence[Tensor | None], accumulators: Sequence[Tensor | None]
) -> None:
    """Copies each result of `accumulator_for` into its gradient."""
    for gradient, each in zip(gradients, accumulators):
        if gradient is not None and each is not None:
            gradient.copy_(each)
