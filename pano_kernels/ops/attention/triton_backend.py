"""Runs the attention ops on the Triton kernels. Tensors here are [B, C, pixels]."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pano_kernels.ops._core import tensors, triton_launch
from pano_kernels.ops._core.triton_copy import copy_channels
from pano_kernels.ops._core.triton_launch import cdiv, strides
from pano_kernels.ops.attention import gram_attention, triton_tuning
from pano_kernels.ops.attention.triton_tuning import AttentionLayer, GemmLayer

_LARGE_TILE = 128
_MIN_PIXELS_PER_SPLIT = 128
_MIN_PIXELS_TO_REPACK = 512


def _traits(*operands: Tensor) -> tuple[bool, bool, bool, bool, bool]:
    """(planar, half, tf32, int64_indices, large_smem)."""
    dtype, planar = operands[0].dtype, operands[0].stride(2) == 1
    int64_indices = triton_launch.needs_int64_indices(*operands)
    return (
        planar,
        dtype != torch.float32,
        triton_launch.allows_tf32(dtype),
        int64_indices,
        triton_launch.has_large_smem(operands[0].device),
    )


def _split_count(programs: int, streamed: Tensor) -> int:
    """The split-K factor of a loop over pixels, so that two waves of programs fill the GPU."""
    wanted = 2 * triton_launch.sm_count(streamed.device) // programs
    return max(1, min(wanted, streamed.shape[2] // _MIN_PIXELS_PER_SPLIT))


def _empty_partials(like: Tensor, splits: int) -> Tensor:
    batch, channels, pixels = like.shape
    if like.stride(2) == 1:
        return like.new_empty((splits * batch, channels, pixels), dtype=torch.float32)
    return like.new_empty((splits * batch, pixels, channels), dtype=torch.float32).mT


@contextlib.contextmanager
def _split_k_output(result: Tensor, splits: int) -> Iterator[Tensor]:
    """A workspace for split-K partials, stacked along the batch, that is reduced into `result`."""
    if splits == 1:
        yield result
    else:
        yield (workspace := _empty_partials(result, splits))
        result.copy_(workspace.unflatten(0, (splits, -1)).sum(0))


def _key_splits(layer: AttentionLayer, batch_heads: int, queries: int, keys: Tensor) -> int:
    """Only wide values are worth it, since narrow ones have small tiles to fill the GPU with."""
    programs = batch_heads * cdiv(queries, _LARGE_TILE) * cdiv(layer.channels, 2 * _LARGE_TILE)
    wanted = triton_launch.sm_count(keys.device) // programs if layer.channels > _LARGE_TILE else 1
    return max(1, min(wanted, keys.shape[2] // (4 * _MIN_PIXELS_PER_SPLIT)))


def _attend(
    output: Tensor, outer: Tensor, inner: Tensor, values: Tensor, logsumexp: Tensor | None,
    layer: AttentionLayer, scale: float, splits: int, bias: Tensor | None = None,
) -> None:  # fmt: skip
    batch_heads, outer_len = len(outer) * layer.heads, outer.shape[2]
    programs = batch_heads * cdiv(outer_len, _LARGE_TILE) * cdiv(layer.channels, _LARGE_TILE)
    small = programs * splits < 4 * triton_launch.sm_count(outer.device)
    triton_tuning.attend(
        (outer, inner, values, output, logsumexp, bias),
        (
            *strides(outer, inner, values, output, bias),
            *(scale, batch_heads, splits, outer_len, inner.shape[2]),
        ),
        layer._replace(small=small, peeled=layer.half and scale > 0 and bias is None),
    )


def _for_wide_loads(x: Tensor) -> Tensor:
    """Planes of an odd size start off a vector's boundary, so they are repacked once."""
    pixels = x.shape[2] * x.shape[3]
    if x.stride(1) != 1 and pixels % 16 and pixels >= _MIN_PIXELS_TO_REPACK:
        packed = torch.empty_like(x, memory_format=torch.channels_last)
        copy_channels(packed, tensors.dense(x), 1)
        x = packed
    return x.flatten(2)


def _score_gradients(
    outer: tuple[Tensor, Tensor, Tensor], inner: tuple[Tensor, Tensor, Tensor | None],
    statistics: tuple[Tensor, Tensor], layer: AttentionLayer, scale: float,
) -> None:  # fmt: skip
    """Each operand is its queries or keys, its values, and the gradient to fill."""
    batch_heads = len(outer[0]) * layer.heads
    outer_len, inner_len = outer[0].shape[2], inner[0].shape[2]
    splits = _split_count(batch_heads * cdiv(outer_len, _LARGE_TILE), inner[0])
    inner_acc = None if inner[2] is None else _empty_partials(inner[2], 1).zero_()
    sizes = batch_heads, splits, outer_len, inner_len
    with _split_k_output(outer[2], splits) as target:
        inputs = outer[0], inner[0], outer[1], inner[1]
        triton_tuning.score_gradients(
            (*inputs, *statistics, target, inner_acc),
            (*strides(*inputs, target, inner_acc), scale, *sizes),
            layer,
        )
    if inner[2] is not None and inner_acc is not None:
        inner[2].copy_(inner_acc)


def _heads(heads: int, query: Tensor, value: Tensor, *others: Tensor) -> AttentionLayer:
    traits = _traits(value, query, *others)
    return AttentionLayer(
        heads, query.shape[1] // heads, value.shape[1] // heads, True, *traits, False
    )


class _Position:
    def forward(
        self, output: Tensor, logsumexp: Tensor | None, query: Tensor, key: Tensor, value: Tensor,
        heads: int, scale: float, bias: Tensor | None = None,
    ) -> None:  # fmt: skip
        output, query = output.flatten(2), query.flatten(2)
        key, value = _for_wide_loads(key), _for_wide_loads(value)
        layer, (batch, _, queries) = _heads(heads, query, value, key, output), query.shape
        bias = None if bias is None else bias.expand(batch, heads, -1, -1)
        if (splits := _key_splits(layer, batch * heads, queries, key)) == 1:
            _attend(output, query, key, value, logsumexp, layer, scale, 1, bias)
            return
        partials = _empty_partials(output, splits)
        totals = partials.new_empty(splits * batch * heads * queries)
        _attend(partials, query, key, value, totals, layer, scale, splits, bias)
        triton_tuning.merge(
            (partials, totals, output, logsumexp),
            (*strides(partials, output), splits, batch * heads, queries),
            layer,
        )

    def backward(
        self, gradients: Sequence[Tensor | None], grad_output: Tensor, output: Tensor,
        logsumexp: Tensor, query: Tensor, key: Tensor, value: Tensor, heads: int, scale: float,
    ) -> None:  # fmt: skip
        grad_query, grad_key, grad_value = (
            each if each is None else each.flatten(2) for each in gradients
        )
        grad_output, query, key, value = map(_for_wide_loads, (grad_output, query, key, value))
        output = output.flatten(2)
        by_queries = _heads(heads, query, value, key, output, grad_output)
        by_keys = by_queries._replace(outer_queries=False)
        if grad_value is not None:
            blocks = cdiv(key.shape[2], _LARGE_TILE) * cdiv(by_keys.channels, _LARGE_TILE)
            splits = _split_count(len(key) * heads * blocks, query)
            with _split_k_output(grad_value, splits) as target:
                _attend(target, key, query, grad_output, logsumexp, by_keys, scale, splits)
        if grad_query is None and grad_key is None:
            return
        delta = torch.empty_like(logsumexp)
        sizes = len(query) * heads, query.shape[2]
        triton_tuning.mean_gradients(
            (output, grad_output, delta), (*strides(output, grad_output), *sizes), by_queries
        )
        # One pass gives both gradients, but the second by atomic adds, whose order varies.
        deterministic = torch.are_deterministic_algorithms_enabled()
        if grad_key is not None:
            inner = query, grad_output, None if deterministic else grad_query
            _score_gradients((key, value, grad_key), inner, (logsumexp, delta), by_keys, scale)
        if grad_query is not None and (deterministic or grad_key is None):
            outer = query, grad_output, grad_query
            _score_gradients(outer, (key, value, None), (logsumexp, delta), by_queries, scale)


def _gram(left: Tensor, right: Tensor, normalise: bool = False) -> Tensor:
    symmetric = left is right and not normalise
    left, right = left.flatten(2), right.flatten(2)
    (batch, rows, pixels), columns = left.shape, right.shape[1]
    splits = _split_count(batch * cdiv(rows, _LARGE_TILE) * cdiv(columns, _LARGE_TILE), left)
    partials = left.new_empty((splits, batch, rows, columns), dtype=torch.float32)
    layer = GemmLayer(rows, columns, normalise, symmetric, *_traits(left, right, partials[0]))
    triton_tuning.gram(
        (left, right, partials), (*strides(left, right), batch, splits, pixels), layer
    )
    return partials


def _mix(
    output: Tensor,
    *terms: tuple[Tensor, Tensor],
    normalise: bool = False,
    through: Tensor | None = None,
    bounded: bool = False,
) -> None:
    given = [output.flatten(2)]
    for matrix, x in terms:
        given += [(matrix.to(x.dtype) if bounded else matrix).mT, x.flatten(2)]
    batch, rows, pixels = given[0].shape
    layer = GemmLayer(rows, given[2].shape[1], normalise, False, *_traits(*given))
    absent = [None] * (5 - len(given))
    operands = *given, *absent, None if through is None else through.flatten(2)
    triton_tuning.mix(operands, (*strides(*operands), batch, pixels), layer)


position = _Position()
channel = gram_attention.Channel(_gram, _mix)
fast = gram_attention.Fast(_gram, _mix)
