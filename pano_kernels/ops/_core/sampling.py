"""Bilinear sampling in plain PyTorch: the definition that every kernel follows.

Whole numbers are pixel centres, and a neighbour outside the map contributes zero. A position is a
whole `base` plus an `offset`, never added in floating point, so precision does not depend on where
in the map it lies.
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
    """Along one axis, the lower and the upper as (index, weight, whether it is inside the map)."""
    near = offset.abs() < FAR
    whole = torch.where(near, offset.detach().floor(), 0)
    # NaN is neither near nor far: it reads nothing, and survives in the weights.
    fraction = torch.where(offset.abs() >= FAR, 0, offset - whole)
    for step, weight in ((0, 1 - fraction), (1, fraction)):
        index = base + whole.long() + step
        if wrap:
            # torch's ONNX exporter takes a free size only as a tensor.
            index = index % (size if isinstance(size, int) else index.new_full((), size))
        yield index.clamp(0, size - 1), weight, near & (index >= 0) & (index < size)


def corners(
    base_yx: tuple[Tensor, Tensor],
    offset_yx: tuple[Tensor, Tensor],
    size_hw: tuple[int, int],
    wrap: bool,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the four neighbours as (flat pixel index, weight, whether it is inside the map)."""
    height, width = size_hw
    columns = list(neighbours(base_yx[1], offset_yx[1], width, wrap))
    for row, row_weight, row_inside in neighbours(base_yx[0], offset_yx[0], height, False):
        for column, column_weight, column_inside in columns:
            yield row * width + column, row_weight * column_weight, row_inside & column_inside


def _sample_by_grid(image: Tensor, y: Tensor, x: Tensor, wrap: bool) -> Tensor:
    """The form for export. Its positions are floats, good to 2^-24 of the map's side."""
    leading = image.dim() - 3
    maps = image.reshape(-1, *image.shape[leading:])
    if wrap:
        x = x - (x / maps.shape[3]).floor() * maps.shape[3]
        maps = torch.cat([maps, maps[..., :1]], 3)
    # Runtimes turn positions into integers, which must not overflow.
    axes = [
        (each.clamp(-2, side + 1) + (1 - side) / 2) / (side / 2)
        for each, side in ((x, maps.shape[3]), (y, maps.shape[2]))
    ]
    places = x.shape[leading + 1 :]
    grid = torch.stack(axes, -1).expand(*image.shape[:leading], 1, *places, 2)
    samples = F.grid_sample(
        maps, grid.reshape(maps.shape[0], -1, places[-1], 2), align_corners=False
    )
    return samples.reshape(*image.shape[:-2], *places)


def sample(
    image: Tensor, base_yx: tuple[Tensor, Tensor], offset_yx: tuple[Tensor, Tensor], wrap: bool
) -> Tensor:
    """Sample `image` [..., C, H, W] at positions [..., 1, *places], giving [..., C, *places]."""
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
    """The nearest pixel's flat index, and whether it is inside the map. Halves go up."""

    def along(position: Tensor, size: int, wrap: bool) -> tuple[Tensor, Tensor]:
        origin = torch.zeros((), dtype=torch.int64, device=position.device)
        (low, _, low_inside), (high, fraction, high_inside) = neighbours(
            origin, position, size, wrap
        )
        up = fraction >= 0.5
        return torch.where(up, high, low), (up & high_inside) | (~up & low_inside)

    row, row_inside = along(position_yx[0], size_hw[0], False)
    column, column_inside = along(position_yx[1], size_hw[1], wrap)
    return row * size_hw[1] + column, row_inside & column_inside
