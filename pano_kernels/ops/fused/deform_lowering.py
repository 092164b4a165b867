"""DPE and DMLP in the standard operators that move the fewest bytes, for export.

Offsets and masks get a layer each, so that all arithmetic on them joins that layer's epilogue.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Sampler(NamedTuple):
    """Samples a feature map of this size, at offsets of up to `limit` pixels."""

    height: int
    width: int
    limit: int
    wrap: bool

    def extended(self, x: Tensor) -> Tensor:
        """With the right neighbour of the last column, if that lies across the seam."""
        return torch.cat([x, x[..., :1]], 3) if self.wrap else x

    def coordinates(self, offset: Tensor, rows: Tensor, columns: Tensor, is_x: Tensor) -> Tensor:
        """As `grid_sample` takes them. `is_x` is 1 at horizontal offsets, and 0 at vertical ones.

        Both axes share each operator, since splitting and stacking them would cost four passes.
        """
        is_y = 1 - is_x
        position = offset.clamp(-self.limit, self.limit) + rows * is_y + columns * is_x
        if self.wrap:
            position = position - (position * (is_x / self.width)).floor() * self.width
        # Centred only now: a runtime's way back to pixels then rounds no second time.
        sides = is_x * (self.width + self.wrap) + is_y * self.height
        return (position + (1 - sides) / 2) / (sides / 2)


def _sample(images: Tensor, grid: Tensor) -> Tensor:
    return F.grid_sample(images, grid, align_corners=False)


def _count(end: int, like: Tensor) -> Tensor:
    return torch.arange(end, dtype=like.dtype, device=like.device)


def _offsets_and_masks(predictor: Tensor) -> tuple[Tensor, Tensor]:
    """Its rows, as [samples, 2, ...] with x first, and [samples, ...]."""
    end = 2 * len(predictor) // 3  # Slices, since the exporter does not fold a constant's split.
    return torch.stack([predictor[1:end:2], predictor[0:end:2]], 1), predictor[end:]


def dmlp(
    sampler: Sampler, x: Tensor, hidden: Tensor, predictor: Tensor, weight: Tensor,
    bias: Tensor | None,
) -> Tensor:  # fmt: skip
    """`hidden` is the depthwise layer's result."""
    height, width = x.shape[2:]
    offsets, masks = _offsets_and_masks(predictor.flatten(1))
    # A 1×2 transposed convolution writes x and y side by side, which saves the grid a transpose.
    offset = F.conv_transpose2d(hidden, offsets.permute(2, 0, 1)[:, :, None], stride=(1, 2))
    columns = _count(width, x)[:, None].expand(-1, 2).flatten()
    is_x = (1 - _count(2, x)).repeat(width)
    grid = sampler.coordinates(offset, _count(height, x)[:, None], columns, is_x)
    planes = sampler.extended(x).flatten(0, 1)[:, None]
    samples = _sample(planes, grid.reshape(-1, height, width, 2)).reshape(x.shape)
    mask = F.conv2d(hidden, masks[..., None, None]).sigmoid()
    return F.conv2d(samples * mask, 2 * weight[..., None, None], bias)


def dpe(
    sampler: Sampler, x: Tensor, source: Tensor, padding: tuple[int, int], stride: int,
    predictor: Tensor, predictor_bias: Tensor | None, weight: Tensor, bias: Tensor | None,
) -> Tensor:  # fmt: skip
    """The predictor reads `source`, with `padding`."""
    outputs, channels, side, _ = weight.shape
    offsets, masks = _offsets_and_masks(predictor)
    offset_bias = mask_bias = None
    if predictor_bias is not None:
        offset_bias, mask_bias = _offsets_and_masks(predictor_bias)
        offset_bias = offset_bias.flatten()
    offset = F.conv2d(source, offsets.flatten(0, 1), offset_bias, stride, padding)
    mask = F.conv2d(source, masks, mask_bias, stride, padding).sigmoid()
    (batch, taps, height, width), weight = mask.shape, 2 * weight

    def by_offset(values: Tensor) -> Tensor:
        return values.expand(side, side, 2).reshape(-1, 1, 1)

    tap = _count(side, x) - side // 2
    rows = by_offset(tap[:, None, None]) + stride * _count(height, x)[:, None]
    columns = by_offset(tap[:, None]) + stride * _count(width, x)
    grid = sampler.coordinates(offset, rows, columns, by_offset(1 - _count(2, x)))
    grid = grid.reshape(batch * taps, 2, height, width).permute(0, 2, 3, 1)
    x = sampler.extended(x)

    # Sampling commutes with each tap's GEMM. It costs four passes ahead of that, and six after it.
    if stride == 1 and 6 * outputs < 4 * channels:
        projected = F.conv2d(x, weight.permute(2, 3, 0, 1).reshape(-1, channels, 1, 1))
        samples = _sample(projected.reshape(batch * taps, outputs, *x.shape[2:]), grid)
        total = (samples.unflatten(0, (batch, taps)) * mask[:, :, None]).sum(1)
        return total if bias is None else total + bias[:, None, None]
    samples = _sample(x, grid.reshape(batch, taps * height, width, 2))
    samples = samples.unflatten(2, (taps, height)) * mask[:, None]
    return F.conv2d(samples.flatten(1, 2), weight.reshape(outputs, -1, 1, 1), bias)
