"""Each target pixel's position, footprint and blend weight in each source."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.geometry.camera import Camera
from pano_kernels.geometry.panoramas import Panorama
from pano_kernels.geometry.projection import UNSEEN, Projection
from pano_kernels.geometry.rig import Rig

_CHUNK = 2**16  # pixels that are traced together, in the cache
_DELTA = 1e-4  # in target pixels, for finite differences
_MAX_ASPECT_RATIO = 16  # of a footprint, which at a panorama's poles would be a whole row
_MAX_GAP = 1.5  # source pixels
_RIM_DEG, _OVERLAP_DEG = 80, 10


class Coverage(NamedTuple):
    """What one source sees of the target."""

    pixels: Tensor  # int64 [N], counted row by row
    boxes: Tensor  # float32 [4, N]: x, y, width and height in the source


class Scene(NamedTuple):
    """Everything lies `distance` from `centre`, or at infinity."""

    distance: float | None
    centre: Tensor
    shape: Panorama | None  # whose cylinder or sphere it lies on; a sphere without one

    def intersect(self, origin: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
        """Where rays from `origin` leave the surface, and whether they meet it at all."""
        assert self.distance is not None
        radial = (self.shape or Panorama).radial
        start, along = radial(origin - self.centre), radial(rays)
        square, middle = along.square().sum(1), along @ start
        discriminant = middle.square() - square * (start @ start - self.distance**2)
        length = (discriminant.sqrt() - middle) / square
        hits = (length > 0) & length.isfinite()
        return origin + torch.where(hits, length, 0)[:, None] * rays, hits


def limit_fisheye_fields(rig: Rig) -> list[Camera]:
    """Stops each fitted fisheye at 80° from its axis, or where it has met its nearest neighbour.

    Further out the fit is a guess and the lens circle ends, which no calibration tells. A camera
    that is alone, or has a mask or a `max_angle_deg`, is left as it is.
    """
    axes = torch.stack([camera.camera_to_rig[:3, 2] for camera in rig.cameras])
    separation = (axes @ axes.T).clamp(-1, 1).acos().rad2deg().fill_diagonal_(math.inf).amin(1)
    limits = (separation / 2 + _OVERLAP_DEG).clamp(_RIM_DEG, 180).tolist()
    return [
        camera.replace(max_angle_deg=limit)
        if camera.model == "fisheye"
        and any(camera.distortion)
        and camera.mask is None
        and camera.max_angle_deg is None
        else camera
        for camera, limit in zip(rig.cameras, limits)
    ]


def _viewpoint(view: Projection, scene: Scene) -> Tensor:
    return view.camera_to_rig[:3, 3] if isinstance(view, Camera) else scene.centre


def _points(target: Projection, pixels: Tensor, scene: Scene) -> tuple[Tensor, Tensor]:
    """Rays, or points of the scene, in rig axes."""
    rays, seen = target.unproject(pixels)
    if isinstance(target, Camera):
        rays = rays @ target.camera_to_rig[:3, :3].T
    if scene.distance is None:
        return rays, seen
    points, hits = scene.intersect(_viewpoint(target, scene), rays)
    return points, seen & hits


def _to_source_axes(source: Projection, points: Tensor, scene: Scene) -> Tensor:
    points = points if scene.distance is None else points - _viewpoint(source, scene)
    return points @ source.camera_to_rig[:3, :3] if isinstance(source, Camera) else points


def _footprint_sizes(source: Projection, position: Tensor, perturbed: Sequence[Tensor]) -> Tensor:
    """[N, 2]: the axis-aligned footprint of each target pixel in the source."""
    differences = torch.stack([source.project(rays)[0] - position for rays in perturbed])
    if source.wraps:
        differences[..., 0] = (
            differences[..., 0] + source.width / 2
        ) % source.width - source.width / 2
    sizes = differences.square().sum(0).sqrt() / _DELTA
    # A step out of the field gives no derivative, and rounding must not blur a plain copy.
    sizes = torch.where((sizes > 1.001) & (sizes < 1e8), sizes, 1)
    return sizes.minimum(_MAX_ASPECT_RATIO * sizes.flip(1))


def _boxes(source: Projection, position: Tensor, sizes: Tensor) -> Tensor:
    """[4, N], moved and shrunk to lie inside the image."""
    last = position.new_tensor([source.width - 1, source.height - 1])
    centres = position.clamp(min=0).minimum(last)
    max_sizes = 2 * centres.minimum(last - centres) + 1
    if source.wraps:
        centres[:, 0], max_sizes[:, 0] = position[:, 0], source.width
    return torch.cat([centres, sizes.minimum(max_sizes)], 1).T


def _mask_integral_image(source: Projection) -> Tensor | None:
    """The summed-area table of the masked pixels."""
    if not isinstance(source, Camera) or source.mask is None:
        return None
    return F.pad(~source.mask, (1, 0, 1, 0)).cumsum(0).cumsum(1)


def _is_unmasked(boxes: Tensor, integral: Tensor) -> Tensor:
    left, top = (boxes[:2] - boxes[2:] / 2 + 0.5 + 1e-6).floor().long()
    right, bottom = (boxes[:2] + boxes[2:] / 2 + 0.5 - 1e-6).ceil().long()
    return (
        integral[bottom, right]
        - integral[top, right]
        - integral[bottom, left]
        + integral[top, left]
        == 0
    )


def trace(
    sources: Sequence[Projection], target: Projection, scene: Scene, antialias: bool
) -> tuple[list[Coverage], Tensor]:
    """Each source's coverage, and the uint8 [h, w] of the source whose axis is nearest, or 255."""
    integrals = [_mask_integral_image(source) for source in sources]
    owner = torch.full([target.height * target.width], UNSEEN, dtype=torch.uint8)
    pieces: list[list[Coverage]] = [[] for _ in sources]
    for first in range(0, len(owner), _CHUNK):
        flat = torch.arange(first, min(first + _CHUNK, len(owner)))
        pixels = torch.stack([flat % target.width, flat // target.width], 1).double()
        points, valid = _points(target, pixels, scene)
        perturbed = [
            _points(target, pixels + step, scene)[0]
            for step in _DELTA * torch.eye(2).double()
            if antialias
        ]

        found, inside, close = [], torch.zeros_like(valid), torch.zeros_like(flat)
        for source, integral in zip(sources, integrals):
            rays = _to_source_axes(source, points, scene)
            position, seen = source.project(rays)
            middle = position.new_tensor([source.width - 1, source.height - 1]) / 2
            near = ((position - middle).abs() < middle + _MAX_GAP).all(1)
            chosen = (near & valid).nonzero()[:, 0]
            position, sizes = position[chosen], position.new_ones(len(chosen), 2)
            if antialias:
                sizes = _footprint_sizes(
                    source,
                    position,
                    [_to_source_axes(source, each[chosen], scene) for each in perturbed],
                )
            boxes = _boxes(source, position, sizes)
            if integral is not None:
                unmasked = _is_unmasked(boxes, integral)
                chosen, position, boxes = chosen[unmasked], position[unmasked], boxes[:, unmasked]
            inside[chosen] |= seen[chosen]
            close[chosen] += 1
            touched = ((position - middle).abs() <= middle + 0.5 + 1e-6).all(1)
            found.append(
                (chosen, boxes, seen[chosen], touched, F.normalize(rays[chosen], dim=1)[:, 2])
            )

        # Images that only touch, as a cube's faces do, leave a gap between their pixel centres.
        gap, best = ~inside & (close > 1), torch.full(flat.shape, -math.inf, dtype=torch.float64)
        for index, (chosen, boxes, seen, touched, axis_cosine) in enumerate(found):
            kept = seen | (touched & gap[chosen])
            wins = kept & (axis_cosine > best[chosen])
            best[chosen[wins]], owner[first + chosen[wins]] = axis_cosine[wins], index
            pieces[index].append(Coverage(first + chosen[kept], boxes[:, kept].float()))
    coverages = [
        Coverage(
            torch.cat([each.pixels for each in chunks]),
            torch.cat([each.boxes for each in chunks], 1),
        )
        for chunks in pieces
    ]
    return coverages, owner.view(target.size_hw)


def _box_filter(region: Tensor, radius: int, wraps: bool) -> Tensor:
    """The fraction of the square around each pixel that lies in the region [h, w]."""
    counts = region.int()
    for axis, side in enumerate(region.shape):
        indices = torch.arange(-radius - 1, side + radius)
        indices = indices % side if wraps and axis == 1 else indices.clamp(0, side - 1)
        integral = counts.index_select(axis, indices).cumsum(axis, dtype=torch.int32)
        counts = integral.narrow(axis, 2 * radius + 1, side) - integral.narrow(axis, 0, side)
    return counts.flatten() / (2 * radius + 1) ** 2


def _pixels_per_degree(target: Projection) -> float:
    x, y = (target.width - 1) / 2, (target.height - 1) / 2
    rays, _ = target.unproject([[x, y], [x + _DELTA, y]])
    return math.radians(_DELTA) / max((rays[1] - rays[0]).norm().item(), 1e-12)


def feather_weights(
    coverages: Sequence[Coverage], owner: Tensor, target: Projection, width_deg: float
) -> list[Tensor]:
    """Weights that cross from owner to owner over that width, and fade towards a source's edge."""
    radius = min(round(width_deg / 2 * _pixels_per_degree(target)), max(target.size_hw), 2**12)
    weights, total = [], torch.zeros(owner.numel(), dtype=torch.float32)
    for index, coverage in enumerate(coverages):
        seen = torch.zeros(owner.numel(), dtype=torch.bool).index_fill_(0, coverage.pixels, True)
        owned, depth = (
            _box_filter(region, radius, target.wraps)[coverage.pixels].float()
            for region in (owner == index, seen.view_as(owner))
        )
        weights.append(owned * (2 * depth - 1).clamp(min=1e-3))
        total[coverage.pixels] += weights[-1]
    return [weight / total[coverage.pixels] for weight, coverage in zip(weights, coverages)]


def lut_fields(
    coverages: Sequence[Coverage], weights: Sequence[Tensor], target: Projection
) -> Iterator[Tensor]:
    """What `LookupTable.pack` takes."""
    for coverage, weight in zip(coverages, weights):
        dense = coverage.boxes.new_zeros(5, target.height * target.width)
        dense[:, coverage.pixels] = torch.cat(
            [coverage.boxes[:2], weight[None], coverage.boxes[2:]]
        )
        yield dense.view(5, *target.size_hw)


def dominant_source(
    coverages: Sequence[Coverage], weights: Sequence[Tensor], target: Projection
) -> Tensor:
    """uint8 [h, w]: the source with the largest weight in each pixel, or 255."""
    owner = torch.full([target.height * target.width], UNSEEN, dtype=torch.uint8)
    best = torch.zeros_like(owner, dtype=torch.float32)
    for index, (coverage, weight) in enumerate(zip(coverages, weights)):
        wins = weight > best[coverage.pixels]
        best[coverage.pixels[wins]], owner[coverage.pixels[wins]] = weight[wins], index
    return owner.view(target.size_hw)
