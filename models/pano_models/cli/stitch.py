"""`pano stitch`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from pano_models import pictures, videos
from pano_models.cli import jobs, running
from pano_models.cli.options import RigOptions
from pano_models.cli.rigs import Stitching


def _results(planned: Sequence[jobs.Job], out: Path) -> dict[jobs.Job, Path]:
    """`out` is a folder, unless it has the suffix of a picture or a video."""
    suffixes = (".mp4",) if planned[0].is_video else (".png", *pictures.JPEG_SUFFIXES)
    if out.is_dir() or out.suffix.lower() not in pictures.SUFFIXES + videos.SUFFIXES:
        return {job: job.result(out, suffixes[0]) for job in planned}
    if len(planned) > 1:
        raise ValueError(f"--out must be a folder for {len(planned)} panoramas")
    if out.suffix.lower() not in suffixes:
        raise ValueError(f"--out must be a folder, or end in {' or '.join(suffixes)}")
    return {planned[0]: out}


def run(
    inputs: Sequence[Path], out: Path, options: RigOptions, check: bool, device: torch.device
) -> None:
    stitching = Stitching(options, device)
    planned = jobs.of_rig(stitching.rig, inputs, [out])
    results = _results(planned, out)
    checks = [results[planned[0]].with_suffix(".check.png")] if check else []
    running.refuse_to_overwrite(planned, [*results.values(), *checks])

    def work(job: jobs.Job, instants: running.Instants, fps: float) -> None:
        with videos.writing(results[job], fps) if job.is_video else contextlib.nullcontext() as add:
            for frames in instants:
                stitcher = stitching.stitcher_for(frames)
                panorama = pictures.as_picture(stitcher(frames))
                if add:
                    add(np.asarray(panorama))
                else:
                    pictures.write(panorama, results[job])
                if checks:
                    pictures.write(stitching.outlined(panorama, stitcher), checks.pop())

    running.run(planned, work, device, "Stitching")
