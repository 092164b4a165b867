"""Matches the cameras' brightness where they overlap."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pano_kernels.geometry.constant_buffers import ConstantBuffers
from pano_kernels.geometry.correspondence import Coverage
from pano_kernels.ops._core import tensors
from pano_kernels.ops.remap import remap

_PROBES = 4096
_REGULARISATION = 0.05  # towards a gain of 1, relative to an average overlap's weight
_RELATIVE_EPSILON = 0.01  # of the mean intensity; added to both sides of a ratio
MAX_GAIN = 4.0


class Exposure(ConstantBuffers):
    """A gain for each camera and frame: the least-squares fit to the overlaps' log ratios."""

    probes: Tensor  # [cameras, 1, P, 2]: the same points of the scene in each camera
    overlaps: Tensor  # [cameras, cameras, P]: each pair's mean over the probes that it shares
    solution: Tensor  # [cameras, cameras, cameras]: log gains from log ratios

    def __init__(self, coverages: Sequence[Coverage]) -> None:
        super().__init__()
        pixels, counts = torch.cat([coverage.pixels for coverage in coverages]).unique(
            return_counts=True
        )
        shared = pixels[counts > 1]
        chosen = shared[
            torch.randperm(len(shared), generator=torch.Generator().manual_seed(0))[:_PROBES]
        ]
        chosen = torch.cat(
            [chosen.sort().values, chosen.new_tensor([-1])]
        )  # So there always is one.
        probes = torch.full((len(coverages), 1, len(chosen), 2), -2.0, dtype=torch.float32)
        visible = torch.stack([torch.isin(chosen, coverage.pixels) for coverage in coverages])
        for camera_probes, seen, coverage in zip(probes, visible, coverages):
            camera_probes[0, seen] = coverage.boxes[
                :2, torch.searchsorted(coverage.pixels, chosen[seen])
            ].T

        both = (
            visible[:, None] & visible & ~torch.eye(len(coverages), dtype=torch.bool)[..., None]
        ).float()
        sizes = both.sum(2)
        weights = sizes * (sizes > 0).sum() / sizes.sum().clamp(min=1)
        system = (weights.sum(1) + _REGULARISATION).diag() - weights
        self.add_constant("probes", probes)
        self.add_constant("overlaps", both / sizes.clamp(min=1)[..., None])
        self.add_constant("solution", system.inverse()[..., None] * weights)

    def forward(self, frames: Sequence[Tensor]) -> Tensor:
        """[B, cameras]."""
        dtype = tensors.compute_dtype(frames[0].dtype)
        samples = [remap(frame, probes[None]) for frame, probes in zip(frames, self.probes)]
        intensities = torch.cat(samples, 2).to(dtype).mean(1)  # [B, cameras, P]
        means = (
            (intensities[:, :, None] * self.overlaps).sum(3).clamp(min=0)
        )  # of camera i, where j sees
        epsilon = (
            _RELATIVE_EPSILON * means.sum((1, 2), keepdim=True) / self.overlaps.sum().clamp(min=1)
        )
        logs = (means + epsilon + 1e-12).log()
        log_gains = (self.solution * (logs.mT - logs)[:, None]).sum((2, 3))
        return log_gains.exp().clamp(1 / MAX_GAIN, MAX_GAIN)
