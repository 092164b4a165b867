"""The lookup table (LUT) of a stitch: LookupTable of csrc/common/resample.h."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import native

RUN = 32
MAX_CAMERAS = 32


def as_image(runs: Tensor, size: Sequence[int]) -> Tensor:
    """From [..., runs, 32] to [..., h, w]."""
    return runs.flatten(-2)[..., : size[0] * size[1]].unflatten(-1, size)


def reach_of(samples: Tensor) -> list[int]:
    """The most rows and columns under any of their boxes."""
    width, height = samples[:, 3:].amax((0, 2)).tolist() if samples.shape[1] > 3 else (1, 1)
    return [math.ceil(height) + 1, math.ceil(width) + 1]


class LookupTable(NamedTuple):
    """The output is cut into runs of 32 pixels, and a run has an entry for each camera it reads.

    A pixel takes `weight` times the mean of a box in that camera, which lies inside the image.
    A box one pixel large is a bilinear sample.
    """

    starts: Tensor  # int32 [runs + 1]: each run's first entry
    cameras: Tensor  # int32 [entries]
    samples: Tensor  # float32 [entries, 3 or 5, 32]: x, y, weight and, if any is larger, the box
    size: Sequence[int]  # the output's height and width
    reach: Sequence[int]  # the most rows and columns under a box
    camera_count: int
    wrap: bool

    def fields(self, dtype: torch.dtype) -> list[Tensor]:
        """x, y, weight, box width and box height, each [entries, 32]."""
        fields = list(self.samples.to(dtype).unbind(1))
        return fields + [torch.ones_like(fields[0])] * (5 - len(fields))

    def runs(self) -> Tensor:
        """Each entry's run."""
        ends = self.starts[1:].long()
        ends_at = ends.new_zeros(self.cameras.shape[0] + 1).index_add(
            0, ends, torch.ones_like(ends)
        )
        return ends_at.cumsum(0)[:-1]

    def unpack(self) -> Iterator[Tensor]:
        """What `pack` took."""
        samples, runs = torch.stack(self.fields(torch.float32)), self.runs()
        for camera in range(self.camera_count):
            dense = samples.new_zeros(5, len(self.starts) - 1, RUN)
            dense[:, runs[self.cameras == camera]] = samples[:, self.cameras == camera]
            yield as_image(dense, self.size)

    @classmethod
    def pack(cls, camera_fields: Iterable[Tensor], wrap: bool) -> "LookupTable":
        """From each camera's [5, h, w] of x, y, weight, box width and box height."""
        runs, cameras, entries = [], [], []
        for camera, fields in enumerate(camera_fields):
            size, flat = list(fields.shape[1:]), fields.float().flatten(1)
            flat = F.pad(flat, (0, -flat.shape[1] % RUN)).unflatten(1, (-1, RUN))
            used = flat[2].any(1).nonzero()[:, 0]
            runs.append(used)
            cameras.append(torch.full_like(used, camera))
            entries.append(flat[:, used].transpose(0, 1))
        run_of_entry, order = torch.cat(runs).sort(stable=True)
        samples = torch.cat(entries)[order]
        unused = samples.new_tensor([0, 0, 0, 1, 1])[:, None]
        samples = torch.where(samples[:, 2:3] > 0, samples, unused)
        width, height = samples[:, 3:].amax((0, 2)).tolist()
        return cls(
            torch.searchsorted(run_of_entry, torch.arange(flat.shape[1] + 1), out_int32=True),
            torch.cat(cameras)[order].int(),
            native.in_large_pages(samples[:, : 3 if width == height == 1 else 5]),
            size,
            reach_of(samples),
            len(runs),
            wrap,
        )
