"""Channel and fast attention, written once over the two GEMMs that each backend supplies.

Both ops reduce the pixels to a small float32 Gram matrix, and then mix each pixel's channels with a
matrix, as a 1×1 convolution does.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Gram(Protocol):
    def __call__(self, left: Tensor, right: Tensor, normalise: bool = False) -> Tensor:
        """left · rightᵀ over pixels, as float32 split-K partials [splits, B, left's C, right's C].

        With `normalise`, each pixel of `left` is first L2-normalised.
        """


class Mix(Protocol):
    def __call__(
        self,
        output: Tensor,
        *terms: tuple[Tensor, Tensor],
        normalise: bool = False,
        through: Tensor | None = None,
        bounded: bool = False,
    ) -> None:
        """Fill `output` with the sum of matrix · input at each pixel, over one or two terms.

        With `normalise`, each input pixel is first L2-normalised. With `through`, the sum is the
        gradient of that tensor's normalised pixels, and is backpropagated through the
        normalisation. `bounded` promises that the matrices fit half precision.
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
        self, output: Tensor, context: Tensor, query: Tensor, key: Tensor, value: Tensor,
        averaged: bool,
    ) -> None:  # fmt: skip
        torch.sum(self.gram(key, value, normalise=True), 0, out=context)
        if averaged:
            context /= key.shape[2] * key.shape[3]
        self.mix(output, (context.mT, query), normalise=True)

    def backward(
        self,
        gradients: Sequence[Tensor | None],
        grad_output: Tensor,
        context: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        averaged: bool,
    ) -> None:
        grad_query, grad_key, grad_value = gradients
        if grad_query is not None:
            self.mix(grad_query, (context, grad_output), through=query)
        if grad_key is None and grad_value is None:
            return
        grad_context = self.gram(query, grad_output, normalise=True).sum(0)
        if averaged:
            grad_context /= key.shape[2] * key.shape[3]
        if grad_key is not None:
            self.mix(grad_key, (grad_context, value), through=key)
        if grad_value is not None:
            self.mix(grad_value, (grad_context.mT, key), normalise=True)
