"""Stitching in plain PyTorch. This defines it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pano_kernels.ops._core import images, sampling, tensors
from pano_kernels.ops.stitch.lookup_table import RUN, LookupTable, as_image


def box_taps(centre: Tensor, size: Tensor, reach: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The taps of a box filter along one axis: each pixel, and its weight."""
    whole = centre.floor()
    low = centre - whole + (1 - size) / 2
    for step in range(reach):
        pixel = low.floor() + step
        part = torch.minimum(pixel + 1, low + size) - torch.maximum(pixel, low)
        yield (whole + pixel).long(), part.clamp(min=0) / size


def stitch(
    frames: Sequence[Tensor], gains: Tensor | None, affine: Tensor | None, *rest: Any
) -> Tensor:
    lut, dtype = LookupTable(*rest), tensors.compute_dtype(frames[0].dtype)
    x, y, weight, box_width, box_height = lut.fields(dtype)

    # The frames are flattened and concatenated, and each entry has its frame's offset.
    flat_frames = torch.cat([frame.flatten(2) for frame in frames], 2).to(dtype)
    first = height = width = torch.zeros_like(lut.cameras[:, None], dtype=torch.int64)
    for camera, frame in enumerate(frames):
        first = first + (lut.cameras[:, None] > camera) * (frame.shape[2] * frame.shape[3])
        height = height + (lut.cameras[:, None] == camera) * frame.shape[2]
        width = width + (lut.cameras[:, None] == camera) * frame.shape[3]

    means = flat_frames.new_zeros(*flat_frames.shape[:2], *x.shape)
    columns = list(box_taps(x, box_width, lut.reach[1]))
    for row, row_weight in box_taps(y, box_height, lut.reach[0]):
        row_start = first + row.clamp(min=0).minimum(height - 1) * width
        for column, column_weight in columns:
            column = column % width if lut.wrap else column.clamp(min=0).minimum(width - 1)
            index = (row_start + column).flatten().expand(*flat_frames.shape[:2], -1)
            part = weight * row_weight * column_weight
            values = flat_frames.gather(2, index).unflatten(2, x.shape)
            means = means + torch.where(part > 0, values, 0) * part
    if gains is not None:
        means = means * gains[:, None, lut.cameras, None]
    runs = flat_frames.new_zeros(*flat_frames.shape[:2], lut.starts.shape[0] - 1, RUN)
    return epilogue(runs.index_add(2, lut.runs(), means), frames[0], affine, lut.size)


def epilogue(runs: Tensor, like: Tensor, affine: Tensor | None, size: Sequence[int]) -> Tensor:
    """The result, from the accumulators [B, C, runs, RUN]."""
    output = as_image(runs, size)
    if affine is None:
        output = images.round_to(output, like.dtype)
    else:
        output = output * affine[0, :, None, None] + affine[1, :, None, None]
    return output.contiguous(memory_format=tensors.memory_format(like))


def stitch_labels(maps: Sequence[Tensor], unseen: int, *rest: Any) -> Tensor:
    lut = LookupTable(*rest)
    x, y, weight = lut.samples[:, :3].unbind(1)
    run_of_entry, shape = lut.runs(), (lut.starts.shape[0] - 1, RUN)
    labels = torch.full((maps[0].shape[0], *shape), unseen, device=x.device)
    max_weight = x.new_zeros(shape)
    for camera, each in enumerate(maps):
        of_camera = lut.cameras[:, None] == camera
        index, _ = sampling.nearest((y, x), (each.shape[2], each.shape[3]), lut.wrap)
        index = torch.zeros_like(max_weight, dtype=torch.int64).index_add(
            0, run_of_entry, index * of_camera
        )
        camera_weight = torch.zeros_like(max_weight).index_add(0, run_of_entry, weight * of_camera)
        labels = torch.where(camera_weight > max_weight, each.flatten(1).long()[:, index], labels)
        max_weight = max_weight.maximum(camera_weight)
    return as_image(labels, lut.size).to(maps[0].dtype).contiguous()
