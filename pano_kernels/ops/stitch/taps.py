"""A lookup table as bilinear samples, which is how a stitch is exported.

Two neighbouring pixels with any positive weights make one bilinear sample, so the reference's boxes
become a quarter as many samples, exactly. Entries are grouped by how many they need, and runs
gather their entries, since TensorRT 8.6 has no scatter-add.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pano_kernels.ops._core import sampling, tensors
from pano_kernels.ops.stitch import reference
from pano_kernels.ops.stitch.lookup_table import RUN, LookupTable

_NEGLIGIBLE = 1e-6  # of a box; what rounding leaves past its edge
_MOST_PADDING = 0.1  # of a camera's samples; what may be added to save a group


def _bilinear_taps(centre: Tensor, size: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    """The positions and weights [taps, entries, 32] along one axis of the boxes."""
    pixels, parts = map(torch.stack, zip(*reference.box_taps(centre, size, reach + reach % 2)))
    weights = parts[0::2] + parts[1::2]
    return pixels[0::2] + parts[1::2] / weights.clamp(min=1e-30), weights


def _merged(keys: Tensor) -> Tensor:
    """Each entry's camera, rows and columns, where small groups have joined larger boxes.

    Every group is a pass over its frame, and three launches.
    """
    distinct, group_of_entry, sizes = keys.unique(dim=0, return_inverse=True, return_counts=True)
    areas = distinct[:, 1:].prod(1)
    for group in areas.argsort().tolist():
        of_camera = distinct[:, 0] == distinct[group, 0]
        hosts = of_camera & (distinct >= distinct[group]).all(1) & (areas > areas[group])
        padding = (sizes[group] * (areas - areas[group])).masked_fill(~hosts, 2**62)
        if padding.min() <= _MOST_PADDING * (sizes * areas)[of_camera].sum():
            host = padding.argmin()
            group_of_entry[group_of_entry == group] = host
            sizes[host], sizes[group] = sizes[host] + sizes[group], 0
    return distinct[group_of_entry]


class _Group(nn.Module):
    """Entries of one camera that have equally many taps."""

    y: Tensor  # [1, 1, taps, entries, 32]
    x: Tensor
    weight: Tensor

    def __init__(self, camera: int, rows: Sequence[Tensor], columns: Sequence[Tensor]) -> None:
        super().__init__()
        self.camera = camera
        fields = torch.broadcast_tensors(
            rows[0][:, None], columns[0], rows[1][:, None] * columns[1]
        )
        for name, field in zip(("y", "x", "weight"), fields):
            self.register_buffer(name, field.flatten(0, 1).float()[None, None].contiguous())


class Taps(nn.Module):
    entries: Tensor  # [most cameras in a run, runs]; one past the last entry stands for none

    def __init__(self, lut: LookupTable) -> None:
        super().__init__()
        self.size, self.wrap = lut.size, lut.wrap
        x, y, weight, width, height = lut.fields(torch.float64)
        keys = [lut.cameras.long()]
        for centre, size, reach in zip((y, x), (height, width), lut.reach):
            parts = (part for _, part in reference.box_taps(centre, size, reach))
            used = torch.stack([(part > _NEGLIGIBLE).any(1) for part in parts])
            keys.append((used * torch.arange(reach)[:, None]).amax(0) // 2 * 2 + 2)
        distinct, group_of_entry = _merged(torch.stack(keys, 1)).unique(dim=0, return_inverse=True)

        self.groups = []
        for index, (camera, rows_needed, columns_needed) in enumerate(distinct.tolist()):
            members = group_of_entry == index
            at, weights = _bilinear_taps(x[members], width[members], columns_needed)
            rows = _bilinear_taps(y[members], height[members], rows_needed)
            self.groups.append(_Group(camera, rows, (at, weights * weight[members])))
            self.add_module(f"group{index}", self.groups[-1])

        positions, runs = group_of_entry.argsort(stable=True).argsort(), lut.runs()
        entries = torch.full((int(lut.starts.diff().max()), len(lut.starts) - 1), len(positions))
        entries[torch.arange(len(positions)) - lut.starts[runs], runs] = positions
        self.register_buffer("entries", entries)

    def forward(
        self, frames: Sequence[Tensor], gains: Tensor | None, affine: Tensor | None
    ) -> Tensor:
        """As `stitch`."""
        wide = [frame.to(tensors.compute_dtype(frame.dtype)) for frame in frames]
        origin, means = torch.zeros((), dtype=torch.int64), []
        for group in self.groups:
            at = group.y, group.x
            samples = sampling.sample(wide[group.camera], (origin, origin), at, self.wrap)
            mean = (samples * group.weight).sum(2)
            means.append(mean if gains is None else mean * gains[:, group.camera, None, None, None])
        flat_frames = torch.cat([*means, wide[0].new_zeros(*wide[0].shape[:2], 1, RUN)], 2)
        runs, *others = (flat_frames.index_select(2, each) for each in self.entries.unbind())
        return reference.epilogue(sum(others, runs), frames[0], affine, self.size)
