"""The street as datasets: a car's forward camera, a mapping car's panoramas, and a rig's frames."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image
from torch import Tensor

from pano_kernels.files import atomic_write, sync_folder
from pano_kernels.geometry import Camera, Cylinder, Rig
from pano_models.data.sources import CLASS_MAP_NAME
from pano_models.io import images
from pano_models.progress import track
from pano_models.street.renderer import render
from pano_models.street.scene import CLASSES, Street

_RIG_FRAMES = 4


def three_cameras(width: int, height: int) -> Rig:
    """Fisheyes of 100°: one tilted 15° down, and two turned 40° to the sides."""
    views = {"front": (0, -15), "left": (-40, 0), "right": (40, 0)}
    return Rig(
        Camera.from_fov(
            width, height, 100, model="fisheye", yaw_deg=yaw, pitch_deg=pitch, name=name
        )
        for name, (yaw, pitch) in views.items()
    )


def _pinhole(street: Street, height: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    camera = Camera.from_fov(3 * height // 2, height, 60, pitch_deg=rng.uniform(-3, 3))
    return render(street, camera, (0, 0, 1.4), rng.uniform(-12, 12))


def _panorama(street: Street, height: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """From a mast, through another make of camera: warmer, and brighter in the shadows."""
    image, labels = render(
        street, Cylinder(5 * height, height), (0, 0, 2.4), rng.uniform(-180, 180)
    )
    balanced = (image / 255) ** 0.8 * torch.tensor([1.05, 1, 0.88])[:, None, None]
    return (255 * balanced.clamp(max=1)).round().byte(), labels


def _save(sample: tuple[Tensor, Tensor], folder: Path, name: str) -> None:
    images.write(images.as_image(sample[0][None]), folder / "images" / f"{name}.png")
    images.write(Image.fromarray(sample[1].numpy()), folder / "labels" / f"{name}.png")


def _fill(out: Path, scenes: int, height: int, seed: int) -> None:
    """No two images share a street, the rig's aside."""
    for kind, (name, shoot) in enumerate((("pinhole", _pinhole), ("panorama", _panorama))):
        for part, (split, count) in enumerate((("train", scenes), ("val", -(-scenes // 4)))):
            for index in track(range(count), f"{name}/{split}"):
                rng = np.random.default_rng([seed, kind, part, index, 1])
                _save(
                    shoot(Street((seed, kind, part, index, 0)), height, rng),
                    out / name / split,
                    f"{index:05}",
                )
    rig, street = three_cameras(3 * height, 2 * height), Street((seed, 2))
    for camera in rig.cameras:
        for frame in range(_RIG_FRAMES):
            _save(
                render(street, camera, (frame / 2, 0, 1.4)),
                out / "rig",
                f"{camera.name}/{frame:05}",
            )
    rig.save(out / "rig" / "rig.json")
    for name in ("pinhole", "panorama", "rig"):
        with atomic_write(out / name / CLASS_MAP_NAME) as temporary:
            temporary.write_text(yaml.safe_dump(list(CLASSES)))


def write(out: Path, scenes: int, height: int, seed: int = 0) -> None:
    """Each dataset appears whole or not at all."""
    if out.exists() and any(each.suffix != ".partial" for each in out.iterdir()):
        raise ValueError(f"{out} is not empty; choose another folder")
    out.mkdir(parents=True, exist_ok=True)
    # `out` itself stays, since it may be the current folder, a link or a mount point.
    with tempfile.TemporaryDirectory(".partial", ".", out) as temporary:
        _fill(Path(temporary), scenes, height, seed)
        for dataset in list(Path(temporary).iterdir()):
            dataset.replace(out / dataset.name)
    sync_folder(out)
