"""Frames to labels: stitch, shrink, normalise, run the network, and mask what no camera saw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image
from torch import Tensor

from pano_kernels.geometry import Stitcher
from pano_models.io import images
from pano_models.networks.segmenter import Segmenter


class Prediction(NamedTuple):
    maps: list[Tensor]  # uint8 [B, H, W]: the labels, then any uncertainty
    image: Tensor | None = None  # what they label, if it had to be made
    logits: Tensor | None = None  # the network's own, if asked for


def shrunk(image: Tensor, max_pixels: float) -> Tensor:
    height, width = image.shape[2:]
    if height * width <= max_pixels:
        return image
    scale = math.sqrt(max_pixels / (height * width))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    smaller = images.as_image(image).resize(size, Image.Resampling.BICUBIC)
    return images.as_batch(smaller).to(image.device)


@dataclass(frozen=True)
class Labeller:
    """The steps that `Predictor` runs, and that an exported `Pipeline` records."""

    model: Segmenter
    wrap: bool
    per_camera: bool = False
    uncertainty: bool = False
    max_pixels: int | None = None
    for_export: bool = False  # Keeps the logits, and int64 labels: TensorRT computes no uint8.

    def _segment(self, image: Tensor, wrap: bool) -> Prediction:
        model, size = self.model, (image.shape[2], image.shape[3])
        shown = image if self.max_pixels is None else shrunk(image, self.max_pixels)
        x = model.preprocessing.normalise(shown)
        if self.for_export:
            coarse = model.coarse_logits(x, size, wrap)
            return Prediction([model.labels_of(coarse)], image, coarse.logits)
        if self.uncertainty:
            labels, entropy = model.predict_with_uncertainty(x, size, wrap=wrap)
            return Prediction([labels.byte(), (255 * entropy).round().byte()], image)
        return Prediction([model.predict(x, size, wrap=wrap).byte()], image)

    def shrinks(self, frames: Sequence[Tensor], stitcher: Stitcher | None) -> bool:
        """Whether an image is too large for the network, and so passes through the host."""
        sizes: list[Sequence[int]] = [each.shape[2:] for each in frames]
        if stitcher is not None and not self.per_camera:
            sizes = [stitcher.target.size_hw]
        return max(map(math.prod, sizes)) > (self.max_pixels or math.inf)

    def __call__(self, frames: Sequence[Tensor], stitcher: Stitcher | None) -> Prediction:
        """From RGB [B, 3, H, W] of 0 to 255: one, or one for each camera of `stitcher`."""
        if stitcher is None:
            (frame,) = frames
            return self._segment(frame, self.wrap)
        if self.per_camera:
            kinds = zip(*(self._segment(frame, False).maps for frame in frames))
            return Prediction([stitcher.labels(each) for each in kinds])
        found = self._segment(stitcher(frames), self.wrap)
        return found._replace(maps=[stitcher.mask(each) for each in found.maps])


def check_unnormalised(owner: str, stitcher: Stitcher) -> None:
    if stitcher.affine is not None:
        raise ValueError(f"{owner} normalises for the model; give the Stitcher no mean and std")
