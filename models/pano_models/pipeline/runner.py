"""Reads each job's frames ahead of the work on them, and reports the jobs that fail."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from rich.progress import Progress
from torch import Tensor

from pano_models.errors import is_out_of_memory, with_flags
from pano_models.io import coverage, images, videos
from pano_models.io.jobs import Job
from pano_models.io.overlap import BackgroundWriter, prefetch
from pano_models.pipeline.frames import Uploader, adopt
from pano_models.progress import bar, warn


class FrameSet(NamedTuple):
    frames: list[Tensor]  # a uint8 [1, 3, H, W] for each source
    seen: coverage.Seen | None = None  # of a lone image that `pano stitch` wrote

    @property
    def pixels(self) -> int:
        return sum(each.shape[2] * each.shape[3] for each in self.frames)


FrameSets = Iterator[FrameSet]
# Its last argument is a video's frames a second. It may leave a task that writes its results.
Work = Callable[[Job, FrameSets, float], Callable[[], None] | None]


def _image(path: Path, job: Job) -> Image.Image:
    with images.naming(path) if len(job.sources) > 1 else contextlib.nullcontext():
        return images.read_rgb(path)


def _do_videos(job: Job, work: Work, upload: Uploader, progress: Progress) -> None:
    clips = [videos.Video(path) for path in job.sources]
    for path, clip in zip(job.sources, clips):
        if abs(clip.fps - clips[0].fps) > 0.005 * clip.fps:
            raise ValueError(
                f"{path} has {clip.fps:g} frames a second, and {job.sources[0]} {clips[0].fps:g}"
            )
    streams = [iter(clip) for clip in clips]

    def frame_sets() -> FrameSets:
        total = min(clip.stated_frames for clip in clips) or None
        for frames in progress.track(uploads, total, description="Frames"):
            adopt(frames)
            yield FrameSet(frames)
        if not all(clip.frames_read for clip in clips):
            raise ValueError("there is no frame that can be read")

    with contextlib.closing(prefetch(map(upload, zip(*streams)))) as uploads:
        work(job, frame_sets(), clips[0].fps)
    done = min(clip.frames_read for clip in clips)
    longer = [
        clip.frames_read > done or next(stream, None) is not None
        for clip, stream in zip(clips, streams)
    ]
    for path, clip, goes_on in zip(job.sources, clips, longer):
        if not goes_on and clip.was_cut_short:
            raise ValueError(
                f"{path.name} breaks off after {done} of {clip.stated_frames} frames; the results "
                "end there"
            )
    if any(longer):
        shortest = job.sources[longer.index(False)]
        warn(f"{shortest} ends first, after {done} frames, and so do the results")


def _read(job: Job, upload: Uploader) -> FrameSet | Exception:
    try:
        found = [] if job.is_video else [_image(path, job) for path in job.sources]
        seen = coverage.stamped(found[0]) if len(found) == 1 else None
        return FrameSet(upload([np.asarray(each) for each in found]), seen)
    except (OSError, ValueError, MemoryError, RuntimeError) as error:
        return error


def run(
    jobs: Sequence[Job], work: Work, device: torch.device, description: str, writers: int = 1
) -> None:
    """Do every job that can be done, and then raise ValueError if any could not."""
    failures, upload = [], Uploader(device)

    @contextlib.contextmanager
    def reporting(job: Job) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not is_out_of_memory(error):
                raise
            cause = (
                "out of memory; lower --max-pixels or --size"
                if is_out_of_memory(error)
                else with_flags(error)
            )
            name = job.sources[0] if len(job.sources) == 1 else job.name
            warn(f"{name}: {cause}")
            failures.append(job)

    first_frame_sets = contextlib.closing(prefetch(_read(job, upload) for job in jobs))
    with bar() as progress, BackgroundWriter(writers) as writer, first_frame_sets as frame_sets:
        for job, frame_set in zip(progress.track(jobs, description=description), frame_sets):
            with reporting(job):
                if isinstance(frame_set, Exception):
                    raise frame_set
                adopt(frame_set.frames)
                if job.is_video:
                    writer.finish()
                    _do_videos(job, work, upload, progress)
                elif write := work(job, iter([frame_set]), 0):
                    writer.run(reporting(job)(write), pixels=frame_set.pixels)
    if failures:
        kind = "inputs" if any(job.is_video for job in jobs) else "images"
        raise ValueError(f"{len(failures)} of {len(jobs)} {kind} failed")
