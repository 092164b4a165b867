"""Runs the deformable ops on the CUDA C++ kernels and cuBLAS, a bounded tile of pixels at a time.

All arithmetic is float32. GEMMs use `out=`, which autocast leaves alone.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pano_kernels.ops._core import native
from pano_kernels.ops.deform import packing, shared_gradients
from pano_kernels.ops.deform.geometry import Geometry, Gradients, describe

TILE_BYTES = 64 * 2**20
_ALIGNED_COLUMNS = 4

Box = tuple[slice, slice, slice, slice]


def _copy_channels(target: Tensor, source: Tensor, runs: int) -> None:
    batch, channels, height, width = source.shape
    views = native.views(target.flatten(2), source.flatten(2))
    sizes = batch, height * width, runs, target.shape[1] // runs, channels // runs
    native.module("cuda").copy_channels((*views, *sizes), native.queue(source))


def _boxes(g: Geometry, pixel_bytes: int) -> Iterator[Box]:
    """Cut the output into even boxes of whole images, else whole rows, else parts of a row."""
    budget = max(1, TILE_BYTES // pixel_bytes)
    cuts = []
    for size in (g.out_width, g.out_height, g.batch):
        count = -(-size // max(1, budget))
        step = -(-size // count)
        cuts.append([slice(start, start + step) for start in range(0, size, step)])
        budget //= size
    for entries, rows, columns in itertools.product(*reversed(cuts)):
        yield entries, slice(None), rows, columns


class _Tile(NamedTuple):
    box: Box
    columns: Tensor  # [groups, pixels, samples]
    description: tuple[Any, ...]  # DeformTile of csrc/cuda/api.h


def _tiles(
    g: Geometry,
    packed: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    planar: bool,
    bias_columns: int = 0,
) -> Iterator[_Tile]:
    """Each box with its im2col buffer, where each group ends in `bias_columns` columns of ones."""
    depth = packed.shape[1] // g.groups * g.taps
    flat = columns = None
    for box in _boxes(g, 4 * (g.groups * (depth + bias_columns) + g.out_channels)):
        offsets = offset[box]
        batch, _, height, width = offsets.shape
        pixels = batch * height * width
        if columns is None or columns.shape[1] != pixels:
            size = pixels * g.groups * (depth + bias_columns)
            if flat is None:  # The first box is the largest.
                flat = packed.new_empty(size, dtype=torch.float32)
            columns = _by_group(flat[:size], g.groups, pixels, planar)
            if bias_columns:
                columns[..., depth:] = 1
        description = (
            g._replace(batch=batch, out_height=height, out_width=width),
            box[2].start, box[3].start, g.segment, packing.padded_segment(g), planar,
            depth + bias_columns, native.view(packed[box[0]]), native.view(offsets),
            _view(mask, box),
            native.view(columns),
        )  # fmt: skip
        yield _Tile(box, columns, description)


def _view(tensor: Tensor | None, box: Box) -> native.View | None:
    return None if tensor is None else native.view(tensor[box])


def _by_group(flat: Tensor, groups: int, pixels: int, planar: bool) -> Tensor:
    """[groups, pixels, channels] over memory that is pixel by pixel, unless planar."""
    if planar:
        return flat.view(groups, -1, pixels).mT
    return flat.view(pixels, groups, -1).transpose(0, 1)


def _as_matrix(part: Tensor, groups: int) -> tuple[Tensor, Tensor | None]:
    """A box of outputs as float32 [groups, pixels, channels].

    If no view has that layout, this is a staging buffer, also returned as [B, C, h, w] to copy.
    """
    batch, channels, height, width = part.shape
    planar = part.stride(3) <= part.stride(1)
    if part.dtype == torch.float32:
        if (
            planar
            and batch == 1
            and part[0, 0].is_contiguous()
            and part.stride(1) >= height * width
        ):
            return part.view(groups, -1, height * width).mT, None
        if part.is_contiguous(memory_format=torch.channels_last):
            flat = part.permute(0, 2, 3, 1).view(-1)
            return _by_group(flat, groups, batch * height * width, False), None
    flat = part.new_empty(part.numel(), dtype=torch.float32)
    if planar:
        staging = flat.view(channels, batch, height, width).transpose(0, 1)
    else:
        staging = flat.view(batch, height, width, channels).permute(0, 3, 1, 2)
    return _by_group(flat, groups, batch * height * width, planar), staging


def _rows(packed_weight: Tensor, g: Geometry) -> Tensor:
    return packed_weight.permute(0, 2, 3, 1).reshape(g.groups, g.out_channels // g.groups, -1)


def forward(
    output: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Sequence[int],
    wrap: bool,
) -> None:
    g = describe(input, offset, weight, window, wrap)
    planar = packing.is_planar(g, offset)
    packed = packing.pack(input, g, _copy_channels, planar)
    matrix, bias_columns = _rows(packing.pack(weight, g, _copy_channels), g).float(), 0
    if bias is not None:
        # The GEMM adds the bias, through a column of ones, and so saves a pass over the output.
        bias_columns = _ALIGNED_COLUMNS
        zeros = matrix.new_zeros(*matrix.shape[:2], bias_columns - 1)
        matrix = torch.cat([matrix, bias.reshape(g.groups, -1, 1), zeros], 2)
    for tile in _tiles(g, packed, offset, mask, planar, bias_columns):
        native.module("cuda").deform_sample(tile.description, native.queue(input))
        result, staging = _as_matrix(output[tile.box], g.groups)
        torch.bmm(tile.columns, matrix.mT, out=result)
        if staging is not None:
            output[tile.box] = staging


def backward(
    results: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Sequence[int],
    wrap: bool,
) -> None:
    g = describe(input, offset, weight, window, wrap)
    grads = shared_gradients.fill(Gradients(*results), grad_output, offset, weight, mask, g)
    scatters = grads.input is not None or grads.offset is not None or grads.mask is not None
    if not scatters and grads.weight is None:
        return
    kernels, queue, planar = (
        native.module("cuda"),
        native.queue(input),
        packing.is_planar(g, offset),
    )
    packed = packing.pack(input, g, _copy_channels, planar)
    matrix = _rows(packing.pack(weight, g, _copy_channels), g).float()
    input_acc = None if grads.input is None else packing.accumulator(grads.input, g, planar)
    weight_acc = None if grads.weight is None else packing.accumulator(grads.weight, g)
    vector_atomics = has_vector_atomics(input.device)

    for tile in _tiles(g, packed, offset, mask, planar):
        grad_matrix, staging = _as_matrix(grad_output[tile.box], g.groups)
        if staging is not None:
            staging.copy_(grad_output[tile.box])
        if scatters:
            torch.bmm(grad_matrix, matrix, out=tile.columns)
            acc_view = None if input_acc is None else native.view(input_acc[tile.box[0]])
            position_grads = _view(grads.offset, tile.box), _view(grads.mask, tile.box)
            wanted = (acc_view, *position_grads, weight_acc is not None, vector_atomics)
            kernels.deform_scatter(tile.description, wanted, queue)
        else:
            kernels.deform_sample(tile.description, queue)
        if weight_acc is not None:
            _rows(weight_acc, g).baddbmm_(grad_matrix.mT, tile.columns)

    packing.unpack(grads.input, input_acc, g, _copy_channels)
    packing.unpack(grads.weight, weight_acc, g, _copy_channels)


def has_vector_atomics(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
