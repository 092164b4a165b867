"""The inputs and outputs of an exported file, and the base class of its runtimes."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

DYNAMIC = -1  # a dynamic dimension in a shape, as TensorRT writes it


def words_in_row(width: int) -> int:
    """Of an RGB frame. TensorRT passes no uint8 to a plugin, so a stitch takes rows as int32."""
    return -(-3 * width // 4)


class TensorSpec(NamedTuple):
    name: str
    shape: tuple[int, ...]  # with -1 where it depends on a dynamic batch size
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.name}: {str(self.dtype).removeprefix('torch.')} {list(self.shape)}"

    def at(self, size: int) -> Self:
        """An input at that batch size, if its own is dynamic."""
        return self._replace(shape=tuple(size if n == DYNAMIC else n for n in self.shape))

    def packed(self, x: Tensor) -> Tensor:
        """A uint8 frame [B, H, W, 3] as words, if this input takes those, or else the tensor."""
        if x.dtype != torch.uint8 or self.dtype != torch.int32 or x.shape[3:] != (3,):
            return x
        if (*x.shape[:2], words_in_row(x.shape[2])) != self.shape:
            return x
        return F.pad(x.flatten(2), (0, -3 * x.shape[2] % 4)).contiguous().view(torch.int32)

    def noise(self, generator: torch.Generator | None = None) -> Tensor:
        """Random bytes, standard normal floats or else zeros. A dynamic batch size is 1."""
        shape = self.at(1).shape
        if self.dtype.is_floating_point:
            return torch.randn(shape, dtype=self.dtype, generator=generator)
        end = 256 if self.dtype == torch.uint8 else 1
        return torch.randint(end, shape, generator=generator).to(self.dtype)


class Runner:
    """Takes a tensor for each of `inputs`, and gives a new tensor, or a tuple, for `outputs`."""

    device: torch.device
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    max_batch: int | None = None  # if the batch size is dynamic

    def checked(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The inputs, with any frames packed."""
        if len(inputs) != len(self.inputs) or not all(isinstance(x, Tensor) for x in inputs):
            raise ValueError(
                f"the file takes a tensor for each of {', '.join(map(str, self.inputs))}"
            )
        size = len(inputs[0]) if self.max_batch and inputs[0].dim() else 1
        if not 1 <= size <= (self.max_batch or 1):
            raise ValueError(f"the file takes batches of 1 to {self.max_batch}, and got {size}")
        packed = [spec.packed(each) for spec, each in zip(self.inputs, inputs)]
        for spec, each in zip(self.inputs, packed):
            if (given := TensorSpec(spec.name, tuple(each.shape), each.dtype)) != spec.at(size):
                raise ValueError(f"the file was exported for {spec}, and got {given}")
        return packed

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def __call__(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        results = self.run(list(inputs))
        return results[0] if len(results) == 1 else tuple(results)
