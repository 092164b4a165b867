"""Stitching in plain PyTorch. This defines it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pano_kernels.ops._core import images, sampling, tensors
from pano_kernels.ops.stitch.table import RUN, Table, as_picture


def covered(centre: Tensor, size: Tensor, reach: int) -> Iterator[tuple[Tensor, Tensor]]:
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
    x, y, weight, box_width, box_height = table.fields(dtype)

    # All frames lie end to end in one line, and each entry knows where its own begins.
    line = torch.cat([frame.flatten(2) for frame in frames], 2).to(dtype)
    first = height = width = torch.zeros_like(table.cameras[:, None], dtype=torch.int64)
    for camera, frame in enumerate(frames):
        first = first + (table.cameras[:, None] > camera) * (frame.shape[2] * frame.shape[3])
        height = height + (table.cameras[:, None] == camera) * frame.shape[2]
        width = width + (table.cameras[:, None] == camera) * frame.shape[3]

    means = line.new_zeros(*line.shape[:2], *x.shape)
    columns = list(covered(x, box_width, table.reach[1]))
    for row, row_part in covered(y, box_height, table.reach[0]):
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
    return finished(runs.index_add(2, table.runs(), means), frames[0], affine, table.size)


def finished(runs: Tensor, like: Tensor, affine: Tensor | None, size: Sequence[int]) -> Tensor:
    """The result, from the sums [B, C, runs, RUN]."""
    output = as_picture(runs, size)
    if affine is None:
        output = images.rounded_to(output, like.dtype)
    else:
        output = output * affine[0, :, None, None] + affine[1, :, None, None]
    return output.contiguous(memory_format=tensors.memory_format(like))


def stitch_labels(maps: Sequence[Tensor], unseen: int, *rest: Any) -> Tensor:
    table = Table(*rest)
    x, y, weight = table.samples[:, :3].unbind(1)
    run_of_entry, shape = table.runs(), (table.starts.shape[0] - 1, RUN)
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
    return as_picture(labels, table.size).to(maps[0].dtype).contiguous()
