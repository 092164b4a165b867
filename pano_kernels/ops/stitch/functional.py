"""The stitching ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pano_kernels.ops._core import images, tensors
from pano_kernels.ops._core.registration import Op, native_kernels
from pano_kernels.ops.stitch import reference
from pano_kernels.ops.stitch.lookup_table import LookupTable

LABEL_DTYPES = (torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64)

_LUT_SCHEMA = (
    "Tensor starts, Tensor cameras, Tensor samples, SymInt[] size, int[] reach, "
    "int camera_count, bool wrap"
)


def _check_frames(
    op: str, frames: Sequence[Tensor], lut: LookupTable, dtypes: Sequence[torch.dtype]
) -> None:
    if len(frames) != lut.camera_count:
        raise ValueError(f"{op}: needs {lut.camera_count} frames, got {len(frames)}")
    for index, frame in enumerate(frames):
        name = f"frames[{index}]"
        images.check_image(op, name, frame, dtypes)
        if frame.device != lut.samples.device:
            raise ValueError(
                f"{op}: {name} is on {frame.device}, but the stitcher is on "
                f"{lut.samples.device}; move it with .to()"
            )
        if frame.dtype != frames[0].dtype or frame.shape[:2] != frames[0].shape[:2]:
            raise ValueError(
                f"{op}: {name} is {frame.dtype} {list(frame.shape)}, but needs the type, batch and "
                f"channels of the first, {frames[0].dtype} {list(frames[0].shape)}"
            )


def _check(
    op: str, frames: Sequence[Tensor], gains: Tensor | None, affine: Tensor | None, *lut: Any
) -> None:
    _check_frames(op, frames, LookupTable(*lut), images.BLENDED_DTYPES)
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
    frames: Sequence[Tensor], gains: Tensor | None, affine: Tensor | None, *lut: Any
) -> tuple[Tensor]:
    shape = (*frames[0].shape[:2], *LookupTable(*lut).size)
    return (tensors.empty_like(frames[0], shape, None if affine is None else torch.float32),)


_stitch = Op(
    "stitch",
    operands="Tensor[] frames",
    options=f"Tensor? gains, Tensor? affine, {_LUT_SCHEMA}",
    check=_check,
    allocate=_allocate,
    reference=reference.stitch,
    kernels=native_kernels(__package__, "stitch"),
    unordered=True,
)
_labels = Op(
    "stitch_labels",
    operands="Tensor[] maps",
    options=f"int unseen, {_LUT_SCHEMA}",
    check=lambda op, maps, _, *lut: _check_frames(op, maps, LookupTable(*lut), LABEL_DTYPES),
    allocate=lambda maps, _, *lut: (
        maps[0].new_empty((maps[0].shape[0], *LookupTable(*lut).size)),
    ),
    reference=reference.stitch_labels,
    kernels=native_kernels(__package__, "labels"),
    differentiable=False,
)


def stitch(
    frames: Sequence[Tensor],
    lut: LookupTable,
    gains: Tensor | None = None,
    affine: Tensor | None = None,
) -> Tensor:
    """Blend one [B, C, H, W] for each camera into [B, C, h, w]. Only the frames get gradients.

    `gains` [B, cameras] multiply the frames. With `affine` [2, C], uint8 frames give the float32
    `affine[0] * blend + affine[1]`.
    """
    return _stitch(list(frames), gains, affine, *lut)


def stitch_labels(maps: Sequence[Tensor], lut: LookupTable, unseen: int) -> Tensor:
    """From a [B, 1, H, W] for each camera, [B, h, w]: the top-weighted camera's nearest label."""
    return _labels(list(maps), unseen, *lut)
