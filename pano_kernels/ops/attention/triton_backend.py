"""Runs the attention ops on the Triton kernels. Maps here are [B, C, pixels]."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pano_kernels.ops._core import triton_launch
from pano_kernels.ops._core.triton_launch import blocks_of, strides
from pano_kernels.ops.attention import summaries, triton_tuning
from pano_kernels.ops.attention.triton_tuning import Heads, Matrix

_LARGE_TILE = 128
_FEWEST_PIXELS_A_PART = 128


def _traits(*maps: Tensor) -> tuple[bool, bool, bool, bool, bool]:
    """(planar, half, tf32, wide, roomy)."""
    dtype, planar = maps[0].dtype, maps[0].stride(2) == 1
    wide = triton_launch.needs_wide_indices(*maps)
    return (
        planar,
        dtype != torch.float32,
        triton_launch.allows_tf32(dtype),
        wide,
        triton_launch.is_roomy(maps[0].device),
    )


def _parts(programs: int, walked: Tensor) -> int:
    """Into how many parts to cut a walk over pixels, so that two waves of programs fill the GPU."""
    wanted = 2 * triton_launch.multiprocessors(walked.device) // programs
    return max(1, min(wanted, walked.shape[2] // _FEWEST_PIXELS_A_PART))


def _float_map(like: Tensor, parts: int) -> Tensor:
    batch, channels, pixels = like.shape
    if like.stride(2) == 1:
        return like.new_empty((parts * batch, channels, pixels), dtype=torch.float32)
    return like.new_empty((parts * batch, pixels, channels), dtype=torch.float32).mT


@contextlib.contextmanager
def _summed_into(result: Tensor, parts: int) -> Iterator[Tensor]:
    """Room for the parts of a result, one batch after another."""
    if parts == 1:
        yield result
    else:
        yield (room := _float_map(result, parts))
        result.copy_(room.unflatten(0, (parts, -1)).sum(0))


def _attend(
    output: Tensor, own: Tensor, other: Tensor, values: Tensor, log_sums: Tensor,
    layer: Heads, scale: float,
) -> None:  # fmt: skip
    maps, owners = len(own) * layer.heads, own.shape[2]
    programs = maps * blocks_of(owners, _LARGE_TILE) * blocks_of(layer.channels, _LARGE_TILE)
    parts = 1 if layer.own_queries else _parts(programs, other)
    small = programs * parts < 4 * triton_launch.multiprocessors(own.device)
    with _summed_into(output, parts) as target:
        triton_tuning.attend(
            (own, other, values, target, log_sums),
            (*strides(own, other, values, target), scale, maps, parts, owners, other.shape[2]),
            layer._replace(small=small),
        )


def _score_gradients(
    own: tuple[Tensor, Tensor, Tensor], other: tuple[Tensor, Tensor, Tensor | None],
    statistics: tuple[Tensor, Tensor], layer: Heads, scale: float,
) -> None:  # fmt: skip
    """A side is its queries or keys, its values, and the gradient to fill."""
    maps, owners, others = len(own[0]) * layer.heads, own[0].shape[2], other[0].shape[2]
    parts = _parts(maps * blocks_of(owners, _LARGE_TILE), other[0])
    sums = None if other[2] is None else _float_map(other[2], 1).zero_()
    with _summed_into(own[2], parts) as target:
        read = own[0], other[0], own[1], other[1]
        triton_tuning.score_gradients(
            (*read, *statistics, target, sums),
            (*strides(*read, target, sums), scale, maps, parts, owners, others),
            layer,
        )
    if other[2] is not None and sums is not None:
        other[2].copy_(sums)


def _heads(heads: int, query: Tensor, value: Tensor, *others: Tensor) -> Heads:
    traits = _traits(value, query, *others)
    return Heads(heads, query.shape[1] // heads, value.shape[1] // heads, True, *traits, False)


class _Position:
    def forward(
        self, output: Tensor, log_sums: Tensor, query: Tensor, key: Tensor, value: Tensor,
        heads: int, scale: float,
    ) -> None:  # fmt: skip
        output, query, key, value = (each.flatten(2) for each in (output, query, key, value))
        _attend(
            output, query, key, value, log_sums, _heads(heads, query, value, key, output), scale
        )

    def backward(
        self, gradients: Sequence[Tensor | None], upstream: Tensor, output: Tensor,
        log_sums: Tensor, query: Tensor, key: Tensor, value: Tensor, heads: int, scale: float,
    ) -> None:  # fmt: skip
        grad_query, grad_key, grad_value = (
            each if each is None else each.flatten(2) for each in gradients
        )
        upstream, output, query, key, value = (
            each.flatten(2) for each in (upstream, output, query, key, value)
        )
        by_queries = _heads(heads, query, value, key, output, upstream)
        by_keys = by_queries._replace(own_queries=False)
        if grad_value is not None:
            _attend(grad_value, key, query, upstream, log_sums, by_keys, scale)
        if grad_query is None and grad_key is None:
            return
        means = torch.empty_like(log_sums)
        sizes = len(query) * heads, query.shape[2]
        triton_tuning.mean_gradients(
            (output, upstream, means), (*strides(output, upstream), *sizes), by_queries
        )
        # One pass gives both gradients, but the second by atomic adds, whose order varies.
        ordered = torch.are_deterministic_algorithms_enabled()
        if grad_key is not None:
            other = query, upstream, None if ordered else grad_query
            _score_gradients((key, value, grad_key), other, (log_sums, means), by_keys, scale)
        if grad_query is not None and (ordered or grad_key is None):
            own = query, upstream, grad_query
            _score_gradients(own, (key, value, None), (log_sums, means), by_queries, scale)


def _gram(left: Tensor, right: Tensor, unit: bool = False) -> Tensor:
    symmetric = left is right and not unit
    left, right = left.flatten(2), right.flatten(2)
    (batch, rows, pixels), columns = left.shape, right.shape[1]
    parts = _parts(batch * blocks_of(rows, _LARGE_TILE) * blocks_of(columns, _LARGE_TILE), left)
    sums = left.new_empty((parts, batch, rows, columns), dtype=torch.float32)
    layer = Matrix(rows, columns, unit, symmetric, *_traits(left, right, sums[0]))
    triton_tuning.gram((left, right, sums), (*strides(left, right), batch, parts, pixels), layer)
    return sums


def _mix(
    output: Tensor,
    *terms: tuple[Tensor, Tensor],
    unit: bool = False,
    through: Tensor | None = None,
    bounded: bool = False,
) -> None:
    maps = [output.flatten(2)]
    for matrix, map in terms:
        maps += [(matrix.to(map.dtype) if bounded else matrix).mT, map.flatten(2)]
    batch, rows, pixels = maps[0].shape
    layer = Matrix(rows, maps[2].shape[1], unit, False, *_traits(*maps))
    absent = [None] * (5 - len(maps))
    operands = *maps, *absent, None if through is None else through.flatten(2)
    triton_tuning.mix(operands, (*strides(*operands), batch, pixels), layer)


position = _Position()
channel = summaries.Channel(_gram, _mix)
fast = summaries.Fast(_gram, _mix)
