"""Bilinear sampling in plain PyTorch: the definition that every kernel follows.

Integers are pixel centres, and a neighbour outside the image contributes zero. A position is an
integer `base` plus an `offset`, never added in floating point, so precision does not depend on
where in the image it lies.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import backends

# float32 holds no fractions from here on. Such an offset samples zero, even across the seam.
FAR = 2.0**23


def neighbours(
    base: Tensor, offset: Tensor, size: int, wrap: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The lower and upper neighbours along one axis, as (index, weight, whether in bounds)."""
    in_range = offset.abs() < FAR
    integer = torch.where(in_range, offset.detach().floor(), 0)
    # NaN fails both comparisons: it reads nothing, and propagates through the weights.
    fraction = torch.where(offset.abs() >= FAR, 0, offset - integer)
    for step, weight in ((0, 1 - fraction), (1, fraction)):
        index = base + integer.long() + step
        if wrap:
            # torch's ONNX exporter takes a dynamic size only as a tensor.
            index = index % (size if isinstance(size, int) else index.new_full((), size))
        yield index.clamp(0, size - 1), weight, in_range & (index >= 0) & (index < size)


def corners(
    base_yx: tuple[Tensor, Tensor],
    offset_yx: tuple[Tensor, Tensor],
    size_hw: tuple[int, int],
    wrap: bool,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the four neighbours as (flat pixel index, weight, whether it is inside the image)."""
    height, width = size_hw
    columns = list(neighbours(base_yx[1], offset_yx[1], width, wrap))
    for row, row_weight, row_inside in neighbours(base_yx[0], offset_yx[0], height, False):
        for column, column_weight, column_inside in columns:
            yield row * width + column, row_weight * column_weight, row_inside & column_inside


def _sample_by_grid(image: Tensor, y: Tensor, x: Tensor, wrap: bool) -> Tensor:
    """The form for export. Its positions are floats, good to 2^-24 of the image's side."""
    leading = image.dim() - 3
    images = image.reshape(-1, *image.shape[leading:])
    if wrap:
        x = x - (x / images.shape[3]).floor() * images.shape[3]
        images = torch.cat([images, images[..., :1]], 3)
    # Runtimes turn positions into integers, which must not overflow.
    axes = [
        (each.clamp(-2, size + 1) + (1 - size) / 2) / (size / 2)
        for each, size in ((x, images.shape[3]), (y, images.shape[2]))
    ]
    out_shape = x.shape[leading + 1 :]
    grid = torch.stack(axes, -1).expand(*image.shape[:leading], 1, *out_shape, 2)
    samples = F.grid_sample(
        images, grid.reshape(images.shape[0], -1, out_shape[-1], 2), align_corners=False
    )
    return samples.reshape(*image.shape[:-2], *out_shape)


def sample(
    image: Tensor, base_yx: tuple[Tensor, Tensor], offset_yx: tuple[Tensor, Tensor], wrap: bool
) -> Tensor:
    """Sample `image` [..., C, H, W] at positions [..., 1, *shape], giving [..., C, *shape]."""
    if backends.is_lowering():
        y, x = (base.to(offset.dtype) + offset for base, offset in zip(base_yx, offset_yx))
        return _sample_by_grid(image, y, x, wrap)
    pixels = image.flatten(-2)
    terms = []
    for index, weight, inside in corners(
        base_yx, offset_yx, (image.shape[-2], image.shape[-1]), wrap
    ):
        flat = index.flatten(pixels.dim() - 1).expand(*pixels.shape[:-1], -1)
        values = pixels.gather(-1, flat).unflatten(-1, index.shape[pixels.dim() - 1 :])
        terms.append(torch.where(inside, values, 0) * weight)
    return terms[0] + terms[1] + terms[2] + terms[3]


def nearest(
    position_yx: tuple[Tensor, Tensor], size_hw: tuple[int, int], wrap: bool
) -> tuple[Tensor, Tensor]:
    """The nearest pixel's flat index, and whether it is inside the image. Halves round up."""

    def along(position: Tensor, size: int, wrap: bool) -> tuple[Tensor, Tensor]:
        origin = torch.zeros((), dtype=torch.int64, device=position.device)
        (low, _, low_inside), (high, fraction, high_inside) = neighbours(
            origin, position, size, wrap
        )
        round_up = fraction >= 0.5
        return torch.where(round_up, high, low), (round_up & high_inside) | (~round_up & low_inside)

    row, row_inside = along(position_yx[0], size_hw[0], False)
    column, column_inside = along(position_yx[1], size_hw[1], wrap)
    return row * size_hw[1] + column, row_inside & column_inside
