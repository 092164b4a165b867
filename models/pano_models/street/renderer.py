"""Casts rays at a street: textures, sunlight with shadows, haze, and exact labels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.geometry import Camera, Projection
from pano_kernels.ops.remap import remap
from pano_models.labels import VOID
from pano_models.street import scene
from pano_models.street.scene import Solids, Street

_SAMPLES = ((0, 0), (0, -0.37), (-0.32, 0.19), (0.32, 0.19))  # The first gives the label.
_RAYS_AT_ONCE = 1024
_HAZE_METRES = 250
_FAR = 1e4


class _Hits(NamedTuple):
    distances: Tensor  # _FAR for a miss
    solids: Tensor


def _box_hits(starts: Tensor, rays: Tensor, boxes: Solids) -> _Hits:
    """Points and rays are [3, N or 1, 1]."""
    inverse = 1 / torch.where(rays.abs() < 1e-9, 1e-9, rays)
    middle, half = (
        (boxes.centres.T[:, None] - starts) * inverse,
        boxes.radii.T[:, None] * inverse.abs(),
    )
    enter, leave = (middle - half).amax(0), (middle + half).amin(0)
    return _Hits(*enter.masked_fill_((enter >= leave) | (enter < 0), _FAR).min(1))


def _ellipsoid_hits(starts: Tensor, rays: Tensor, ellipsoids: Solids) -> _Hits:
    radii = ellipsoids.radii.T[:, None]
    start, way = (starts - ellipsoids.centres.T[:, None]) / radii, rays / radii
    a, b, c = way.square().sum(0), (start * way).sum(0), start.square().sum(0) - 1
    inside = b * b - a * c
    enter = (-b - inside.clamp(min=0).sqrt()) / a
    return _Hits(*enter.masked_fill_((inside < 0) | (enter < 0), _FAR).min(1))


def _hits(street: Street, starts: Tensor, rays: Tensor) -> list[_Hits]:
    """On boxes, and on ellipsoids. One of `starts` and `rays` is [N, 3], and the other [1, 3]."""
    pieces = []
    for first in range(0, max(len(starts), len(rays)), _RAYS_AT_ONCE):
        part = [
            (each if len(each) == 1 else each[first : first + _RAYS_AT_ONCE])
            .T[..., None]
            .contiguous()
            for each in (starts, rays)
        ]
        pieces.append(
            (
                _box_hits(part[0], part[1], street.boxes),
                _ellipsoid_hits(part[0], part[1], street.ellipsoids),
            )
        )
    return [_Hits(*map(torch.cat, zip(*kind))) for kind in zip(*pieces)]


def _noise(u: Tensor, v: Tensor) -> Tensor:
    """Smooth, from -1 to 1, with features one unit large."""
    cells = torch.rand(1, 1, 64, 64, generator=torch.Generator().manual_seed(0))
    coords = torch.stack([u, v % 63], 1)[None, None]
    return 2 * remap(cells, coords, wrap=True).flatten() - 1


def _ground(street: Street, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    zone = (y.abs() > street.road_edge).long() + (y.abs() > street.sidewalk_edge)
    colours = torch.tensor([street.road_colour, street.sidewalk_colour, street.grass_colour])[zone]
    marking = ((y.abs() < 0.1) & (x % 6 < 3)) | ((y.abs() - street.road_edge).abs() < 0.1)
    joint = (zone == 1) & ((x % 0.9 < 0.1) | (y % 0.9 < 0.1))
    colours = torch.where(marking[:, None], 0.8, colours * (1 - 0.3 * joint[:, None]))
    return colours, torch.tensor([scene.ROAD, scene.SIDEWALK, scene.TERRAIN])[zone]


def _sky(street: Street, rays: Tensor) -> Tensor:
    height = rays[:, 2].clamp(min=0)
    u, v = (street.texture_shift + 2 * rays[:, axis] / (height + 0.25) for axis in (0, 1))
    clouds = (_noise(u, v) + 0.4 * _noise(3 * u, 3 * v)).clamp(0, 1)
    return torch.lerp(
        torch.tensor(street.sky_colour),
        torch.tensor(0.92),
        clouds.maximum((-6 * height).exp())[:, None],
    )


def _trace(street: Street, start: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
    """Colours [N, 3] and labels [N]."""
    on_box, on_round = _hits(street, start[None], rays)
    to_ground = torch.where(rays[:, 2] < 0, -start[2] / rays[:, 2], _FAR).clamp(max=_FAR)
    distances, kind = torch.stack([to_ground, on_box.distances, on_round.distances]).min(0)
    points = start + distances[:, None] * rays
    colours, labels = _ground(street, points[:, 0] + street.texture_shift, points[:, 1])
    normals = torch.tensor([0.0, 0, 1]).repeat(len(rays), 1)
    for number, (solids, hits) in enumerate(
        ((street.boxes, on_box), (street.ellipsoids, on_round)), 1
    ):
        mine = kind == number
        which = hits.solids[mine]
        local = (points[mine] - solids.centres[which]) / solids.radii[which]
        outward = (
            local / solids.radii[which]
            if number == 2
            else local * F.one_hot(local.abs().argmax(1), 3)
        )
        normals[mine], colours[mine], labels[mine] = (
            F.normalize(outward, dim=1),
            solids.colours[which],
            solids.labels[which].long(),
        )

    x, y, z = (points + torch.tensor([street.texture_shift, 0, 0])).T
    along = torch.where(normals[:, 0].abs() > 0.5, y, x)
    window = (labels == scene.BUILDING) & (along % 2.6 < 1.2) & ((z - 1) % 3 < 1.5)
    colours = torch.where(window[:, None], 0.35 * torch.tensor(street.sky_colour), colours)
    roughness = torch.tensor([0.12, 0.1, 0.08, 0.05, 0.5, 0.3, 0, 0.05, 0.03])[labels]
    grain = _noise(3 * (x + 0.7 * z), 3 * (y + z)) + 0.7 * _noise(0.5 * x + z, 0.5 * y - z)

    sun = torch.tensor(street.sun)
    facing = (normals @ sun).clamp(min=0) * (distances < _FAR)
    if len(lit := facing.nonzero()[:, 0]) > 1:
        blocked = _hits(street, (points + 0.02 * normals)[lit], sun[None])
        facing[lit] *= torch.minimum(blocked[0].distances, blocked[1].distances) >= _FAR
    light = (1.05 - 0.6 * street.sunshine) * (
        0.85 + 0.15 * normals[:, 2]
    ) + street.sunshine * facing
    colours = colours * (light * (1 + roughness * grain))[:, None]
    colours = torch.lerp(torch.tensor(0.85), colours, (-distances / _HAZE_METRES).exp()[:, None])
    missed = distances >= _FAR
    return torch.where(missed[:, None], _sky(street, rays), colours), labels.masked_fill(
        missed, scene.SKY
    )


def render(
    street: Street,
    view: Projection,
    position: Sequence[float] = (0, 0, 1.5),
    heading_deg: float = 0,
) -> tuple[Tensor, Tensor]:
    """uint8 [3, H, W] and its labels [H, W], from a rig at `position` in the lane, turned right."""
    rays, seen = view.unproject(view.pixel_grid() + torch.tensor(_SAMPLES)[:, None, None])
    cos, sin = math.cos(math.radians(heading_deg)), math.sin(math.radians(heading_deg))
    turn = torch.tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]], dtype=torch.float64)
    start = turn.new_tensor(position) + turn.new_tensor([0, street.lane, 0])
    if isinstance(view, Camera):
        start, turn = start + turn @ view.camera_to_rig[:3, 3], turn @ view.camera_to_rig[:3, :3]
    colours, labels = _trace(street, start.float(), (rays.flatten(0, 2) @ turn.T).float())
    image = colours.view(rays.shape).mean(0).permute(2, 0, 1) * seen[0]
    return (255 * image.clamp(0, 1)).round().byte(), labels.view(seen.shape)[0].masked_fill(
        ~seen[0], VOID
    ).byte()
