"""Cylindrical and equirectangular panoramas. Their rays are in rig axes: forward, left, up."""

import abc
import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from pano_kernels.geometry.projection import Projection

_EDGE_TOLERANCE = 1e-3  # pixels by which a ray on the image's very edge may seem to miss it


@dataclass(frozen=True)
class Panorama(Projection):
    """Columns are evenly spaced in azimuth, which grows to the right.

    Args:
        fov_deg: The horizontal field of view.
        yaw_deg: The azimuth of the middle.
        elevation_deg: The bottom and top edges. By default pixels are square, about the horizon.
    """

    width: int
    height: int
    _: KW_ONLY
    fov_deg: float = 360.0
    yaw_deg: float = 0.0
    elevation_deg: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        self._check_size()
        if not 0 < self.fov_deg <= 360:
            raise ValueError(f"fov_deg must be above 0 and at most 360, got {self.fov_deg}")
        if not math.isfinite(self.yaw_deg):
            raise ValueError(f"yaw_deg must be finite, got {self.yaw_deg}")
        if (edges := self.elevation_deg) is not None and not (
            len(edges) == 2 and -90 <= edges[0] < edges[1] <= 90
        ):
            raise ValueError(f"elevation_deg must be (bottom, top) within ±90, got {edges}")

    @property
    def wraps(self) -> bool:
        return self.fov_deg == 360

    @property
    def _focal(self) -> float:
        return self.width / math.radians(self.fov_deg)

    @abc.abstractmethod
    def _level_range(self) -> tuple[float, float]:
        """The levels of the bottom and top edges. A level is the vertical image coordinate."""

    @staticmethod
    @abc.abstractmethod
    def level(radius: Tensor, up: Tensor) -> Tensor:
        """The level of a ray, from its horizontal and vertical components."""

    @staticmethod
    @abc.abstractmethod
    def radius_and_height(level: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse, on a surface of radius 1."""

    @staticmethod
    def radial(vectors: Tensor) -> Tensor:
        """The components of vectors [..., 3] whose norm is constant on the panorama's surface."""
        return vectors

    def _project(self, x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        bottom, top = self._level_range()
        radius = torch.hypot(x, y)
        azimuth = (torch.atan2(-y, x) + (math.pi - math.radians(self.yaw_deg))) % math.tau - math.pi
        row = (top - self.level(radius, z)) * (self.height / (top - bottom)) - 0.5
        return azimuth * self._focal + (self.width - 1) / 2, row, (radius > 0) | (z != 0)

    def _unproject(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        bottom, top = self._level_range()
        azimuth = (x - (self.width - 1) / 2) / self._focal + math.radians(self.yaw_deg)
        radius, up = self.radius_and_height(top - (y + 0.5) * ((top - bottom) / self.height))
        return radius * azimuth.cos(), -radius * azimuth.sin(), up, radius >= -1e-7

    def _contains(self, x: Tensor, y: Tensor) -> Tensor:
        inside = (y - (self.height - 1) / 2).abs() <= self.height / 2 + _EDGE_TOLERANCE
        if self.wraps:
            return inside
        return inside & ((x - (self.width - 1) / 2).abs() <= self.width / 2 + _EDGE_TOLERANCE)


@dataclass(frozen=True)
class Cylinder(Panorama):
    """Rows are evenly spaced in height on a cylinder, so vertical objects keep their shape."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.elevation_deg and max(map(abs, self.elevation_deg)) == 90:
            raise ValueError("a cylinder cannot reach ±90°; use Equirectangular")

    def _level_range(self) -> tuple[float, float]:
        if self.elevation_deg is None:
            return -self.height / 2 / self._focal, self.height / 2 / self._focal
        bottom, top = (math.tan(math.radians(each)) for each in self.elevation_deg)
        return bottom, top

    @staticmethod
    def level(radius: Tensor, up: Tensor) -> Tensor:
        return up / radius

    @staticmethod
    def radius_and_height(level: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ones_like(level), level

    @staticmethod
    def radial(vectors: Tensor) -> Tensor:
        return vectors[..., :2]


@dataclass(frozen=True)
class Equirectangular(Panorama):
    """Rows are evenly spaced in elevation. At 2:1 or taller, 360° cover the whole sphere."""

    def _level_range(self) -> tuple[float, float]:
        if self.elevation_deg is None:
            top = min(math.pi, self.height / self._focal) / 2
            return -top, top
        return math.radians(self.elevation_deg[0]), math.radians(self.elevation_deg[1])

    @staticmethod
    def level(radius: Tensor, up: Tensor) -> Tensor:
        return torch.atan2(up, radius)

    @staticmethod
    def radius_and_height(level: Tensor) -> tuple[Tensor, Tensor]:
        return level.cos(), level.sin()


PANORAMAS: dict[str, type[Cylinder] | type[Equirectangular]] = {
    "cylinder": Cylinder,
    "equirectangular": Equirectangular,
}
