"""Where each pixel of a stitched picture comes from: StitchTable of csrc/common/resample.h."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops import native

RUN = 32
MAX_CAMERAS = 32


class Table(NamedTuple):
    """The output is cut into runs of 32 pixels, and a run has an entry for each camera it reads.

    A pixel takes `weight` times the mean of a box in that camera, which lies inside the picture.
    A box one pixel large is a bilinear sample.
    """

    starts: Tensor  # int32 [runs + 1]: each run's first entry
    cameras: Tensor  # int32 [entries]
    samples: Tensor  # float32 [entries, 3 or 5, 32]: x, y, weight and, if any is larger, the box
    size: Sequence[int]  # the output's height and width
    reach: Sequence[int]  # the most rows and columns under a box
    camera_count: int
    wrap: bool

    @classmethod
    def pack(cls, maps: Iterable[Tensor], wrap: bool) -> "Table":
        """From each camera's [5, h, w] of x, y, weight, box width and box height."""
        runs, cameras, entries = [], [], []
        for camera, fields in enumerate(maps):
            size, flat = list(fields.shape[1:]), fields.float().flatten(1)
            flat = F.pad(flat, (0, -flat.shape[1] % RUN)).unflatten(1, (-1, RUN))
            used = flat[2].any(1).nonzero()[:, 0]
            runs.append(used)
            cameras.append(torch.full_like(used, camera))
            entries.append(flat[:, used].transpose(0, 1))
        run_of_entry, order = torch.cat(runs).sort(stable=True)
        samples = torch.cat(entries)[order]
        idle = samples.new_tensor([0, 0, 0, 1, 1])[:, None]
        samples = torch.where(samples[:, 2:3] > 0, samples, idle)
        width, height = samples[:, 3:].amax((0, 2)).tolist()
        return cls(
            torch.searchsorted(run_of_entry, torch.arange(flat.shape[1] + 1), out_int32=True),
            torch.cat(cameras)[order].int(),
            native.in_large_pages(samples[:, : 3 if width == height == 1 else 5]),
            size,
            [math.ceil(height) + 1, math.ceil(width) + 1],
            len(runs),
            wrap,
        )
