"""rig.json, which docs/rigs.md describes. A file without a version is version 1."""

import base64
import difflib
import io
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pano_kernels import text_files
from pano_kernels.files import atomic_write
from pano_kernels.geometry.calibration import documents
from pano_kernels.geometry.calibration.documents import get, numbers
from pano_kernels.geometry.calibration.entries import Entries
from pano_kernels.geometry.calibration.foreign_rigs import rotation_from_wxyz
from pano_kernels.geometry.camera import Camera

VERSION = 1

_OPTIONAL = ("image", "mask", "max_angle_deg", "rotation_wxyz", "timestamp")
_EMBEDDED = "data:image/png;base64,"


def _text(camera: dict[str, Any], key: str) -> str:
    if not isinstance(value := get(camera, key), str):
        raise ValueError(f"{key} must be text")
    return value


def _entry(camera: Any, folder: Path) -> dict[str, Any]:
    entry = {
        "name": _text(camera, "name"),
        "model": _text(camera, "model"),
        "width": documents.integer(camera, "width"),
        "height": documents.integer(camera, "height"),
        "K": numbers(camera, "K", 3, 3),
        "distortion": numbers(camera, "distortion"),
        "camera_to_rig": numbers(camera, "camera_to_rig", 4, 4),
    }
    # Users' own keys are welcome, but a misspelt one must not pass for such.
    for key in set(camera) - set(_OPTIONAL):
        for meant in difflib.get_close_matches(key.lower()[:80], _OPTIONAL, 1, 0.75):
            if meant not in camera:
                raise ValueError(f"{key} is not a key of ours; is {meant} meant?")
    given = {key for key in _OPTIONAL if camera.get(key) is not None}
    entry |= {key: numbers(camera, key, 1).item() for key in given & {"max_angle_deg", "timestamp"}}
    for key in given & {"image", "mask"}:
        text = _text(camera, key)
        entry[key] = text if text.startswith(_EMBEDDED) else folder.absolute() / text
    if "rotation_wxyz" in given:
        rotation = numbers(camera, "camera_to_rig", 4, 4)[:3, :3]
        if abs(rotation_from_wxyz(camera, "rotation_wxyz") - rotation).max() > 0.01:
            raise ValueError(
                "rotation_wxyz and camera_to_rig disagree; correct or delete the former"
            )
    return entry


def read(document: dict[str, Any], folder: Path) -> Entries:
    if "version" in document and (version := documents.integer(document, "version")) != VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads {VERSION}; upgrade "
            "pano-kernels"
        )
    if not isinstance(document["cameras"], list):
        raise ValueError("cameras must be a list")
    entries = []
    for index, camera in enumerate(document["cameras"]):
        with text_files.naming(f"cameras[{index}]"):
            entries.append(_entry(camera, folder))
    return entries


def with_mask(entry: dict[str, Any]) -> dict[str, Any]:
    """The entry with its mask decoded: bright and opaque where the camera sees."""
    if (mask := entry.get("mask")) is None:
        return entry
    try:
        source = (
            mask if isinstance(mask, Path) else io.BytesIO(base64.b64decode(mask[len(_EMBEDDED) :]))
        )
        with Image.open(source, formats=("PNG", "JPEG", "BMP")) as image:
            if image.size != (entry["width"], entry["height"]):
                raise ValueError(
                    f"it is {image.height}x{image.width}, and the camera "
                    f"{entry['height']}x{entry['width']}"
                )
            grey, alpha = np.moveaxis(np.asarray(image.convert("RGBA").convert("LA")), -1, 0)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"mask: {error}") from None
    return entry | {"mask": (grey > grey.max() // 2) & (alpha > 127)}


def _camera_entry(camera: Camera, folder: Path | None) -> dict[str, Any]:
    entry = {
        key: getattr(camera, key)
        for key in ("name", "width", "height", "model", "max_angle_deg", "timestamp")
    }
    entry |= {
        "K": camera.K.tolist(),
        "distortion": camera.distortion,
        "camera_to_rig": camera.camera_to_rig.tolist(),
    }
    if camera.image is not None and folder is not None:
        entry["image"] = Path(os.path.relpath(camera.image, folder)).as_posix()
    if camera.mask is not None:  # Inside, so that one write stores the whole rig.
        Image.fromarray(camera.mask.numpy()).save(png := io.BytesIO(), "PNG")
        entry["mask"] = _EMBEDDED + base64.b64encode(png.getvalue()).decode()
    return {key: value for key, value in entry.items() if value is not None}


def describe(cameras: Sequence[Camera], folder: Path | None = None) -> dict[str, Any]:
    """The document. It names the cameras' images only if it will lie in a `folder`."""
    return {"version": VERSION, "cameras": [_camera_entry(each, folder) for each in cameras]}


def cameras_of(document: dict[str, Any]) -> list[Camera]:
    """The inverse of `describe` without a folder."""
    return [Camera(**with_mask(entry)) for entry in read(document, Path())]


def write(cameras: Sequence[Camera], path: Path) -> None:
    document = describe(cameras, path.parent)
    text = json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False, default=float)
    # A row of numbers on one line.
    text = re.sub(
        r"\[\n[-+\d.e,\s]+\]", lambda row: "[" + " ".join(row[0][1:-1].split()) + "]", text
    )
    if len(data := f"{text}\n".encode()) > text_files.MAX_BYTES:
        raise ValueError(f"{path}: the masks make it larger than {text_files.MAX_BYTES >> 20} MB")
    with atomic_write(path) as temporary:
        temporary.write_bytes(data)
