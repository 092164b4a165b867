"""`pano demo`: a rendered street, through three cameras, to a labelled panorama."""

import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import pano_kernels as pk
from pano_kernels.geometry import Cylinder, Stitcher
from pano_models.demo import WEIGHTS
from pano_models.demo.sheet import draw
from pano_models.evaluation import scores
from pano_models.io import images, results
from pano_models.pipeline.predictor import Predictor
from pano_models.pipeline.replay import replayed_predict
from pano_models.street import Street, render
from pano_models.street.folders import three_cameras
from pano_models.timing import latencies
from pano_models.weights.loader import load_model

_CAMERA_SIZE, _PANORAMA_SIZE = (240, 160), (384, 128)  # width first
_STREET = 2027  # The training streets have seeds of five numbers.
_SECONDS = 0.3


class Outcome(NamedTuple):
    miou: float
    size_hw: tuple[int, int]
    times_ms: dict[str, tuple[float, float]]  # of each step: ours, and plain PyTorch's


def _times(
    fast: Callable[[], object], plain: Callable[[], object], device: torch.device
) -> tuple[float, float]:
    ours = statistics.median(latencies(fast, device, _SECONDS))
    with pk.use_backend("reference"):
        return ours, statistics.median(latencies(plain, device, _SECONDS))


def run(out: Path, device: torch.device) -> Outcome:
    comment = results.check_png("--out", out, "demo")
    street, rig = Street(_STREET), three_cameras(*_CAMERA_SIZE)
    target = Cylinder(*_PANORAMA_SIZE, fov_deg=180)
    frames = [render(street, each)[0][None].to(device) for each in rig.cameras]
    stitcher, model = Stitcher(rig, target).to(device), load_model(WEIGHTS).to(device)
    predictor = Predictor(model, stitcher)
    (labels,), panorama, _ = predictor.run(frames, with_image=True)
    assert panorama is not None
    truth = stitcher.mask(render(street, target)[1][None].to(device).long())
    names = model.classes.names
    miou = scores.Scores(scores.count(labels.long(), truth, len(names)).cpu(), names).whole["miou"]

    cameras = sorted(zip(rig.cameras, frames), key=lambda each: -each[0].camera_to_rig[1, 2].item())
    sheet = draw(
        {camera.name: frame for camera, frame in cameras}, panorama, labels, truth, model.classes
    )
    images.write(sheet, out, comment)
    stitch, x = functools.partial(stitcher, frames), model.preprocessing(panorama)
    fast, plain = (
        functools.partial(each, x) for each in (replayed_predict(predictor.model), model.predict)
    )
    times = {
        "Stitch three cameras": _times(stitch, stitch, device),
        "Segment": _times(fast, plain, device),
    }
    return Outcome(miou, target.size_hw, times)
