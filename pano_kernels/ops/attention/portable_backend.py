"""Attention on torch's own float32 ops, in linear memory: for Pascal, and where no kernel runs."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import tensors
from pano_kernels.ops.attention import gram_attention
from pano_kernels.ops.attention.reference import NORM_EPS, as_tokens

# The largest chunk of the attention matrix that is materialised, unless a few rows exceed it.
CHUNK_BYTES = 64 * 2**20
_MIN_CHUNK_ROWS = 16


def _matrices(x: Tensor, heads: int) -> Tensor:
    return as_tokens(x, heads).flatten(0, 1)


def _attention_chunks(
    queries: Tensor, keys: Tensor, scale: float
) -> Iterator[tuple[slice, Tensor]]:
    step = max(_MIN_CHUNK_ROWS, CHUNK_BYTES // (4 * len(keys) * keys.shape[2]))
    for start in range(0, queries.shape[2], step):
        rows = slice(start, start + step)
        yield rows, ((queries[..., rows] * scale).mT @ keys).softmax(-1)


def _write(target: Tensor, columns: slice, values: Tensor) -> None:
    part = target.flatten(2)[..., columns]
    part.copy_(values.reshape(part.shape))


class _Position:
    def forward(
        self,
        output: Tensor,
        logsumexp: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        heads: int,
        scale: float,
    ) -> None:
        logsumexp.zero_()  # Unused: the backward pass recomputes whole softmax rows.
        queries, keys, values = (_matrices(each, heads) for each in (query, key, value))
        with tensors.without_autocast(query):
            for rows, weights in _attention_chunks(queries, keys, scale):
                _write(output, rows, values @ weights.mT)

    def backward(
        self,
        gradients: Sequence[Tensor | None],
        grad_output: Tensor,
        output: Tensor,
        logsumexp: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        heads: int,
        scale: float,
    ) -> None:
        grad_query, grad_key, grad_value = gradients
        queries, keys, values, grad_out = (
            _matrices(each, heads) for each in (query, key, value, grad_output)
        )
        key_acc, value_acc = keys.new_zeros(keys.shape), values.new_zeros(values.shape)
        with tensors.without_autocast(query):
            for rows, weights in _attention_chunks(queries, keys, scale):
                if grad_value is not None:
                    value_acc.baddbmm_(grad_out[..., rows], weights)
                if grad_query is None and grad_key is None:
                    continue
                grad_scores = (grad_out[..., rows].mT @ values).mul_(weights)
                grad_scores.addcmul_(weights, grad_scores.sum(-1, keepdim=True), value=-1)
                if grad_query is not None:
                    _write(grad_query, rows, keys @ grad_scores.mT * scale)
                if grad_key is not None:
                    key_acc.baddbmm_(queries[..., rows], grad_scores, alpha=scale)
        for gradient, acc in ((grad_key, key_acc), (grad_value, value_acc)):
            if gradient is not None:
                _write(gradient, slice(None), acc)


def _pixels(x: Tensor, normalise: bool) -> Tensor:
    pixels = _matrices(x, 1)
    return F.normalize(pixels, dim=1, eps=NORM_EPS) if normalise else pixels


def _gram(left: Tensor, right: Tensor, normalise: bool = False) -> Tensor:
    with tensors.without_autocast(left):
        return (_pixels(left, normalise) @ _pixels(right, False).mT)[None]


def _mix(
    output: Tensor,
    *terms: tuple[Tensor, Tensor],
    normalise: bool = False,
    through: Tensor | None = None,
    bounded: bool = False,
) -> None:
    (matrix, x), *others = terms
    with tensors.without_autocast(output):
        acc = matrix @ _pixels(x, normalise)
    for matrix, x in others:
        acc.baddbmm_(matrix, _pixels(x, normalise))
    if through is not None:
        pixels = _pixels(through, False)
        norm = torch.linalg.vector_norm(pixels, dim=1, keepdim=True)
        direction = torch.where(norm >= NORM_EPS, pixels / norm, 0)
        acc -= direction * (direction * acc).sum(1, keepdim=True)
        acc /= norm.clamp(min=NORM_EPS)
    _write(output, slice(None), acc)


position = _Position()
channel = gram_attention.Channel(_gram, _mix)
fast = gram_attention.Fast(_gram, _mix)
