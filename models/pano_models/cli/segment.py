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

from pano_models import Segmenter, pictures, videos
from pano_models.cli import jobs, models, results, running
from pano_models.cli.options import RigOptions
from pano_models.cli.overlap import Behind
from pano_models.cli.rigs import Stitching
from pano_models.labels import VOID
from pano_models.provenance import Stamp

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

    def _predict(self, picture: Tensor, wrap: bool) -> list[Tensor]:
        """uint8 [1, H, W]: the labels, and any uncertainty."""
        height, width = picture.shape[2:]
        if (factor := math.sqrt(self.max_pixels / (height * width))) < 1:
            size = max(1, round(width * factor)), max(1, round(height * factor))
            smaller = pictures.as_picture(picture).resize(size, Image.Resampling.BICUBIC)
            picture = pictures.as_batch(smaller).to(picture.device)
        x = self.model.preprocessing(picture)
        if not self.uncertainty:
            return [self.model.predict(x, (height, width), wrap=wrap).byte()]
        labels, entropy = self.model.predict_with_uncertainty(x, (height, width), wrap=wrap)
        return [labels.byte(), (255 * entropy).round().byte()]

    def _picture_and_maps(self, frames: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if self.stitching is None:
            return frames[0], self._predict(frames[0], self.wrap)
        stitcher = self.stitching.stitcher_for(frames)
        panorama = stitcher(frames)
        if "rig" in self.model.facts:
            return panorama, [self.model.labels_of_frames(frames).byte()]  # type: ignore[operator]
        if self.per_camera:
            maps = zip(*(self._predict(frame, False) for frame in frames))
            return panorama, [stitcher.labels(each) for each in maps]
        return panorama, [stitcher.mask(each) for each in self._predict(panorama, self.wrap)]

    def __call__(self, instant: running.Instant) -> Drawing:
        picture, predicted = self._picture_and_maps(instant.frames)
        picture, maps = picture.cpu(), [each[0].cpu().numpy() for each in predicted]
        if instant.seen is not None and self.stitching is None:
            maps = [np.where(instant.seen, each, VOID) for each in maps]
        return lambda: [
            pictures.overlay(pictures.as_picture(picture), maps[0], self.model.classes),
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
    if "rig" in model.facts:
        if per_camera or uncertainty:
            raise ValueError(f"{weights} holds a rig, and gives only the panorama's labels")
        stitching = Stitching.of_file(model.facts, options, model.device)
    elif options.rig is not None:
        stitching = Stitching(options, model.device)
    elif per_camera or options != RigOptions():
        raise ValueError("--per-camera and the options of the rig and the panorama need --rig")
    if models.is_exported(weights):
        if wrap not in (None, exported := model.facts.get("wrap", False)):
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
        for picture, (kind, path) in zip(draw(), _results(job, out, kinds)):
            pictures.write(picture, path, str(stamp._replace(kind=kind)))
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
                for picture, kind in zip(maps, kinds[1:]):
                    path = job.result(out / kind) / f"{index:06}.png"
                    pictures.write(picture, path, str(stamp._replace(kind=kind)))

            for index, instant in enumerate(instants):
                writer.run(write_frame, label(instant), index)
        return None

    running.run(planned, work, model.device, "Segmenting")
