"""Finds where each pixel of a target lies in each source, and how much each source counts there."""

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
_STEP = 1e-4  # in target pixels, for derivatives
_LONGEST_BOX = 16  # times its shorter side; at a panorama's poles it would be a whole row
_CRACK = 1.5  # source pixels
_RIM_DEG, _OVERLAP_DEG = 80, 10


class Sight(NamedTuple):
    """What one source sees of the target."""

    pixels: Tensor  # int64 [N], counted row by row
    boxes: Tensor  # float32 [4, N]: x, y, width and height in the source


class Scene(NamedTuple):
    """Everything lies `distance` from `centre`, or at infinity."""

    distance: float | None
    centre: Tensor
    shape: Panorama | None  # whose cylinder or sphere it lies on; a sphere without one

    def hit(self, origin: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
        """Where rays from `origin` leave the surface, and whether they meet it at all."""
        assert self.distance is not None
        radial = (self.shape or Panorama).radial
        start, along = radial(origin - self.centre), radial(rays)
        square, middle = along.square().sum(1), along @ start
        discriminant = middle.square() - square * (start @ start - self.distance**2)
        length = (discriminant.sqrt() - middle) / square
        meets = (length > 0) & length.isfinite()
        return origin + torch.where(meets, length, 0)[:, None] * rays, meets


def without_rims(rig: Rig) -> list[Camera]:
    """Stops each fitted fisheye at 80° from its axis, or where it has met its nearest neighbour.

    Further out the fit is a guess and the lens circle ends, which no calibration tells. A camera
    that is alone, or has a mask or a `max_angle_deg`, is left as it is.
    """
    axes = torch.stack([camera.camera_to_rig[:3, 2] for camera in rig.cameras])
    apart = (axes @ axes.T).clamp(-1, 1).acos().rad2deg().fill_diagonal_(math.inf).amin(1)
    limits = (apart / 2 + _OVERLAP_DEG).clamp(_RIM_DEG, 180).tolist()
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
    points, meets = scene.hit(_viewpoint(target, scene), rays)
    return points, seen & meets


def _in_axes_of(source: Projection, points: Tensor, scene: Scene) -> Tensor:
    points = points if scene.distance is None else points - _viewpoint(source, scene)
    return points @ source.camera_to_rig[:3, :3] if isinstance(source, Camera) else points


def _box_sizes(source: Projection, at: Tensor, nudged: Sequence[Tensor]) -> Tensor:
    """[N, 2]: upright boxes that spread as far as the target's pixels do, along each axis."""
    steps = torch.stack([source.project(rays)[0] - at for rays in nudged])
    if source.wraps:
        steps[..., 0] = (steps[..., 0] + source.width / 2) % source.width - source.width / 2
    sizes = steps.square().sum(0).sqrt() / _STEP
    # A nudge that leaves the field tells nothing, and rounding must not blur a plain copy.
    sizes = torch.where((sizes > 1.001) & (sizes < 1e8), sizes, 1)
    return sizes.minimum(_LONGEST_BOX * sizes.flip(1))


def _boxes(source: Projection, at: Tensor, sizes: Tensor) -> Tensor:
    """[4, N], moved and shrunk to lie inside the picture."""
    last = at.new_tensor([source.width - 1, source.height - 1])
    centres = at.clamp(min=0).minimum(last)
    room = 2 * centres.minimum(last - centres) + 1
    if source.wraps:
        centres[:, 0], room[:, 0] = at[:, 0], source.width
    return torch.cat([centres, sizes.minimum(room)], 1).T


def _hidden_totals(source: Projection) -> Tensor | None:
    """How many masked pixels lie above and left of each corner."""
    if not isinstance(source, Camera) or source.mask is None:
        return None
    return F.pad(~source.mask, (1, 0, 1, 0)).cumsum(0).cumsum(1)


def _is_clear(boxes: Tensor, hidden: Tensor) -> Tensor:
    left, top = (boxes[:2] - boxes[2:] / 2 + 0.5 + 1e-6).floor().long()
    right, bottom = (boxes[:2] + boxes[2:] / 2 + 0.5 - 1e-6).ceil().long()
    return (
        hidden[bottom, right] - hidden[top, right] - hidden[bottom, left] + hidden[top, left] == 0
    )


def trace(
    sources: Sequence[Projection], target: Projection, scene: Scene, antialias: bool
) -> tuple[list[Sight], Tensor]:
    """Each source's sight, and the uint8 [h, w] of the source whose axis is nearest, or 255."""
    hidden = [_hidden_totals(source) for source in sources]
    owner = torch.full([target.height * target.width], UNSEEN, dtype=torch.uint8)
    pieces: list[list[Sight]] = [[] for _ in sources]
    for first in range(0, len(owner), _CHUNK):
        flat = torch.arange(first, min(first + _CHUNK, len(owner)))
        pixels = torch.stack([flat % target.width, flat // target.width], 1).double()
        points, shown = _points(target, pixels, scene)
        nudged = [
            _points(target, pixels + step, scene)[0]
            for step in _STEP * torch.eye(2).double()
            if antialias
        ]

        found, inside, close = [], torch.zeros_like(shown), torch.zeros_like(flat)
        for source, totals in zip(sources, hidden):
            rays = _in_axes_of(source, points, scene)
            at, seen = source.project(rays)
            middle = at.new_tensor([source.width - 1, source.height - 1]) / 2
            near = ((at - middle).abs() < middle + _CRACK).all(1)
            chosen = (near & shown).nonzero()[:, 0]
            at, sizes = at[chosen], at.new_ones(len(chosen), 2)
            if antialias:
                sizes = _box_sizes(
                    source, at, [_in_axes_of(source, each[chosen], scene) for each in nudged]
                )
            boxes = _boxes(source, at, sizes)
            if totals is not None:
                clear = _is_clear(boxes, totals)
                chosen, at, boxes = chosen[clear], at[clear], boxes[:, clear]
            inside[chosen] |= seen[chosen]
            close[chosen] += 1
            touched = ((at - middle).abs() <= middle + 0.5 + 1e-6).all(1)
            found.append(
                (chosen, boxes, seen[chosen], touched, F.normalize(rays[chosen], dim=1)[:, 2])
            )

        # Pictures that only touch, as a cube's faces do, leave a crack between their pixel centres.
        crack, best = ~inside & (close > 1), torch.full(flat.shape, -math.inf, dtype=torch.float64)
        for index, (chosen, boxes, seen, touched, nearness) in enumerate(found):
            kept = seen | (touched & crack[chosen])
            wins = kept & (nearness > best[chosen])
            best[chosen[wins]], owner[first + chosen[wins]] = nearness[wins], index
            pieces[index].append(Sight(first + chosen[kept], boxes[:, kept].float()))
    sights = [
        Sight(torch.cat([each.pixels for each in own]), torch.cat([each.boxes for each in own], 1))
        for own in pieces
    ]
    return sights, owner.view(target.size_hw)


def _share_nearby(region: Tensor, radius: int, wraps: bool) -> Tensor:
    """How much of the square around each pixel lies in the region [h, w]."""
    counts = region.int()
    for axis, side in enumerate(region.shape):
        places = torch.arange(-radius - 1, side + radius)
        places = places % side if wraps and axis == 1 else places.clamp(0, side - 1)
        totals = counts.index_select(axis, places).cumsum(axis, dtype=torch.int32)
        counts = totals.narrow(axis, 2 * radius + 1, side) - totals.narrow(axis, 0, side)
    return counts.flatten() / (2 * radius + 1) ** 2


def _pixels_a_degree(target: Projection) -> float:
    x, y = (target.width - 1) / 2, (target.height - 1) / 2
    rays, _ = target.unproject([[x, y], [x + _STEP, y]])
    return math.radians(_STEP) / max((rays[1] - rays[0]).norm().item(), 1e-12)


def feathered(
    sights: Sequence[Sight], owner: Tensor, target: Projection, width_deg: float
) -> list[Tensor]:
    """Weights that cross from owner to owner over that width, and fade towards a source's edge."""
    radius = min(round(width_deg / 2 * _pixels_a_degree(target)), max(target.size_hw), 2**12)
    weights, total = [], torch.zeros(owner.numel(), dtype=torch.float32)
    for index, sight in enumerate(sights):
        seen = torch.zeros(owner.numel(), dtype=torch.bool).index_fill_(0, sight.pixels, True)
        owned, depth = (
            _share_nearby(region, radius, target.wraps)[sight.pixels].float()
            for region in (owner == index, seen.view_as(owner))
        )
        weights.append(owned * (2 * depth - 1).clamp(min=1e-3))
        total[sight.pixels] += weights[-1]
    return [weight / total[sight.pixels] for weight, sight in zip(weights, sights)]


def fields(
    sights: Sequence[Sight], weights: Sequence[Tensor], target: Projection
) -> Iterator[Tensor]:
    """What `Table.pack` takes."""
    for sight, weight in zip(sights, weights):
        dense = sight.boxes.new_zeros(5, target.height * target.width)
        dense[:, sight.pixels] = torch.cat([sight.boxes[:2], weight[None], sight.boxes[2:]])
        yield dense.view(5, *target.size_hw)


def heaviest(sights: Sequence[Sight], weights: Sequence[Tensor], target: Projection) -> Tensor:
    """uint8 [h, w]: the source that counts most in each pixel, or 255."""
    owner = torch.full([target.height * target.width], UNSEEN, dtype=torch.uint8)
    best = torch.zeros_like(owner, dtype=torch.float32)
    for index, (sight, weight) in enumerate(zip(sights, weights)):
        wins = weight > best[sight.pixels]
        best[sight.pixels[wins]], owner[sight.pixels[wins]] = weight[wins], index
    return owner.view(target.size_hw)
