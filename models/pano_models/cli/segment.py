"""`pano segment`."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pano_models.cli import models, running
from pano_models.cli.options import RigOptions
from pano_models.cli.rigs import Stitching
from pano_models.io import images, jobs, results, videos
from pano_models.io.overlap import Behind
from pano_models.io.provenance import Stamp
from pano_models.labels import VOID
from pano_models.networks.segmenter import Segmenter

_KINDS = ("overlays", "labels", "uncertainty")  # of results, and their folders
Drawing = Callable[[], list[Image.Image]]  # of each kind that was asked for


@dataclass(frozen=True)
class _Labeller:
    model: Segmenter
    max_pixels: int
    wrap: bool
    stitching: Stitching | None
    per_camera: bool
    uncertainty: bool

    def _predict(self, image: Tensor, wrap: bool) -> list[Tensor]:
        """uint8 [1, H, W]: the labels, and any uncertainty."""
        height, width = image.shape[2:]
        if (factor := math.sqrt(self.max_pixels / (height * width))) < 1:
            size = max(1, round(width * factor)), max(1, round(height * factor))
            smaller = images.as_image(image).resize(size, Image.Resampling.BICUBIC)
            image = images.as_batch(smaller).to(image.device)
        x = self.model.preprocessing(image)
        if not self.uncertainty:
            return [self.model.predict(x, (height, width), wrap=wrap).byte()]
        labels, entropy = self.model.predict_with_uncertainty(x, (height, width), wrap=wrap)
        return [labels.byte(), (255 * entropy).round().byte()]

    def _image_and_maps(self, frames: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if self.stitching is None:
            return frames[0], self._predict(frames[0], self.wrap)
        stitcher = self.stitching.stitcher_for(frames)
        panorama = stitcher(frames)
        if "rig" in self.model.metadata:
            return panorama, [self.model.labels_of_frames(frames).byte()]  # type: ignore[operator]
        if self.per_camera:
            maps = zip(*(self._predict(frame, False) for frame in frames))
            return panorama, [stitcher.labels(each) for each in maps]
        return panorama, [stitcher.mask(each) for each in self._predict(panorama, self.wrap)]

    def __call__(self, instant: running.Instant) -> Drawing:
        image, predicted = self._image_and_maps(instant.frames)
        image, maps = image.cpu(), [each[0].cpu().numpy() for each in predicted]
        if instant.seen is not None and self.stitching is None:
            maps = [np.where(instant.seen, each, VOID) for each in maps]
        return lambda: [
            images.overlay(images.as_image(image), maps[0], self.model.classes),
            *map(Image.fromarray, maps),
        ]


def _frames_in(folder: Path) -> list[Path]:
    return [each for each in folder.glob("*.png") if re.fullmatch(r"\d{6,}", each.stem)]


def _results(job: jobs.Job, out: Path, kinds: Sequence[str]) -> Iterator[tuple[str, Path]]:
    """Of a video's frames, only those that exist."""
    for kind in kinds:
        if job.is_video and kind != "overlays":
            yield from ((kind, path) for path in _frames_in(job.result(out / kind)))
        else:
            yield kind, job.result(out / kind, ".mp4" if job.is_video else ".png")


def run(
    inputs: Sequence[Path], weights: str, out: Path, device: torch.device, *, max_pixels: int,
    wrap: bool | None, per_camera: bool, uncertainty: bool, precision: str,
    options: RigOptions,
) -> None:  # fmt: skip
    model = models.for_inference(weights, device, precision)
    stitching = None
    if "rig" in model.metadata:
        if per_camera or uncertainty:
            raise ValueError(f"{weights} holds a rig, and gives only the panorama's labels")
        stitching = Stitching.of_file(model.metadata, options, model.device)
    elif options.rig is not None:
        stitching = Stitching(options, model.device)
    elif per_camera or options != RigOptions():
        raise ValueError("--per-camera and the options of the rig and the panorama need --rig")
    if models.is_exported(weights):
        if wrap not in (None, exported := model.metadata.get("wrap", False)):
            raise ValueError(f"{weights} was exported {'with' if exported else 'without'} --wrap")
        wrap = exported
    elif wrap is None:
        wrap = stitching is not None and stitching.target.wraps
    kept, kinds = [out / kind for kind in _KINDS], _KINDS[: 2 + uncertainty]
    planned = jobs.of_rig(stitching.rig, inputs, kept) if stitching else jobs.single(inputs, kept)
    planned = results.place(planned, lambda job: _results(job, out, kinds))
    label = _Labeller(model, max_pixels, bool(wrap), stitching, per_camera, uncertainty)

    def remove_stale(job: jobs.Job, kinds: Sequence[str]) -> None:
        for kind, path in _results(job, out, kinds):
            results.remove_stale(kind, path)

    def write(draw: Drawing, job: jobs.Job) -> None:
        stamp = Stamp.of("", job.sources)
        for image, (kind, path) in zip(draw(), _results(job, out, kinds)):
            images.write(image, path, str(stamp._replace(kind=kind)))
        remove_stale(job, _KINDS[len(kinds) :])

    def work(job: jobs.Job, instants: running.Instants, fps: float) -> Callable[[], None] | None:
        if not job.is_video:
            return functools.partial(write, label(next(instants)), job)
        stamp, overlays = Stamp.of("overlays", job.sources), job.result(out / "overlays", ".mp4")
        with videos.writing(overlays, fps, str(stamp)) as add, Behind() as writer:

            def write_frame(draw: Drawing, index: int) -> None:
                overlay, *maps = draw()
                add(np.asarray(overlay))
                if index == 0:  # A run that ends early must not leave a mix of old and new frames.
                    remove_stale(job, _KINDS)
                for image, kind in zip(maps, kinds[1:]):
                    path = job.result(out / kind) / f"{index:06}.png"
                    images.write(image, path, str(stamp._replace(kind=kind)))

            for index, instant in enumerate(instants):
                writer.run(write_frame, label(instant), index)
        return None

    running.run(planned, work, model.device, "Segmenting")
