"""boundary_strength in plain PyTorch. This defines it."""

import torch
from torch import Tensor

from pano_kernels.ops._core import tensors


def boundary_strength(boundary: Tensor) -> Tensor:
    height, width = boundary.shape[1:]
    values = boundary.flatten(1).to(tensors.compute_dtype(boundary.dtype))
    pixel = torch.arange(height * width, device=boundary.device)
    y, x = pixel // width, pixel % width
    dy, dx = y - y[:, None], x - x[:, None]
    length = dy.abs().maximum(dx.abs()).clamp(min=1)

    def sample(step: Tensor) -> Tensor:
        """At step [B or 1, N, N] of each line. One of the two remainders is always zero."""
        low = pixel[:, None] + step * dy // length * width + step * dx // length
        remainder_y, remainder_x = step * dy % length, step * dx % length
        ends = (
            values.gather(1, each.flatten(1).expand(len(values), -1)).unflatten(1, length.shape)
            for each in (low, low + (remainder_y > 0) * width + (remainder_x > 0))
        )
        first, second = ends
        return first + (remainder_y + remainder_x).to(values.dtype) / length * (second - first)

    with torch.no_grad():
        best = values.new_zeros(len(values), *length.shape)
        chosen = torch.zeros_like(best, dtype=torch.int64)
        for step in range(1, max(height, width) - 1):
            value = torch.where(step < length, sample(length.clamp(max=step)[None]), 0)
            best, chosen = (
                torch.where(value > best, value, best),
                torch.where(value > best, step, chosen),
            )
    return torch.where(chosen > 0, sample(chosen), 0)
