"""`upsample_argmax` in Triton. A thread takes a column's few output pixels through all classes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pano_kernels.ops._core import triton_launch
from pano_kernels.ops._core.triton_launch import (
    Config,
    Kernel,
    cdiv,
    opaque,
    promote_index,
)
from pano_kernels.ops.upsample import reference

_LOWEST_LOGIT = tl.constexpr(reference.LOWEST_LOGIT)


class ArgmaxLayer(NamedTuple):
    classes: int
    align_corners: bool
    int64_indices: bool
    tile: Config


def resize_step(source: int, target: int, align_corners: bool) -> float:
    return (source - 1) / max(1, target - 1) * (target > 1) if align_corners else source / target


@triton.jit
def neighbours(index, step, size, ALIGN_CORNERS: tl.constexpr):
    """The source pixels around an output pixel, and how far it lies towards the second."""
    origin: tl.constexpr = 0.0 if ALIGN_CORNERS else 0.5
    position = tl.maximum(step * (index.to(tl.float32) + origin) - origin, 0.0)
    low = tl.minimum(position.to(tl.int32), size - 1)
    return low, tl.minimum(low + 1, size - 1), position - low


@triton.jit
def _logit(pointers):
    return tl.maximum(tl.load(pointers).to(tl.float32), _LOWEST_LOGIT, tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["height", "width", "batch", "out_height", "out_width"])
def _argmax(
    logits, labels, strides, step_y, step_x, height, width, batch, out_height, out_width,
    LAYER: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A program owns the output rows between two source rows, ROWS of them at a time."""
    across = tl.cdiv(out_width, COLUMNS)
    x = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    top, entry = tl.program_id(0) // across % height, tl.program_id(0) // across // height
    left, right, fx = neighbours(x, step_x, width, LAYER.align_corners)
    upper = logits + entry.to(tl.int64) * strides[0] + promote_index(top, LAYER) * strides[2]
    lower = upper + tl.where(top + 1 < height, strides[2], 0)
    left, right = promote_index(left, LAYER) * strides[3], promote_index(right, LAYER) * strides[3]
    labels += entry.to(tl.int64) * out_height * out_width
    first = _first_row(top, step_y, height, out_height, LAYER.align_corners)
    end = _first_row(top + 1, step_y, height, out_height, LAYER.align_corners)
    for start in range(first, end, ROWS):
        y = start + tl.arange(0, ROWS)
        fy = neighbours(y, step_y, height, LAYER.align_corners)[2][:, None]
        best = tl.full((ROWS, COLUMNS), -float("inf"), tl.float32)
        label = tl.zeros((ROWS, COLUMNS), tl.int32)
        for each in tl.range(LAYER.classes, loop_unroll_factor=min(LAYER.classes, 20)):
            plane = promote_index(each, LAYER) * strides[1]
            above = _logit(upper + left + plane) * (1 - fx) + _logit(upper + right + plane) * fx
            below = _logit(lower + left + plane) * (1 - fx) + _logit(lower + right + plane) * fx
            value = above[None, :] * (1 - fy) + below[None, :] * fy
            # NaN wins, and then stays.
            label = tl.where(~(value <= best) & (best == best), each, label)
            best = tl.maximum(best, value, tl.PropagateNan.ALL)
        pointers = labels + (y.to(tl.int64) * out_width)[:, None] + opaque(x)[None, :]
        tl.store(pointers, label, (y < end)[:, None] & (x < out_width)[None, :])


@triton.jit
def _first_row(low, step, height, out_height, ALIGN_CORNERS: tl.constexpr):
    """The first output row at or below source row `low`, as `neighbours` itself rounds."""
    origin: tl.constexpr = 0.0 if ALIGN_CORNERS else 0.5
    guess = tl.minimum((low + origin) / tl.maximum(step, 1e-30) - origin, out_height).to(tl.int32)
    near = tl.maximum(guess - 3, 0) + tl.arange(0, 8)
    above = neighbours(near, step, height, ALIGN_CORNERS)[0] < low
    found = tl.minimum(tl.maximum(guess - 3, 0) + tl.sum(above.to(tl.int32)), out_height)
    return tl.where(low == 0, 0, tl.where(low == height, out_height, found))


def _programs(layer: ArgmaxLayer, scalars: tuple[Any, ...], columns: int, rows: int) -> int:
    height, _, batch, _, out_width = scalars[-5:]
    return int(batch * height * cdiv(out_width, columns))


kernel = Kernel(_argmax, triton_launch.own_tile, _programs)


def tile(height: int, out_height: int) -> Config:
    return Config((128, 4 if out_height <= 4 * height else 8))


def forward(labels: Tensor, logits: Tensor, size: Sequence[int], align_corners: bool) -> None:
    batch, classes, *source = logits.shape
    layer = ArgmaxLayer(
        classes,
        align_corners,
        triton_launch.needs_int64_indices(logits),
        tile(source[0], size[0]),
    )
    steps = (resize_step(*each, align_corners) for each in zip(source, size))
    kernel((logits, labels), (logits.stride(), *steps, *source, batch, *size), layer)
