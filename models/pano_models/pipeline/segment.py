"""`pano segment`: from images and videos to files of labels and overlays."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from pano_models.io import images, jobs, results, videos
from pano_models.io.overlap import BackgroundWriter
from pano_models.io.provenance import Stamp
from pano_models.labels import VOID
from pano_models.pipeline import runner
from pano_models.pipeline.predictor import Predictor

_KINDS = ("overlays", "labels", "uncertainty")  # of results, and their folders
Drawing = Callable[[], list[Image.Image]]  # of each kind that was asked for


def _label(predictor: Predictor, frame_set: runner.FrameSet) -> Drawing:
    """Runs the network now, and leaves the drawing to the thread that writes."""
    predicted, pixels, _ = predictor.run(frame_set.frames, with_image=True, to_host=True)
    assert pixels is not None
    maps = [each[0].numpy() for each in predicted]
    if frame_set.seen is not None and predictor.rig is None:
        maps = [np.where(frame_set.seen, each, VOID) for each in maps]
    return lambda: [
        images.overlay(images.as_image(pixels), maps[0], predictor.model.classes),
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


def run(predictor: Predictor, inputs: Sequence[Path], out: Path) -> None:
    rig = predictor.rig
    if rig is None and predictor.cameras:
        raise ValueError("the file does not describe its rig; write it with pano export --rig")
    kept, kinds = [out / kind for kind in _KINDS], _KINDS[: 2 + predictor.uncertainty]
    planned = jobs.of_rig(rig, inputs, kept) if rig else jobs.single(inputs, kept)
    planned = results.place(planned, lambda job: _results(job, out, kinds))
    label = functools.partial(_label, predictor)

    def remove_stale(job: jobs.Job, kinds: Sequence[str]) -> None:
        for kind, path in _results(job, out, kinds):
            results.remove_stale(kind, path)

    def write(draw: Drawing, job: jobs.Job) -> None:
        stamp = Stamp.of("", job.sources)
        for image, (kind, path) in zip(draw(), _results(job, out, kinds)):
            images.write(image, path, str(stamp._replace(kind=kind)))
        remove_stale(job, _KINDS[len(kinds) :])

    def work(job: jobs.Job, frame_sets: runner.FrameSets, fps: float) -> Callable[[], None] | None:
        if not job.is_video:
            return functools.partial(write, label(next(frame_sets)), job)
        stamp, overlays = Stamp.of("overlays", job.sources), job.result(out / "overlays", ".mp4")
        with videos.open_writer(overlays, fps, str(stamp)) as add, BackgroundWriter() as writer:

            def write_frame(draw: Drawing, index: int) -> None:
                overlay, *maps = draw()
                add(np.asarray(overlay))
                if index == 0:  # A run that ends early must not leave a mix of old and new frames.
                    remove_stale(job, _KINDS)
                for image, kind in zip(maps, kinds[1:]):
                    path = job.result(out / kind) / f"{index:06}.png"
                    images.write(image, path, str(stamp._replace(kind=kind)))

            for index, frame_set in enumerate(frame_sets):
                writer.run(write_frame, label(frame_set), index)
        return None

    runner.run(planned, work, predictor.device, "Segmenting")
