"""The stitching ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pano_kernels.ops._core import images, tensors
from pano_kernels.ops._core.registration import Op, native_kernels
from pano_kernels.ops.stitch import reference
from pano_kernels.ops.stitch.table import Table

LABEL_DTYPES = (torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64)

_TABLE = (
    "Tensor starts, Tensor cameras, Tensor samples, SymInt[] size, int[] reach, "
    "int camera_count, bool wrap"
)


def _check_frames(
    op: str, frames: Sequence[Tensor], table: Table, dtypes: Sequence[torch.dtype]
) -> None:
    if len(frames) != table.camera_count:
        raise ValueError(f"{op}: needs {table.camera_count} frames, got {len(frames)}")
    for index, frame in enumerate(frames):
        name = f"frames[{index}]"
        images.check(op, name, frame, dtypes)
        if frame.device != table.samples.device:
            raise ValueError(
                f"{op}: {name} is on {frame.device}, but the stitcher is on "
                f"{table.samples.device}; move it with .to()"
            )
        if frame.dtype != frames[0].dtype or frame.shape[:2] != frames[0].shape[:2]:
            raise ValueError(
                f"{op}: {name} is {frame.dtype} {list(frame.shape)}, but needs the type, batch and "
                f"channels of the first, {frames[0].dtype} {list(frames[0].shape)}"
            )


def _check(
    op: str, frames: Sequence[Tensor], gains: Tensor | None, affine: Tensor | None, *table: Any
) -> None:
    _check_frames(op, frames, Table(*table), images.BLENDED_DTYPES)
    batch, channels = frames[0].shape[:2]
    for name, value, shape in (
        ("gains", gains, (batch, len(frames))),
        ("affine", affine, (2, channels)),
    ):
        if value is not None and (value.shape != shape or value.device != frames[0].device):
            raise ValueError(f"{op}: {name} must be {list(shape)} on the frames' device")
    if affine is not None and frames[0].dtype != torch.uint8:
        raise TypeError(f"{op}: affine is for uint8 frames, got {frames[0].dtype}")


def _allocate(
    frames: Sequence[Tensor], gains: Tensor | None, affine: Tensor | None, *table: Any
) -> tuple[Tensor]:
    shape = (*frames[0].shape[:2], *Table(*table).size)
    return (tensors.empty_like(frames[0], shape, None if affine is None else torch.float32),)


_stitch = Op(
    "stitch",
    operands="Tensor[] frames",
    options=f"Tensor? gains, Tensor? affine, {_TABLE}",
    check=_check,
    allocate=_allocate,
    reference=reference.stitch,
    kernels=native_kernels(__package__, "stitch"),
    unordered=True,
)
_labels = Op(
    "stitch_labels",
    operands="Tensor[] maps",
    options=f"int unseen, {_TABLE}",
    check=lambda op, maps, _, *table: _check_frames(op, maps, Table(*table), LABEL_DTYPES),
    allocate=lambda maps, _, *table: (maps[0].new_empty((maps[0].shape[0], *Table(*table).size)),),
    reference=reference.stitch_labels,
    kernels=native_kernels(__package__, "labels"),
    differentiable=False,
)


def stitch(
    frames: Sequence[Tensor],
    table: Table,
    gains: Tensor | None = None,
    affine: Tensor | None = None,
) -> Tensor:
    """Blend one [B, C, H, W] for each camera into [B, C, h, w]. Only the frames get gradients.

    `gains` [B, cameras] multiply the frames. With `affine` [2, C], uint8 frames give the float32
    `affine[0] * blend + affine[1]`.
    """
    return _stitch(list(frames), gains, affine, *table)


def stitch_labels(maps: Sequence[Tensor], table: Table, unseen: int) -> Tensor:
    """From a [B, 1, H, W] for each camera, [B, h, w]: the heaviest camera's nearest label."""
    return _labels(list(maps), unseen, *table)
