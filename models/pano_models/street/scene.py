"""What stands where. The street runs along x, in rig axes and metres, with the ground at z = 0."""

import colorsys
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CLASSES = ("road", "sidewalk", "building", "pole", "vegetation", "terrain", "sky", "person", "car")
ROAD, SIDEWALK, BUILDING, POLE, VEGETATION, TERRAIN, SKY, PERSON, CAR = range(len(CLASSES))

_REACH = 45  # to either end

Triple = tuple[float, float, float]


class Solids(NamedTuple):
    """Upright boxes or ellipsoids."""

    centres: Tensor  # [N, 3]
    radii: Tensor  # [N, 3]
    colours: Tensor  # [N, 3]
    labels: Tensor  # [N]


class Street:
    def __init__(self, seed: int | tuple[int, ...]) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self._parts: dict[bool, list[tuple[Triple, Triple, Triple, int]]] = {False: [], True: []}
        self.road_edge = rng.uniform(3.5, 6)
        self.sidewalk_edge = self.road_edge + rng.uniform(2, 3.5)
        self.lane = rng.uniform(-1.5, 1.5)  # where the camera drives
        self.road_colour, self.sidewalk_colour, self.grass_colour = (
            self._colour(*each)
            for each in (
                ((0.55, 0.7), (0, 0.1), (0.25, 0.45)),
                ((0, 0.15), (0.03, 0.25), (0.42, 0.7)),
                ((0.15, 0.32), (0.4, 0.7), (0.35, 0.6)),
            )
        )
        self.sky_colour = self._colour((0.56, 0.62), (0.15, 0.6), (0.75, 0.95))
        azimuth, elevation = rng.uniform(0, math.tau), rng.uniform(0.6, 1.3)
        self.sun = (
            math.cos(elevation) * math.cos(azimuth),
            math.cos(elevation) * math.sin(azimuth),
            math.sin(elevation),
        )
        self.sunshine, self.texture_shift = rng.uniform(0.2, 0.7), rng.uniform(0, 50)
        for side in (-1, 1):
            self._add_buildings(side)
            self._add_furniture(side)
            self._add_cars(side)
        self.boxes, self.ellipsoids = (
            Solids(
                *(torch.tensor(np.array(each, np.float32)) for each in zip(*self._parts[is_round]))
            )
            for is_round in (False, True)
        )

    def _colour(self, *hsv_ranges: tuple[float, float]) -> Triple:
        return colorsys.hsv_to_rgb(*(self._rng.uniform(*each) for each in hsv_ranges))

    def _add(
        self, label: int, centre: Triple, radii: Triple, colour: Triple, is_round: bool = False
    ) -> None:
        self._parts[is_round].append((centre, radii, colour, label))

    def _add_tree(self, x: float, y: float) -> None:
        radius, trunk = self._rng.uniform(1.2, 2.6), self._rng.uniform(1.5, 3)
        self._add(VEGETATION, (x, y, trunk), (0.2, 0.2, trunk), (0.3, 0.22, 0.14))
        leaves = self._colour((0.18, 0.38), (0.4, 0.8), (0.25, 0.55))
        self._add(VEGETATION, (x, y, trunk + radius), (radius, radius, 1.2 * radius), leaves, True)

    def _add_buildings(self, side: int) -> None:
        rng, x = self._rng, -_REACH - self._rng.uniform(0, 10)
        while x < _REACH:
            half, front = rng.uniform(4, 9), self.sidewalk_edge + rng.choice([0, rng.uniform(1, 5)])
            if rng.random() < 0.7:
                height = rng.uniform(2.5, 8)
                walls = self._colour(
                    (-0.02, 0.16) if rng.random() < 0.75 else (0.3, 0.65), (0.05, 0.5), (0.4, 0.9)
                )
                self._add(
                    BUILDING, (x + half, side * (front + 5), height), (half, 5, height), walls
                )
            else:
                for _ in range(2):
                    self._add_tree(x + rng.uniform(0, 2 * half), side * (front + rng.uniform(1, 9)))
            x += 2 * half

    def _add_furniture(self, side: int) -> None:
        rng = self._rng

        def on_sidewalk(reach: float) -> tuple[float, float]:
            return rng.uniform(-reach, reach), side * rng.uniform(
                self.road_edge + 0.3, self.sidewalk_edge - 0.4
            )

        for x in np.arange(-30, 30, 12) + rng.uniform(0, 12):
            grey, height = self._colour((0.3, 0.7), (0, 0.2), (0.2, 0.7)), rng.uniform(2, 3.5)
            self._add(POLE, (x, side * (self.road_edge + 0.3), height), (0.14, 0.14, height), grey)
        for _ in range(rng.integers(3)):
            self._add_tree(*on_sidewalk(35))
        for _ in range(rng.integers(3, 8)):
            (x, y), tall = on_sidewalk(22), rng.uniform(0.85, 1.1)
            self._add(
                PERSON,
                (x, y, 0.45 * tall),
                (0.2, 0.2, 0.45 * tall),
                self._colour((0.5, 0.75), (0, 0.6), (0.1, 0.5)),
            )
            self._add(
                PERSON,
                (x, y, 1.2 * tall),
                (0.33, 0.33, 0.45 * tall),
                self._colour((0, 1), (0.2, 0.9), (0.3, 0.95)),
                True,
            )
            self._add(
                PERSON,
                (x, y, 1.72 * tall),
                (0.15, 0.15, 0.17),
                self._colour((0.04, 0.09), (0.3, 0.55), (0.35, 0.95)),
                True,
            )

    def _add_cars(self, side: int) -> None:
        rng = self._rng
        for slot in np.arange(-30, 33, 6) + rng.uniform(-3, 3):
            parked = rng.random() < 0.7
            y = side * (self.road_edge - 1 if parked else rng.uniform(1, 2))
            if rng.random() > 0.3 or (abs(slot) < 5 and abs(y - self.lane) < 2.2):
                continue
            paint, half = self._colour((0, 1), (0, 0.9), (0.15, 0.95)), rng.uniform(1.8, 2.4)
            self._add(CAR, (slot, y, 0.6), (half, 0.88, 0.35), paint)
            self._add(CAR, (slot - 0.2, y, 1.2), (0.55 * half, 0.78, 0.26), (0.12, 0.16, 0.2))
            self._add(CAR, (slot - 0.2, y, 1.5), (0.56 * half, 0.8, 0.05), paint)
            for axle in (-0.6, 0.6):
                self._add(CAR, (slot + axle * half, y, 0.3), (0.3, 0.9, 0.3), (0.06, 0.06, 0.06))
