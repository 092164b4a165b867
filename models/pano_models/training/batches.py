"""Batches as a function of the seed and the step alone, so that a run can resume anywhere."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from pano_models.data import Dataset
from pano_models.training.augmentation import Augmenter
from pano_models.training.settings import Augment

_LARGEST_CROP = 512, 1024  # where no size is given


class Batch(NamedTuple):
    pictures: Tensor  # uint8 [B, 3, H, W]
    labels: Tensor  # uint8 [B, H, W]


@functools.lru_cache(4)
def _order(count: int, *seed: int) -> Any:
    return np.random.default_rng(seed).permutation(count)


class Stream(torch_data.Dataset[Batch | str]):
    """Item `step` is one process's share of that step's samples. Each epoch has its own order."""

    def __init__(
        self,
        data: Dataset,
        augment: Augment,
        batch_size: int,
        seed: Sequence[int],
        rank: int = 0,
        processes: int = 1,
    ) -> None:
        self.data, self.batch_size, self.seed = data, batch_size, tuple(seed)
        self.rank, self.processes = rank, processes
        size = augment.size or augment.resize
        if size is None:
            width, height = data.read(0)[0].size
            size = (
                (min(height, _LARGEST_CROP[0]), min(width, _LARGEST_CROP[1]))
                if augment.scale
                else (height, width)
            )
        self.augmenter = Augmenter(augment, size)

    def _sample(self, number: int) -> tuple[Tensor, Tensor]:
        epoch, place = divmod(number, len(self.data))
        index = _order(len(self.data), *self.seed, 0, epoch)[place]
        return self.augmenter(
            *self.data.read(index), np.random.default_rng([*self.seed, 1, number])
        )

    def __getitem__(self, step: int) -> Batch | str:
        """Or what is wrong with a file, which a worker's exception would bury in a traceback."""
        first = (step * self.processes + self.rank) * self.batch_size
        try:
            pictures, labels = zip(*map(self._sample, range(first, first + self.batch_size)))
        except ValueError as error:
            return str(error)
        return Batch(torch.stack(pictures).permute(0, 3, 1, 2), torch.stack(labels))

    def batches(self, steps: range, device: torch.device, workers: int = 0) -> Iterator[Batch]:
        loader = torch_data.DataLoader(
            self, None, sampler=steps, num_workers=workers, pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # It would otherwise draw from the one that dropout uses.
        )  # fmt: skip
        for batch in loader:
            if isinstance(batch, str):
                raise ValueError(batch)
            yield Batch(*(each.to(device, non_blocking=True) for each in batch))
