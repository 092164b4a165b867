"""Batches as a function of the seed and the step alone, so that a run can resume anywhere."""

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data

from pano_models.data import Dataset
from pano_models.data.sources import Labels
from pano_models.io import coverage
from pano_models.labels import VOID
from pano_models.training.augmentation import Augmenter
from pano_models.training.settings import Augment

_LARGEST_CROP = 512, 1024  # where no size is given
_UNLABELLED = 2 * VOID + 1  # a seen pixel's void, which becomes VOID again as a byte
# Python's own choice would run the user's script again in each worker.
_START_METHOD = "fork" if sys.platform == "linux" else None


class Batch(NamedTuple):
    images: Tensor  # uint8 [B, 3, H, W]
    labels: Tensor  # uint8 [B, H, W]
    seen: Tensor | None = None  # bool [B, H, W]: of panoramas, what a camera saw


@functools.lru_cache(4)
def _order(count: int, *seed: int) -> Any:
    return np.random.default_rng(seed).permutation(count)


def _with_coverage(image: Image.Image, labels: Labels | None) -> npt.NDArray[np.int32]:
    """Void only where no camera saw, so that augmentation moves both as one label map."""
    ids = np.zeros(image.size[::-1], np.int32)
    if labels is not None:  # Pseudo-labels are made at the size that the model works at.
        ids[:] = Image.fromarray(labels).resize(image.size, Image.Resampling.NEAREST)
        ids[ids == VOID] = _UNLABELLED
    ids[~coverage.of(image)] = VOID
    return ids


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
        is_target: bool = False,
    ) -> None:
        self.data, self.batch_size, self.seed = data, batch_size, tuple(seed)
        self.rank, self.processes, self.is_target = rank, processes, is_target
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
        image, labels = self.data.read(index)
        ids = _with_coverage(image, labels) if self.is_target else labels
        return self.augmenter(image, ids, np.random.default_rng([*self.seed, 1, number]))

    def __getitem__(self, step: int) -> Batch | str:
        """Or what is wrong with a file, which a worker's exception would bury in a traceback."""
        first = (step * self.processes + self.rank) * self.batch_size
        try:
            images, labels = zip(*map(self._sample, range(first, first + self.batch_size)))
        except ValueError as error:
            return str(error)
        ids = torch.stack(labels)
        seen = ids != VOID if self.is_target else None
        return Batch(torch.stack(images).permute(0, 3, 1, 2), ids.byte(), seen)

    def batches(self, steps: range, device: torch.device, workers: int = 0) -> Iterator[Batch]:
        loader = torch_data.DataLoader(
            self, None, sampler=steps, num_workers=workers, pin_memory=device.type == "cuda",
            multiprocessing_context=_START_METHOD if workers else None,
            generator=torch.Generator(),  # It would otherwise draw from the one that dropout uses.
        )  # fmt: skip
        for batch in loader:
            if isinstance(batch, str):
                raise ValueError(batch)
            yield Batch._make(x if x is None else x.to(device, non_blocking=True) for x in batch)
