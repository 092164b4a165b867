"""OpenCV's and ROS's files of one camera, which differ mostly in how they spell their keys."""

import re
from typing import Any

import numpy as np

from pano_kernels.geometry.calibration import documents
from pano_kernels.geometry.calibration.entries import Entries, lens_model

# Without case, spaces or underscores.
_ALIASES = {
    "matrix": ("cameramatrix", "k", "intrinsicmatrix", "mtx"),
    "distortion": ("distortioncoefficients", "distcoeffs", "distcoeff", "distortion", "d", "dist"),
    "projection": ("projectionmatrix", "projection", "p"),
    "width": ("imagewidth", "width"),
    "height": ("imageheight", "height"),
    "size": ("resolution", "imagesize"),
    "model": ("distortionmodel",),
    "lens": ("model", "cameramodel", "modeltype"),
    "is_fisheye": ("fisheyemodel",),
    "name": ("cameraname",),
    "xi": ("xi",),
    "roi": ("roi",),
    "binning_x": ("binningx",),
    "binning_y": ("binningy",),
}
_CANONICAL_KEYS = {alias: canonical for canonical, each in _ALIASES.items() for alias in each}


def _keys(document: dict[str, Any]) -> dict[str, str]:
    """The document's spelling of each canonical key that it has."""
    keys: dict[str, str] = {}
    for key in document:
        if canonical := _CANONICAL_KEYS.get(re.sub("[_ ]", "", key).lower()):
            if canonical in keys:
                raise ValueError(f"{keys[canonical]} and {key} mean the same; keep one")
            keys[canonical] = key
    return keys


def recognises(document: dict[str, Any]) -> bool:
    return "matrix" in _keys(document)


def _model(document: dict[str, Any], keys: dict[str, str], coefficients: int) -> str | None:
    lens = str(document[keys["lens"]]).lower() if "lens" in keys else "pinhole"
    if "xi" in keys or lens not in ("pinhole", "fisheye"):
        name = "omni" if "xi" in keys else lens[:80]
        raise ValueError(f"the lens model {name!r} is not supported, only pinhole and fisheye")
    if "model" in keys:
        return lens_model(document[keys["model"]])
    if "is_fisheye" in keys:
        return "fisheye" if documents.integer(document, keys["is_fisheye"]) else "pinhole"
    return None if coefficients == 4 and "lens" not in keys else lens


def _apply_roi_and_binning(
    document: dict[str, Any], keys: dict[str, str], entry: dict[str, Any]
) -> Entries:
    """ROS calibrates the whole sensor, and a driver may crop its frames and then bin them."""
    roi, matrix = document.get(keys.get("roi", "")), np.array(entry["K"])
    # Scripts save OpenCV's valid part of an undistorted image as a list, under the same name.
    roi = roi if isinstance(roi, dict) else {}
    for axis, (letter, side) in enumerate((("x", "width"), ("y", "height"))):
        start, length = (
            documents.integer(roi, key) if roi else 0 for key in (f"{letter}_offset", side)
        )
        key = keys.get(f"binning_{letter}")
        binning = (key and documents.integer(document, key)) or 1
        if min(start, length, binning) < 0:
            raise ValueError("roi and binning must not be negative")
        if start or binning > 1:
            matrix[axis] = (matrix[axis] - (start + (binning - 1) / 2) * matrix[2]) / binning
        if length or side in entry:
            entry[side] = (length or entry[side]) // binning
    return [entry | {"K": matrix}]


def read(document: dict[str, Any], stem: str, rectified: bool) -> Entries:
    keys, header = _keys(document), document.get("header")
    frame = header.get("frame_id") if isinstance(header, dict) else None
    entry: dict[str, Any] = {"name": document.get(keys.get("name", "")) or frame or stem}
    if "width" in keys or "height" in keys:
        entry |= {
            side: documents.integer(document, keys.get(side, f"image_{side}"))
            for side in ("width", "height")
        }
    elif "size" in keys:
        entry |= documents.width_and_height(document, keys["size"])
    if rectified:
        projection = documents.numbers(document, keys.get("projection", "projection_matrix"), 3, 4)
        entry |= {"K": projection[:, :3], "model": "pinhole"}
    else:
        distortion = documents.numbers(document, keys.get("distortion", "distortion_coefficients"))
        entry["K"] = documents.numbers(document, keys["matrix"], 3, 3)
        entry |= {"distortion": distortion, "model": _model(document, keys, len(distortion))}
    return _apply_roi_and_binning(document, keys, entry)
