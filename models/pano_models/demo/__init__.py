"""`pano demo`: a rendered street, through three cameras, to a labelled panorama."""

import functools
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Column, Table

import pano_kernels as pk
from pano_kernels.geometry import Cylinder, Stitcher
from pano_models.demo.sheet import draw
from pano_models.evaluation import scores
from pano_models.io import images
from pano_models.optimization import optimize
from pano_models.street import Street, render
from pano_models.street.folders import three_cameras
from pano_models.timing import latencies
from pano_models.weights.loader import load_model

WEIGHTS = Path(__file__).with_name("synthetic-street-only.safetensors")
_CAMERA_SIZE, _PANORAMA_SIZE = (240, 160), (384, 128)  # width first
_STREET = 2027  # The training streets have seeds of five numbers.
_SECONDS = 0.3


def _times(steps: dict[str, tuple[Callable[[], object], ...]], device: torch.device) -> Table:
    columns = (
        Column(each, justify="right") for each in ("Ours, ms", "Plain PyTorch, ms", "Speed-up")
    )
    table = Table(f"On {device}, median", *columns)
    for name, (fast, plain) in steps.items():
        ours = statistics.median(latencies(fast, device, _SECONDS))
        with pk.use_backend("reference"):
            theirs = statistics.median(latencies(plain, device, _SECONDS))
        table.add_row(name, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}x")
    return table


def run(out: Path, comment: str, device: torch.device) -> None:
    street, rig = Street(_STREET), three_cameras(*_CAMERA_SIZE)
    target = Cylinder(*_PANORAMA_SIZE, fov_deg=180)
    frames = [render(street, each)[0][None].to(device) for each in rig.cameras]
    stitcher, model = Stitcher(rig, target).to(device), load_model(WEIGHTS).to(device)
    fast, panorama = optimize(model), stitcher(frames)
    x = model.preprocessing(panorama)
    labels = stitcher.mask(fast.predict(x))
    truth = stitcher.mask(render(street, target)[1][None].to(device).long())
    names = model.classes.names
    miou = scores.Scores(scores.count(labels, truth, len(names)).cpu(), names).whole["miou"]

    cameras = sorted(zip(rig.cameras, frames), key=lambda each: -each[0].camera_to_rig[1, 2].item())
    sheet = draw(
        {camera.name: frame for camera, frame in cameras}, panorama, labels, truth, model.classes
    )
    images.write(sheet, out, comment)
    stitch = functools.partial(stitcher, frames)
    segment = tuple(functools.partial(each.predict, x) for each in (fast, model))
    Console().print(_times({"Stitch three cameras": (stitch, stitch), "Segment": segment}, device))
    size = "{}x{}".format(*target.size_hw)
    print(f"Wrote {out}. The mIoU is {miou:.1f}, over the classes in this street, at {size}.")
    print("These weights know only the synthetic street, and are fit for nothing else.")
