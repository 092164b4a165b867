"""Attention on torch's own float32 ops, in linear memory: for Pascal, and where no kernel runs."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import tensors
from pano_kernels.ops.attention import summaries
from pano_kernels.ops.attention.reference import SHORTEST_NORM, as_tokens

# The most of the attention table that exists at once, unless a few rows of it are more.
TABLE_BYTES = 64 * 2**20
_FEWEST_ROWS = 16


def _matrices(map: Tensor, heads: int) -> Tensor:
    return as_tokens(map, heads).flatten(0, 1)


def _table_rows(queries: Tensor, keys: Tensor, scale: float) -> Iterator[tuple[slice, Tensor]]:
    step = max(_FEWEST_ROWS, TABLE_BYTES // (4 * len(keys) * keys.shape[2]))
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
        log_sums: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        heads: int,
        scale: float,
    ) -> None:
        log_sums.zero_()  # Whole rows of the table need none.
        queries, keys, values = (_matrices(each, heads) for each in (query, key, value))
        with tensors.without_autocast(query):
            for rows, weights in _table_rows(queries, keys, scale):
                _write(output, rows, values @ weights.mT)

    def backward(
        self,
        gradients: Sequence[Tensor | None],
        grad_output: Tensor,
        output: Tensor,
        log_sums: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        heads: int,
        scale: float,
    ) -> None:
        grad_query, grad_key, grad_value = gradients
        queries, keys, values, upstream = (
            _matrices(each, heads) for each in (query, key, value, grad_output)
        )
        key_sums, value_sums = keys.new_zeros(keys.shape), values.new_zeros(values.shape)
        with tensors.without_autocast(query):
            for rows, weights in _table_rows(queries, keys, scale):
                if grad_value is not None:
                    value_sums.baddbmm_(upstream[..., rows], weights)
                if grad_query is None and grad_key is None:
                    continue
                grad_scores = (upstream[..., rows].mT @ values).mul_(weights)
                grad_scores.addcmul_(weights, grad_scores.sum(-1, keepdim=True), value=-1)
                if grad_query is not None:
                    _write(grad_query, rows, keys @ grad_scores.mT * scale)
                if grad_key is not None:
                    key_sums.baddbmm_(queries[..., rows], grad_scores, alpha=scale)
        for gradient, sums in ((grad_key, key_sums), (grad_value, value_sums)):
            if gradient is not None:
                _write(gradient, slice(None), sums)


def _pixels(map: Tensor, unit: bool) -> Tensor:
    pixels = _matrices(map, 1)
    return F.normalize(pixels, dim=1, eps=SHORTEST_NORM) if unit else pixels


def _gram(left: Tensor, right: Tensor, unit: bool = False) -> Tensor:
    with tensors.without_autocast(left):
        return (_pixels(left, unit) @ _pixels(right, False).mT)[None]


def _mix(
    output: Tensor,
    *terms: tuple[Tensor, Tensor],
    unit: bool = False,
    through: Tensor | None = None,
    bounded: bool = False,
) -> None:
    (matrix, map), *others = terms
    with tensors.without_autocast(output):
        total = matrix @ _pixels(map, unit)
    for matrix, map in others:
        total.baddbmm_(matrix, _pixels(map, unit))
    if through is not None:
        pixels = _pixels(through, False)
        norm = torch.linalg.vector_norm(pixels, dim=1, keepdim=True)
        direction = torch.where(norm >= SHORTEST_NORM, pixels / norm, 0)
        total -= direction * (direction * total).sum(1, keepdim=True)
        total /= norm.clamp(min=SHORTEST_NORM)
    _write(output, slice(None), total)


position = _Position()
channel = summaries.Channel(_gram, _mix)
fast = summaries.Fast(_gram, _mix)
