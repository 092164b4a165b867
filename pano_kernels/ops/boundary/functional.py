"""The public boundary op."""

import torch
from torch import Tensor

from pano_kernels.ops._core import tensors
from pano_kernels.ops._core.registration import Op, native_kernels
from pano_kernels.ops._core.tracing import fx_leaf
from pano_kernels.ops.boundary import reference

MAX_PIXELS = 2**15  # The pairwise matrix then takes 4 GB.


def _check(op: str, boundary: Tensor) -> None:
    tensors.check_tensor(op, "boundary", boundary, "B, H, W")
    tensors.check_filled(op, "boundary", boundary)
    if (pixels := boundary.shape[1] * boundary.shape[2]) > MAX_PIXELS:
        raise ValueError(f"{op}: boundary has {pixels:,} pixels, and the limit is {MAX_PIXELS:,}")


def _allocate(boundary: Tensor) -> tuple[Tensor, ...]:
    """The pairwise matrix, and the step of each line at which its value lies."""
    shape = boundary.shape[0], *[boundary.shape[1] * boundary.shape[2]] * 2
    return tuple(boundary.new_empty(shape, dtype=each) for each in (torch.float32, torch.int16))


_strength = Op(
    "boundary_strength",
    operands="Tensor boundary",
    check=_check,
    allocate=_allocate,
    reference=reference.boundary_strength,
    kernels=native_kernels(__package__, "boundary"),
    extras=1,
    unordered=True,
)


@fx_leaf
def boundary_strength(boundary: Tensor) -> Tensor:
    """From probabilities [B, H, W], float32 [B, N, N]: the largest between each two of N pixels.

    A line is sampled once in each row or column that it crosses, ends excluded, and linearly along
    the other axis. Neighbours give 0. The gradient goes to the first of the largest samples.
    """
    return _strength(boundary)
