"""`pano stitch`."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from pano_kernels.geometry import Stitcher
from pano_models.io import coverage, images, jobs, results, videos
from pano_models.io.provenance import Stamp
from pano_models.pipeline import rig_check, runner
from pano_models.pipeline.options import RigOptions
from pano_models.pipeline.stitching import Stitching


def _destinations(planned: Sequence[jobs.Job], out: Path) -> dict[jobs.Job, Path]:
    """`out` is a folder, unless it has the suffix of an image or a video."""
    suffixes = (".mp4",) if planned[0].is_video else (".png", *images.JPEG_SUFFIXES)
    if out.is_dir() or out.suffix.lower() not in images.SUFFIXES + videos.SUFFIXES:
        placed = results.place(planned, lambda job: [("panorama", job.result(out, suffixes[0]))])
        return {job: job.result(out, suffixes[0]) for job in placed}
    if len(planned) > 1:
        raise ValueError(f"--out must be a folder for {len(planned)} panoramas")
    if out.suffix.lower() not in suffixes:
        raise ValueError(f"--out must be a folder, or end in {' or '.join(suffixes)}")
    # A file that the user names may hold the panorama of any frames.
    results.check_replaceable("panorama", out)
    results.check_sources_are_spared(planned, [out])
    return {planned[0]: out}


def _check_image(panorama: Path) -> Path:
    return panorama.with_suffix(".check.png")


def run(
    inputs: Sequence[Path], out: Path, options: RigOptions, check: bool, device: torch.device
) -> None:
    stitching = Stitching(options, device)
    paths = _destinations(jobs.of_rig(stitching.rig, inputs, [out]), out)
    checks = [_check_image(next(iter(paths.values())))] if check else []
    for path in checks:
        results.check_replaceable("check", path)

    @functools.lru_cache(1)
    def coverage_of(stitcher: Stitcher) -> str:
        return coverage.encode(stitcher.valid.cpu().numpy())

    def work(job: jobs.Job, frame_sets: runner.FrameSets, fps: float) -> None:
        path, stamp = paths[job], Stamp.of("panorama", job.sources)
        results.remove_stale("check", _check_image(path))
        writer = videos.open_writer(path, fps, str(stamp)) if job.is_video else None
        with writer or contextlib.nullcontext() as add:
            for frames, _ in frame_sets:
                stitcher = stitching.stitcher_for(frames)
                panorama = images.as_image(stitcher(frames))
                if add:
                    add(np.asarray(panorama))
                else:
                    comment = str(stamp._replace(coverage=coverage_of(stitcher)))
                    images.write(panorama, path, comment)
                if checks:
                    outlined = rig_check.outlined(stitching, panorama, stitcher)
                    images.write(outlined, checks.pop(), str(Stamp("check")))

    runner.run(list(paths), work, device, "Stitching")
