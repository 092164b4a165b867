"""Turns one image and its labels into a training sample. Both share every draw."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image, ImageFilter
from torch import Tensor

from pano_kernels.geometry import Gamma, Panoramic, Skew
from pano_models.io import images
from pano_models.labels import VOID
from pano_models.training.settings import Augment

Box = tuple[float, float, float, float]


def _window(
    side: int, scaled: int, wanted: int, shift: int, rng: np.random.Generator
) -> tuple[float, float, int, int]:
    """Along one axis: the part of the image that is taken, its new length, and where it lands."""
    first = int(rng.integers(max(0, scaled - wanted) + 1) + rng.integers(-shift, shift + 1))
    start = min(max(first, 0), scaled - 1)
    end = max(min(first + wanted, scaled), start + 1)
    return start * side / scaled, end * side / scaled, end - start, start - first


class Augmenter:
    def __init__(self, settings: Augment, size: tuple[int, int]) -> None:
        self.settings, self.size = settings, size
        self.batched = (
            (settings.skew, Skew(settings.skew_deg)),
            (settings.panoramic, Panoramic(settings.fov_deg)),
            (settings.gamma, Gamma()),
        )

    def _placed(
        self, image: Image.Image, labels: Image.Image, rng: np.random.Generator
    ) -> tuple[Image.Image, Image.Image]:
        """Only what the crop keeps is ever resized."""
        settings, size = self.settings, self.size
        scaled = settings.resize or (image.size[::-1] if settings.scale else size)
        factor = rng.uniform(min(settings.scale), max(settings.scale)) if settings.scale else 1
        (top, bottom, height, y), (left, right, width, x) = (
            _window(side, max(1, round(new * factor)), wanted, settings.shift, rng)
            for side, new, wanted in zip(image.size[::-1], scaled, size)
        )
        smooth = Image.Resampling.BILINEAR if settings.scale else Image.Resampling.BICUBIC

        def place(image: Image.Image, how: Image.Resampling, fill: int) -> Image.Image:
            part = image.resize((width, height), how, (left, top, right, bottom))
            if (height, width) == size:
                return part
            canvas = Image.new(image.mode, size[::-1], fill)
            canvas.paste(part, (x, y))
            return canvas

        return place(image, smooth, 0), place(labels, Image.Resampling.NEAREST, VOID)

    def __call__(
        self, image: Image.Image, labels: npt.NDArray[Any] | None, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """uint8 [H, W, 3], and labels [H, W]. Absent labels become 0, and void in any padding."""
        settings = self.settings
        ids = Image.new("L", image.size) if labels is None else Image.fromarray(labels)
        image, ids = self._placed(image, ids, rng)
        if rng.random() < settings.flip:
            image, ids = (each.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for each in (image, ids))
        if rng.random() < settings.blur:
            image = image.filter(ImageFilter.GaussianBlur(settings.blur_radius))
        x, y = images.as_batch(image), torch.from_numpy(np.array(ids))[None]
        generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
        for probability, augment in self.batched:
            if rng.random() < probability:
                x, moved = augment(x, y, generator=generator)
                y = y if moved is None else moved
        x = x[0].permute(1, 2, 0)
        if rng.random() < settings.noise:
            noise = torch.empty(x.shape).normal_(0.5, settings.noise_level, generator=generator)
            x = noise.add_(x).clamp_(0, 255).byte()
        return x, y[0]
