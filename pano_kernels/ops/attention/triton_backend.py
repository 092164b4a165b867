"""Runs the attention ops on the Triton kernels. Tensors here are [B, C, pixels]."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pano_kernels.ops._core import triton_launch
from pano_kernels.ops._core.triton_launch import cdiv, strides
from pano_kernels.ops.attention import gram_attention, triton_tuning
from pano_kernels.ops.attention.triton_tuning import AttentionLayer, GemmLayer

_LARGE_TILE = 128
_MIN_PIXELS_PER_SPLIT = 128


def _traits(*tensors: Tensor) -> tuple[bool, bool, bool, bool, bool]:
    """(planar, half, tf32, int64_indices, large_smem)."""
    dtype, planar = tensors[0].dtype, tensors[0].stride(2) == 1
    int64_indices = triton_launch.needs_int64_indices(*tensors)
    return (
        planar,
        dtype != torch.float32,
        triton_launch.allows_tf32(dtype),
        int64_indices,
        triton_launch.has_large_smem(tensors[0].device),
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


def _attend(
    output: Tensor, outer: Tensor, inner: Tensor, values: Tensor, logsumexp: Tensor,
    layer: AttentionLayer, scale: float,
) -> None:  # fmt: skip
    batch_heads, outer_len = len(outer) * layer.heads, outer.shape[2]
    programs = batch_heads * cdiv(outer_len, _LARGE_TILE) * cdiv(layer.channels, _LARGE_TILE)
    splits = 1 if layer.outer_queries else _split_count(programs, inner)
    small = programs * splits < 4 * triton_launch.sm_count(outer.device)
    sizes = batch_heads, splits, outer_len, inner.shape[2]
    with _split_k_output(output, splits) as target:
        triton_tuning.attend(
            (outer, inner, values, target, logsumexp),
            (*strides(outer, inner, values, target), scale, *sizes),
            layer._replace(small=small),
        )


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
        self, output: Tensor, logsumexp: Tensor, query: Tensor, key: Tensor, value: Tensor,
        heads: int, scale: float,
    ) -> None:  # fmt: skip
        output, query, key, value = (each.flatten(2) for each in (output, query, key, value))
        _attend(
            output, query, key, value, logsumexp, _heads(heads, query, value, key, output), scale
        )

    def backward(
        self, gradients: Sequence[Tensor | None], grad_output: Tensor, output: Tensor,
        logsumexp: Tensor, query: Tensor, key: Tensor, value: Tensor, heads: int, scale: float,
    ) -> None:  # fmt: skip
        grad_query, grad_key, grad_value = (
            each if each is None else each.flatten(2) for each in gradients
        )
        grad_output, output, query, key, value = (
            each.flatten(2) for each in (grad_output, output, query, key, value)
        )
        by_queries = _heads(heads, query, value, key, output, grad_output)
        by_keys = by_queries._replace(outer_queries=False)
        if grad_value is not None:
            _attend(grad_value, key, query, grad_output, logsumexp, by_keys, scale)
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
    tensors = [output.flatten(2)]
    for matrix, x in terms:
        tensors += [(matrix.to(x.dtype) if bounded else matrix).mT, x.flatten(2)]
    batch, rows, pixels = tensors[0].shape
    layer = GemmLayer(rows, tensors[2].shape[1], normalise, False, *_traits(*tensors))
    absent = [None] * (5 - len(tensors))
    operands = *tensors, *absent, None if through is None else through.flatten(2)
    triton_tuning.mix(operands, (*strides(*operands), batch, pixels), layer)


position = _Position()
channel = gram_attention.Channel(_gram, _mix)
fast = gram_attention.Fast(_gram, _mix)
