"""`pano segment`."""

import math
import sys
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from rich.console import Console
from rich.progress import track

from pano_models import Segmenter, load_model, pictures
from pano_models.cli.jobs import Job


def _within(picture: Image.Image, max_pixels: int) -> Image.Image:
    factor = math.sqrt(max_pixels / (picture.width * picture.height))
    if factor >= 1:
        return picture
    size = max(1, round(picture.width * factor)), max(1, round(picture.height * factor))
    return picture.resize(size, Image.Resampling.BICUBIC)


def _segment(job: Job, model: Segmenter, device: torch.device, max_pixels: int) -> None:
    picture = pictures.read_rgb(job.picture)
    pixels = torch.from_numpy(np.array(_within(picture, max_pixels))).to(device)
    x = model.preprocessing(pixels[None].permute(0, 3, 1, 2))
    labels = model.predict(x, (picture.height, picture.width))[0].byte().cpu().numpy()
    pictures.write_png(Image.fromarray(labels), job.labels)
    pictures.write_png(pictures.overlay(picture, labels, model.classes), job.overlay)


def run(jobs: Sequence[Job], weights: str, device: torch.device, max_pixels: int) -> int:
    """Do every job that can be done, and return how many could not."""
    model, failures = load_model(weights).to(device), 0
    for job in track(jobs, "Segmenting", console=Console(stderr=True)):
        try:
            _segment(job, model, device, max_pixels)
        except (OSError, ValueError, torch.OutOfMemoryError) as error:
            cause = (
                "out of GPU memory; lower --max-pixels"
                if isinstance(error, RuntimeError)
                else error
            )
            print(f"pano: {job.picture}: {cause}", file=sys.stderr)
            failures += 1
    return failures
