"""What cameras and panoramas share: a mapping between rays and pixels."""

import abc
import numbers
from typing import Any

import torch
from torch import Tensor

UNSEEN = 255  # the label of a pixel that no camera sees
NO_PIXEL = -1e6  # both coordinates of a ray that a projection cannot show
MAX_PIXELS = 2**27  # 16384×8192


class Projection(abc.ABC):
    """An image's geometry. Integers are pixel centres, and (0, 0) is the top left pixel."""

    width: int
    height: int

    @property
    def size_hw(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def wraps(self) -> bool:
        """Whether the left and right edges join."""
        return False

    def project(self, rays: Any) -> tuple[Tensor, Tensor]:
        """Rays [..., 3] of any length to pixels [..., 2], and whether each is seen [...].

        A ray that has no pixel at all, such as one behind a pinhole, lands far outside.
        """
        x, y, valid = self._project(*_coordinates("rays", rays, 3))
        valid = valid & x.isfinite() & y.isfinite()
        pixels = torch.where(valid[..., None], torch.stack([x, y], -1), NO_PIXEL)
        return pixels, valid & self._contains(x, y)

    def unproject(self, pixels: Any) -> tuple[Tensor, Tensor]:
        """Pixels [..., 2] to unit rays [..., 3], and whether each is seen [...].

        A pixel that has no ray at all, such as one past a lens's fold, gives zeros.
        """
        x, y = _coordinates("pixels", pixels, 2)
        *ray, valid = self._unproject(x, y)
        length = (ray[0].square() + ray[1].square() + ray[2].square()).sqrt()
        valid = valid & length.isfinite()
        rays = torch.where(valid[..., None], torch.stack(ray, -1) / length[..., None], 0)
        return rays, valid & self._contains(x, y)

    def pixel_grid(self) -> Tensor:
        """Every pixel's x and y: float64 [height, width, 2]."""
        x, y = (torch.arange(side, dtype=torch.float64) for side in (self.width, self.height))
        return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)

    @abc.abstractmethod
    def _project(self, x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rays' x and y in the image, and whether they exist."""

    @abc.abstractmethod
    def _unproject(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The pixels' rays at any length, and whether they exist."""

    @abc.abstractmethod
    def _contains(self, x: Tensor, y: Tensor) -> Tensor:
        """Whether the image has these pixels."""

    def _check_size(self) -> None:
        for name in ("width", "height"):
            side = getattr(self, name)
            if not isinstance(side, numbers.Integral) or isinstance(side, bool) or side < 1:
                raise ValueError(f"{name} must be a whole number of pixels, got {side!r}")
            object.__setattr__(self, name, int(side))
        if self.width * self.height > MAX_PIXELS:
            raise ValueError(
                f"a width of {self.width} and a height of {self.height} pass the limit of "
                f"{MAX_PIXELS:,} pixels"
            )


def _coordinates(name: str, points: Any, count: int) -> tuple[Tensor, ...]:
    points = points if isinstance(points, Tensor) else torch.tensor(points, dtype=torch.float64)
    if points.shape[-1:] != (count,):
        raise ValueError(f"{name} must be [..., {count}], got shape {list(points.shape)}")
    points = points if points.dtype == torch.float64 else points.float()
    return tuple(points.movedim(-1, 0).contiguous())
