"""What a plan knows of a call's inputs and results."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

PLAIN_TYPES = (type(None), bool, int, float, str, torch.dtype, torch.device)


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """All that a trace knows of an input."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Tensor) -> "Placeholder":
        return cls(tuple(map(int, x.shape)), tuple(map(int, x.stride())), x.dtype, x.device)


@dataclasses.dataclass
class Outputs:
    """How the graph's outputs make the module's result."""

    structure: pytree.TreeSpec
    likes: list[Any]  # each leaf, with a meta tensor in the place of a tensor

    def assemble(self, tensors: Sequence[Any]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(each, Tensor) else each for each in self.likes]
        return pytree.tree_unflatten(leaves, self.structure)

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in self.likes if isinstance(each, Tensor)]
