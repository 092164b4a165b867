"""Channel and fast attention, written once over the two products that each backend supplies.

Both ops sum the pixels into a small float32 matrix, and apply a matrix to each pixel.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Gram(Protocol):
    def __call__(self, left: Tensor, right: Tensor, unit: bool = False) -> Tensor:
        """Σ over pixels of left · rightᵀ, in float32 parts [parts, B, left's C, right's C].

        With `unit`, each pixel of `left` is first scaled to unit length.
        """


class Mix(Protocol):
    def __call__(
        self,
        output: Tensor,
        *terms: tuple[Tensor, Tensor],
        unit: bool = False,
        through: Tensor | None = None,
        bounded: bool = False,
    ) -> None:
        """Fill `output` with the sum of matrix · map at each pixel, over one or two terms.

        With `unit`, each pixel of the map is first scaled to unit length. With `through`, the sum
        is a gradient of that map's unit pixels, and is taken back to the map. `bounded` promises
        that the matrices fit half precision.
        """


class Channel(NamedTuple):
    gram: Gram
    mix: Mix

    def forward(self, output: Tensor, weights: Tensor, x: Tensor) -> None:
        torch.softmax(self.gram(x, x).sum(0).neg_(), -1, out=weights)
        self.mix(output, (weights, x), bounded=True)

    def backward(
        self, gradients: Sequence[Tensor], grad_output: Tensor, weights: Tensor, x: Tensor
    ) -> None:
        grad_weights = self.gram(grad_output, x).sum(0)
        mean = (grad_weights * weights).sum(-1, keepdim=True)
        grad_gram = (mean - grad_weights).mul_(weights)
        self.mix(gradients[0], (weights.mT, grad_output), (grad_gram + grad_gram.mT, x))


class Fast(NamedTuple):
    gram: Gram
    mix: Mix

    def forward(
        self, output: Tensor, summary: Tensor, query: Tensor, key: Tensor, value: Tensor,
        averaged: bool,
    ) -> None:  # fmt: skip
        torch.sum(self.gram(key, value, unit=True), 0, out=summary)
        if averaged:
            summary /= key.shape[2] * key.shape[3]
        self.mix(output, (summary.mT, query), unit=True)

    def backward(
        self,
        gradients: Sequence[Tensor | None],
        grad_output: Tensor,
        summary: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        averaged: bool,
    ) -> None:
        grad_query, grad_key, grad_value = gradients
        if grad_query is not None:
            self.mix(grad_query, (summary, grad_output), through=query)
        if grad_key is None and grad_value is None:
            return
        grad_summary = self.gram(query, grad_output, unit=True).sum(0)
        if averaged:
            grad_summary /= key.shape[2] * key.shape[3]
        if grad_key is not None:
            self.mix(grad_key, (grad_summary, value), through=key)
        if grad_value is not None:
            self.mix(grad_value, (grad_summary.mT, key), unit=True)
