"""Remaps and stitches to test. Their oracles are grid_sample, and dense matrices of overlaps."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import pano_kernels as pk
from pano_kernels.ops.stitch import LookupTable, stitch
from support.case import Case


@dataclass(frozen=True)
class Remap(Case):
    channels: int = 3
    size: tuple = (9, 21)
    out_size: tuple = (7, 13)
    fill: float = 0.5
    wrap: bool = False
    shared: bool = False
    batch: int = 2

    op = "remap"
    backends = ("reference", "cpu", "cuda")
    autocasts = False

    def draw(self, normal):
        """Coordinates are odd eighths, so that no type rounds them onto a kink."""
        spread = normal(1 if self.shared else self.batch, *self.out_size, 2).erf() / 2 + 0.5
        coords = spread * (torch.tensor(self.size[::-1]) + 3) - 2
        return {
            "image": normal(self.batch, self.channels, *self.size),
            "coords": (4 * coords).floor() / 4 + 0.125,
        }

    def ours(self, image, coords):
        return pk.remap(image, coords, fill=self.fill, wrap=self.wrap)

    def oracle(self, image, coords, mode="bilinear"):
        if self.wrap:
            image, coords = (
                image.repeat(1, 1, 1, 3),
                coords + coords.new_tensor([image.shape[3], 0]),
            )
        grid = (2 * coords + 1) / coords.new_tensor(image.shape[:1:-1]) - 1
        grid = grid.expand(len(image), -1, -1, -1)
        return F.grid_sample(image - self.fill, grid, mode, align_corners=False) + self.fill


@dataclass(frozen=True)
class Stitch(Case):
    """Three cameras of unequal sizes. The lookup table fits any frames of `smallest` or more."""

    channels: int = 3
    size: tuple = (9, 21)
    out_size: tuple = (5, 27)
    box: float = 4.5
    wrap: bool = False
    batch: int = 2
    smallest: tuple | None = None

    op = "stitch"
    backends = ("reference", "cpu", "cuda")
    autocasts = False

    def draw(self, normal):
        height, width = self.size
        return {
            f"frame{i}": normal(self.batch, self.channels, height + i, width + 2 * i)
            for i in range(3)
        }

    def fields(self):
        return _fields(self.smallest or self.size, self.out_size, self.box, self.wrap)

    def lookup_table(self, device):
        return _lookup_table(self, torch.empty(0, device=device).device)

    def ours(self, **frames):
        return stitch(list(frames.values()), self.lookup_table(frames["frame0"].device))

    def traceable(self, device):
        lut = self.lookup_table(device)
        return lambda frame0, frame1, frame2: stitch([frame0, frame1, frame2], lut)

    def oracle(self, **frames):
        total = 0
        for frame, fields in zip(frames.values(), self.fields()):
            x, y, weight, width, height = fields.to(frame)
            down, across = (
                _overlaps(y, height, frame.shape[2]),
                _overlaps(x, width, frame.shape[3], self.wrap),
            )
            total = total + weight * torch.einsum("bcij,hwi,hwj->bchw", frame, down, across)
        return total


def _overlaps(centre, size, side, wrap=False):
    """[h, w, side]: each pixel's share of the stretch around each centre."""
    pixels = torch.arange(-side, 2 * side).to(centre)
    low, high = (centre - size / 2)[..., None], (centre + size / 2)[..., None]
    shares = (high.minimum(pixels + 0.5) - low.maximum(pixels - 0.5)).clamp(min=0) / size[..., None]
    return shares.unflatten(2, (3, side)).sum(2) if wrap else shares[..., side : 2 * side]


@functools.cache
def _fields(size, out_size, box, wrap):
    random = torch.rand(3, 6, *out_size, generator=torch.Generator().manual_seed(5))
    sides = torch.tensor(size[::-1])[:, None, None]
    boxes = (1 + (box - 1) * random[:, 3:5]).minimum(sides)
    # A fifth of the boxes touch an edge.
    centres = (boxes - 1) / 2 + (1.25 * random[:, :2] - 0.125).clamp(0, 1) * (sides - boxes)
    if wrap:
        centres[:, 0] = random[:, 0] * size[1] - 0.5
    weights = random[:, 2:3] * (random[:, 5:] < 0.7) / 3
    weights[1, :, : out_size[0] // 2] = 0
    weights[:, :, -1, 1:] = 0
    return torch.cat([centres, weights, boxes], 1)


@functools.cache
def _lookup_table(case, device):
    lut = LookupTable.pack(case.fields(), case.wrap)
    return LookupTable(*(each.to(device) for each in lut[:3]), *lut[3:])
