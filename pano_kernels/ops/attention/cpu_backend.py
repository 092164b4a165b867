"""Runs the attention ops on the C++ kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pano_kernels.ops._core import native
from pano_kernels.ops.attention import gram_attention

_FEWEST_PIXELS_A_PART = 256
_SHALLOW = 64  # A deeper matrix is read faster along its rows.


def _flat(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each.flatten(2) for each in tensors]


def _pixels(x: Tensor) -> int:
    return x.shape[2] * x.shape[3]


def attention_sizes(
    query: Tensor, value: Tensor, heads: int, scale: float, operands: int = 0
) -> tuple[Any, ...]:
    """AttentionSizes of csrc/cpu/api.h."""
    widths = query.shape[1] // heads, value.shape[1] // heads
    return len(query), heads, *widths, _pixels(query), _pixels(value), scale, operands


class _Position:
    def forward(
        self, output: Tensor, logsumexp: Tensor, query: Tensor, key: Tensor, value: Tensor,
        heads: int, scale: float,
    ) -> None:  # fmt: skip
        tensors = _flat(query, key, value, output)
        sizes = attention_sizes(query, value, heads, scale)
        native.run_on_cpu(
            "position_forward", [output], sizes, native.views(*tensors), None, logsumexp.data_ptr()
        )

    def backward(
        self, gradients: Sequence[Tensor | None], upstream: Tensor, output: Tensor,
        logsumexp: Tensor, query: Tensor, key: Tensor, value: Tensor, heads: int, scale: float,
    ) -> None:  # fmt: skip
        tensors, wanted = _flat(query, key, value, output), _flat(*gradients, upstream)
        arguments = native.views(*tensors), logsumexp.data_ptr(), native.views(*wanted)
        native.run_on_cpu(
            "position_backward", gradients, attention_sizes(query, value, heads, scale), *arguments
        )


def _gram(left: Tensor, right: Tensor, normalise: bool = False) -> Tensor:
    shape, pixels, tensors = (
        (len(left), left.shape[1], right.shape[1]),
        _pixels(left),
        _flat(left, right),
    )
    parts = max(1, min(-(-torch.get_num_threads() // shape[0]), pixels // _FEWEST_PIXELS_A_PART))
    sums = left.new_empty((parts, *shape), dtype=torch.float32)
    arguments = *native.views(*tensors), left is right and not normalise, parts, sums.data_ptr()
    native.run_on_cpu("gram", [sums], (*shape, pixels, normalise), *arguments)
    return sums


def _mix(
    output: Tensor,
    *terms: tuple[Tensor, Tensor],
    normalise: bool = False,
    through: Tensor | None = None,
    bounded: bool = False,
) -> None:
    operands = _flat(output, through)
    for matrix, x in terms:
        operands += [matrix if matrix.shape[2] <= _SHALLOW else matrix.contiguous(), x.flatten(2)]
    operands += [None] * (6 - len(operands))
    sizes = *terms[0][0].shape, _pixels(output), normalise
    native.run_on_cpu("mix", [output], sizes, native.views(*operands))


position = _Position()
channel = gram_attention.Channel(_gram, _mix)
fast = gram_attention.Fast(_gram, _mix)
