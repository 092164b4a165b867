"""Augmentations that make pinhole images look like side cameras, other light, or panoramas.

Each is called with images [B, C, H, W], which are uint8 or from 0 to 1, optional labels
[B, H, W], and an optional generator. It draws parameters per image, and returns images and labels.
"""

import abc
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pano_kernels.geometry.panoramas import PANORAMAS
from pano_kernels.geometry.projection import NO_PIXEL, UNSEEN
from pano_kernels.ops._core.images import BLENDED_DTYPES, check_image, round_to
from pano_kernels.ops.remap import remap

Range = tuple[float, float]


def _check_range(name: str, value: Range, low: float, high: float) -> None:
    if len(value) != 2 or not low <= value[0] <= value[1] <= high:
        raise ValueError(f"{name} must be (lowest, highest) within {low} to {high}, got {value}")


def _lerp(bounds: Range, uniform: Tensor) -> Tensor:
    return bounds[0] + (bounds[1] - bounds[0]) * uniform


def _centred(side: int, device: torch.device) -> Tensor:
    return torch.arange(side, device=device, dtype=torch.float32) - (side - 1) / 2


def _warp(
    images: Tensor, labels: Tensor | None, x: Tensor, y: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Sample at coordinates relative to the centre. The outer half pixel is not darkened."""
    half_height, half_width = images.shape[2] / 2, images.shape[3] / 2
    inside = (x.abs() <= half_width) & (y.abs() <= half_height)
    x = (x + (half_width - 0.5)).clamp_(0, 2 * half_width - 1)
    y = (y + (half_height - 0.5)).clamp_(0, 2 * half_height - 1)
    coords = torch.stack(torch.broadcast_tensors(x, torch.where(inside, y, NO_PIXEL)), -1)
    if labels is not None:
        labels = remap(labels[:, None], coords, mode="nearest", fill=UNSEEN)[:, 0]
    return remap(images, coords), labels


class _Augmentation(abc.ABC):
    def __call__(
        self,
        images: Tensor,
        labels: Tensor | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        name = type(self).__name__
        check_image(name, "images", images, BLENDED_DTYPES)
        if labels is not None and labels.shape != (len(images), *images.shape[2:]):
            raise ValueError(
                f"{name}: labels must be [B, H, W] for images of {list(images.shape)}, got "
                f"{list(labels.shape)}"
            )
        # Drawn where the generator lives, so that one seed gives one result on every device.
        device = "cpu" if generator is None else generator.device
        uniform = torch.rand(
            len(images), 2, generator=generator, device=device, dtype=torch.float64
        )
        return self.apply(images, labels, *self.draw(*uniform.cpu().T))

    @abc.abstractmethod
    def draw(self, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        """What `apply` takes, from two uniform numbers for each image."""

    @abc.abstractmethod
    def apply(
        self, images: Tensor, labels: Tensor | None, *parameters: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The same with given values, each [B]."""


def _per_image(values: Tensor, images: Tensor) -> Tensor:
    return torch.as_tensor(values).float().to(images.device).view(-1, 1, 1)


@dataclass(frozen=True)
class Skew(_Augmentation):
    """The homography that keeps the right corners and moves the left ones w·tan α up and down.

    α is uniform in `angle_deg`. `side` is "left", "right" for the mirror image, or "both".
    `apply` takes α in degrees, negative for the right.
    """

    angle_deg: Range = (20.0, 50.0)
    side: str = "both"

    def __post_init__(self) -> None:
        _check_range("Skew: angle_deg", self.angle_deg, 10, 70)
        if self.side not in ("left", "right", "both"):
            raise ValueError(f'Skew: side must be "left", "right" or "both", got {self.side!r}')

    def draw(self, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        mirrored = second < {"left": 0, "both": 0.5, "right": 1}[self.side]
        return (_lerp(self.angle_deg, first) * torch.where(mirrored, -1, 1),)

    def apply(
        self, images: Tensor, labels: Tensor | None, *parameters: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        (height, width), angle = images.shape[2:], _per_image(parameters[0], images)
        sign = torch.where(angle < 0, -1, 1)
        stretch = 1 + 2 * width / height * angle.abs().deg2rad().tan()
        along = 0.5 + sign * _centred(width, images.device) / width  # from the stretched edge
        zoom = stretch - (stretch - 1) * along
        x, y = (
            sign * (along / zoom - 0.5) * width,
            _centred(height, images.device)[:, None] / zoom,
        )
        return _warp(images, labels, x, y)


@dataclass(frozen=True)
class Gamma(_Augmentation):
    """out = in^(1/γ), with γ from a normal distribution truncated to (0, 3]. `apply` takes γ."""

    mean: float = 1.0
    std: float = 0.5

    def __post_init__(self) -> None:
        if not (0 < self.mean <= 3 and 0 < self.std < math.inf):
            raise ValueError(
                f"Gamma: mean must be in (0, 3] and std positive, got {self.mean} and {self.std}"
            )

    def draw(self, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        low, high = torch.special.ndtr((first.new_tensor([0, 3]) - self.mean) / self.std).tolist()
        gamma = self.mean + self.std * torch.special.ndtri(_lerp((high, low), first))
        return (gamma.clamp(1e-6, 3),)

    def apply(
        self, images: Tensor, labels: Tensor | None, *parameters: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        power = 1 / _per_image(parameters[0], images)[..., None]
        if images.dtype != torch.uint8:
            return images.clamp(min=0).pow(power).to(images.dtype), labels
        levels = torch.linspace(0, 1, 256, device=images.device, dtype=torch.float32)
        luts = round_to(255 * levels.pow(power), torch.uint8)  # [B, 1, 1, 256]
        return luts.expand(*images.shape[:3], -1).gather(3, images.long()), labels


@dataclass(frozen=True)
class Panoramic(_Augmentation):
    """The part of a panorama that a pinhole image fills, at a uniform pitch and roll.

    The canvas keeps the image's size, and is centred on its axis. Its columns are as far apart
    in azimuth as the image's middle ones are in angle. What the image does not reach is black,
    with label 255. `fov_deg` is its horizontal field of view. `apply` takes degrees of pitch
    (up) and roll (clockwise).
    """

    fov_deg: float = 60.0
    pitch_deg: Range = (-30.0, 30.0)
    roll_deg: Range = (-10.0, 10.0)
    projection: str = "equirectangular"

    def __post_init__(self) -> None:
        if not 0 < self.fov_deg < 180:
            raise ValueError(f"Panoramic: fov_deg must lie between 0 and 180, got {self.fov_deg}")
        if self.projection not in PANORAMAS:
            raise ValueError(
                f"Panoramic: projection must be one of {tuple(PANORAMAS)}, got {self.projection!r}"
            )
        _check_range("Panoramic: pitch_deg", self.pitch_deg, -80, 80)
        _check_range("Panoramic: roll_deg", self.roll_deg, -180, 180)

    def draw(self, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        return _lerp(self.pitch_deg, first), _lerp(self.roll_deg, second)

    def apply(
        self, images: Tensor, labels: Tensor | None, *parameters: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        (height, width), panorama = images.shape[2:], PANORAMAS[self.projection]
        pitch, roll = (_per_image(each, images).deg2rad() for each in parameters)
        focal = width / 2 / math.tan(math.radians(self.fov_deg) / 2)
        azimuth = _centred(width, images.device) / focal
        level = (
            panorama.level(pitch.cos(), pitch.sin())
            - _centred(height, images.device)[:, None] / focal
        )
        radius, up = panorama.radius_and_height(level)
        forward, right = radius * azimuth.cos(), radius * azimuth.sin()
        depth = forward * pitch.cos() + up * pitch.sin()
        down = forward * pitch.sin() - up * pitch.cos()
        valid = (depth > 0) & (radius >= 0) & (azimuth.abs() <= math.pi)
        scale = torch.where(valid, focal / depth, math.nan)
        x, y = (
            (right * roll.cos() + down * roll.sin()) * scale,
            (down * roll.cos() - right * roll.sin()) * scale,
        )
        return _warp(images, labels, x.nan_to_num_(NO_PIXEL), y)
