"""Matches the cameras' brightness where they overlap."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pano_kernels.geometry.constants import Constants
from pano_kernels.geometry.mapping import Sight
from pano_kernels.ops._core import tensors
from pano_kernels.ops.remap import remap

_PROBES = 4096
_PULL_TO_ONE = 0.05  # beside an average overlap's weight
_DARKEST = 0.01  # of the mean level; added to both sides of a ratio
MAX_GAIN = 4.0


class Exposure(Constants):
    """A gain for each camera and frame: the least-squares fit to the overlaps' log ratios."""

    probes: Tensor  # [cameras, 1, P, 2]: the same points of the scene in each camera
    overlaps: Tensor  # [cameras, cameras, P]: each pair's mean over the probes that it shares
    solution: Tensor  # [cameras, cameras, cameras]: log gains from log ratios

    def __init__(self, sights: Sequence[Sight]) -> None:
        super().__init__()
        pixels, counts = torch.cat([sight.pixels for sight in sights]).unique(return_counts=True)
        shared = pixels[counts > 1]
        chosen = shared[
            torch.randperm(len(shared), generator=torch.Generator().manual_seed(0))[:_PROBES]
        ]
        chosen = torch.cat(
            [chosen.sort().values, chosen.new_tensor([-1])]
        )  # So there always is one.
        probes = torch.full((len(sights), 1, len(chosen), 2), -2.0, dtype=torch.float32)
        sees = torch.stack([torch.isin(chosen, sight.pixels) for sight in sights])
        for own, seen, sight in zip(probes, sees, sights):
            own[0, seen] = sight.boxes[:2, torch.searchsorted(sight.pixels, chosen[seen])].T

        both = (sees[:, None] & sees & ~torch.eye(len(sights), dtype=torch.bool)[..., None]).float()
        sizes = both.sum(2)
        weights = sizes * (sizes > 0).sum() / sizes.sum().clamp(min=1)
        system = (weights.sum(1) + _PULL_TO_ONE).diag() - weights
        self.add_constant("probes", probes)
        self.add_constant("overlaps", both / sizes.clamp(min=1)[..., None])
        self.add_constant("solution", system.inverse()[..., None] * weights)

    def forward(self, frames: Sequence[Tensor]) -> Tensor:
        """[B, cameras]."""
        dtype = tensors.compute_dtype(frames[0].dtype)
        samples = [remap(frame, probes[None]) for frame, probes in zip(frames, self.probes)]
        levels = torch.cat(samples, 2).to(dtype).mean(1)  # [B, cameras, P]
        means = (
            (levels[:, :, None] * self.overlaps).sum(3).clamp(min=0)
        )  # of camera i, where j sees
        floor = _DARKEST * means.sum((1, 2), keepdim=True) / self.overlaps.sum().clamp(min=1)
        logs = (means + floor + 1e-12).log()
        log_gains = (self.solution * (logs.mT - logs)[:, None]).sum((2, 3))
        return log_gains.exp().clamp(1 / MAX_GAIN, MAX_GAIN)
