"""Stitching in plain PyTorch. This defines it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pano_kernels.ops import pictures, sampling, tensors
from pano_kernels.ops.stitch.table import RUN, Table


def _runs(table: Table) -> Tensor:
    """Each entry's run."""
    entries = torch.arange(table.cameras.shape[0], device=table.starts.device, dtype=torch.int32)
    return torch.searchsorted(table.starts, entries, right=True) - 1


def _as_picture(runs: Tensor, table: Table) -> Tensor:
    return runs.flatten(-2)[..., : table.size[0] * table.size[1]].unflatten(-1, table.size)


def _covered(centre: Tensor, size: Tensor, reach: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The pixels under one side of a box, and each one's part of it."""
    whole = centre.floor()
    low = centre - whole + (1 - size) / 2
    for step in range(reach):
        pixel = low.floor() + step
        part = torch.minimum(pixel + 1, low + size) - torch.maximum(pixel, low)
        yield (whole + pixel).long(), part.clamp(min=0) / size


def stitch(
    frames: Sequence[Tensor], gains: Tensor | None, affine: Tensor | None, *rest: Any
) -> Tensor:
    table, dtype = Table(*rest), tensors.compute_dtype(frames[0].dtype)
    x, y, weight, *box = table.samples.to(dtype).unbind(1)
    box_width, box_height = box or [torch.ones_like(x)] * 2

    # All frames lie end to end in one line, and each entry knows where its own begins.
    line = torch.cat([frame.flatten(2) for frame in frames], 2).to(dtype)
    first = height = width = torch.zeros_like(table.cameras[:, None], dtype=torch.int64)
    for camera, frame in enumerate(frames):
        first = first + (table.cameras[:, None] > camera) * (frame.shape[2] * frame.shape[3])
        height = height + (table.cameras[:, None] == camera) * frame.shape[2]
        width = width + (table.cameras[:, None] == camera) * frame.shape[3]

    means = line.new_zeros(*line.shape[:2], *x.shape)
    columns = list(_covered(x, box_width, table.reach[1]))
    for row, row_part in _covered(y, box_height, table.reach[0]):
        row_start = first + row.clamp(min=0).minimum(height - 1) * width
        for column, column_part in columns:
            column = column % width if table.wrap else column.clamp(min=0).minimum(width - 1)
            index = (row_start + column).flatten().expand(*line.shape[:2], -1)
            part = weight * row_part * column_part
            values = line.gather(2, index).unflatten(2, x.shape)
            means = means + torch.where(part > 0, values, 0) * part
    if gains is not None:
        means = means * gains[:, None, table.cameras, None]
    runs = line.new_zeros(*line.shape[:2], table.starts.shape[0] - 1, RUN)
    output = _as_picture(runs.index_add(2, _runs(table), means), table)
    if affine is None:
        output = pictures.rounded_to(output, frames[0].dtype)
    else:
        output = output * affine[0, :, None, None] + affine[1, :, None, None]
    return output.contiguous(memory_format=tensors.memory_format(frames[0]))


def stitch_labels(maps: Sequence[Tensor], unseen: int, *rest: Any) -> Tensor:
    table = Table(*rest)
    x, y, weight = table.samples[:, :3].unbind(1)
    run_of_entry, shape = _runs(table), (table.starts.shape[0] - 1, RUN)
    labels = torch.full((maps[0].shape[0], *shape), unseen, device=x.device)
    heaviest = x.new_zeros(shape)
    for camera, each in enumerate(maps):
        mine = table.cameras[:, None] == camera
        index, _ = sampling.nearest((y, x), (each.shape[2], each.shape[3]), table.wrap)
        index = torch.zeros_like(heaviest, dtype=torch.int64).index_add(
            0, run_of_entry, index * mine
        )
        share = torch.zeros_like(heaviest).index_add(0, run_of_entry, weight * mine)
        labels = torch.where(share > heaviest, each.flatten(1).long()[:, index], labels)
        heaviest = heaviest.maximum(share)
    return _as_picture(labels, table).to(maps[0].dtype).contiguous()
