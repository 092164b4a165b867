"""`pano segment`: from images and videos to files of labels and overlays."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from pano_models.io import images, jobs, results, videos
from pano_models.io.overlap import BackgroundWriter
from pano_models.io.provenance import Stamp
from pano_models.labels import VOID
from pano_models.pipeline import runner
from pano_models.pipeline.predictor import Predictor
from pano_models.progress import warn

_KINDS = ("overlays", "labels", "uncertainty")  # of results, and their folders
Drawings = dict[str, Callable[[], Image.Image]]  # of each kind that was asked for


def _label(predictor: Predictor, frame_set: runner.FrameSet, overlays: bool) -> Drawings:
    """Runs the network now, and leaves the drawing to the threads that write."""
    predicted, pixels, _ = predictor.run(frame_set.frames, with_image=overlays, to_host=True)
    maps = [each[0].numpy() for each in predicted]
    if frame_set.seen is not None and predictor.rig is None:
        maps = [np.where(frame_set.seen, each, VOID) for each in maps]
    drawings: Drawings = {}
    if pixels is not None:
        classes = predictor.model.classes
        drawings["overlays"] = lambda: images.overlay(images.as_image(pixels), maps[0], classes)
    for kind, each in zip(_KINDS[1:], maps):
        drawings[kind] = functools.partial(Image.fromarray, each)
    return drawings


def _frames_in(folder: Path) -> list[Path]:
    return [each for each in folder.glob("*.png") if re.fullmatch(r"\d{6,}", each.stem)]


def _results(job: jobs.Job, out: Path, kinds: Sequence[str]) -> Iterator[tuple[str, Path]]:
    """Of a video's frames, only those that exist."""
    for kind in kinds:
        if job.is_video and kind != "overlays":
            yield from ((kind, path) for path in _frames_in(job.result(out / kind)))
        else:
            yield kind, job.result(out / kind, ".mp4" if job.is_video else ".png")


def _remove_stale(job: jobs.Job, out: Path, kinds: Sequence[str]) -> None:
    for kind, path in _results(job, out, kinds):
        results.remove_stale(kind, path)


def _write(drawings: Drawings, out: Path, name: Path, stamp: Stamp) -> None:
    for kind, draw in drawings.items():
        images.write(draw(), out / kind / f"{name}.png", str(stamp._replace(kind=kind)))


def _write_image(drawings: Drawings, job: jobs.Job, out: Path) -> None:
    _write(drawings, out, job.name, Stamp.of("", job.sources))
    _remove_stale(job, out, [kind for kind in _KINDS if kind not in drawings])


def _writers(predictor: Predictor) -> int:
    """On a CPU, PNG encoding takes turns with the network, on as many threads."""
    return torch.get_num_threads() if predictor.device.type == "cpu" else 1


def _segment_video(
    predictor: Predictor,
    job: jobs.Job,
    frame_sets: runner.FrameSets,
    fps: float,
    out: Path,
    overlays: bool,
) -> None:
    stamp = Stamp.of("overlays", job.sources)
    video = videos.open_writer(job.result(out / "overlays", ".mp4"), fps, str(stamp))
    with (
        video if overlays else contextlib.nullcontext() as add,
        BackgroundWriter() as in_order,
        BackgroundWriter(_writers(predictor)) as writer,
    ):
        for index, frame_set in enumerate(frame_sets):
            drawings = _label(predictor, frame_set, overlays)
            if add is not None:
                in_order.run(lambda draw: add(np.asarray(draw())), drawings.pop("overlays"))
            if index == 0:  # A run that ends early must not leave a mix of old and new frames.
                in_order.finish()  # The old ones stay if the video cannot be written.
                _remove_stale(job, out, _KINDS)
            name = job.name / f"{index:06}"
            writer.run(_write, drawings, out, name, stamp, pixels=frame_set.pixels)


def run(predictor: Predictor, inputs: Sequence[Path], out: Path, *, overlays: bool = True) -> None:
    rig = predictor.rig
    if rig is None and predictor.cameras:
        raise ValueError("the file does not describe its rig; write it with pano export --rig")
    wanted = dict(zip(_KINDS, (overlays, True, predictor.uncertainty)))

    def touched(job: jobs.Job) -> list[tuple[str, Path]]:
        """What the job writes, and the earlier results that it deletes."""
        found = _results(job, out, _KINDS)
        return [each for each in found if wanted[each[0]] or results.is_result(*each)]

    kept = [out / kind for kind in _KINDS]
    planned = jobs.of_rig(rig, inputs, kept) if rig else jobs.single(inputs, kept)
    planned = results.place(planned, touched)
    if not overlays and any(
        results.is_result(*each) for job in planned for each in _results(job, out, ["overlays"])
    ):
        warn(f"new labels delete their earlier overlays in {out / 'overlays'}")

    def work(job: jobs.Job, frame_sets: runner.FrameSets, fps: float) -> Callable[[], None] | None:
        if job.is_video:
            _segment_video(predictor, job, frame_sets, fps, out, overlays)
            return None
        drawings = _label(predictor, next(frame_sets), overlays)
        return functools.partial(_write_image, drawings, job, out)

    runner.run(planned, work, predictor.device, "Segmenting", _writers(predictor))
