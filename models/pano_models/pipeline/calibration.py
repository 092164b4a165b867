"""The typical images from which int8 takes its scales."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from pano_kernels.geometry import Rig
from pano_models.errors import OptionError
from pano_models.io import images, jobs
from pano_models.pipeline.frames import Frames, check_stream
from pano_models.pipeline.labeller import shrunk
from pano_models.pipeline.options import MAX_NETWORK_PIXELS
from pano_models.progress import track

Location = str | os.PathLike[str]
Calibration = Location | Iterable[Location] | Iterable[Frames]
_MOST_IMAGES = 32  # Each run calibrates anew.


def check(precision: str, calibration: object) -> None:
    if precision == "int8" and calibration is None:
        raise OptionError("int8 needs `calibration`: a folder of typical images")
    if precision != "int8" and calibration is not None:
        raise OptionError("`calibration` is for `precision` int8")


def find(locations: Sequence[Path], rig: Rig | None, most: int = _MOST_IMAGES) -> list[jobs.Job]:
    """Evenly spread over what there is."""
    found = jobs.of_rig(rig, locations, ()) if rig else jobs.single(locations, ())
    if any(job.is_video for job in found):
        raise ValueError("--calibration takes images, not videos")
    return found[:: -(-len(found) // most)]


def read(locations: Sequence[Path], rig: Rig | None = None) -> Iterator[list[Image.Image]]:
    """An image, or one for each camera."""

    def opened(path: Path) -> Image.Image:
        with images.naming(path):
            return images.read_rgb(path)

    for job in track(find(locations, rig), "Calibrating"):
        yield list(map(opened, job.sources))


def frames_of(calibration: Calibration, rig: Rig | None) -> Iterator[Frames]:
    given: Any = [calibration] if isinstance(calibration, str | os.PathLike) else calibration
    check_stream(given)
    locations = []
    for each in given:
        if isinstance(each, str | os.PathLike):
            locations.append(Path(each))
        else:
            yield each
    for each in read(locations, rig) if locations else ():
        yield list(map(np.asarray, each)) if rig else np.asarray(each[0])


def at_size(
    locations: Sequence[Path] | None, size: tuple[int, int] | None
) -> Iterator[Tensor] | None:
    """uint8 [1, 3, H, W], of their own sizes if there is none."""
    if not locations:
        return None
    resized = (
        image.resize(size[::-1], Image.Resampling.BICUBIC) if size else image
        for (image,) in read(locations)
    )
    return (shrunk(images.as_batch(each), MAX_NETWORK_PIXELS) for each in resized)
