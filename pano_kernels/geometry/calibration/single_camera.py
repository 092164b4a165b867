"""OpenCV's and ROS's files of one camera, which differ mostly in how they spell their keys."""

import re
from typing import Any

from pano_kernels.geometry.calibration import documents
from pano_kernels.geometry.calibration.entries import Entries, lens_model

# Without case, spaces or underscores.
_SPELLINGS = {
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
}
_MEANINGS = {spelling: meaning for meaning, each in _SPELLINGS.items() for spelling in each}


def _keys(document: dict[str, Any]) -> dict[str, str]:
    """The document's own key for each meaning that it has."""
    keys: dict[str, str] = {}
    for key in document:
        if meaning := _MEANINGS.get(re.sub("[_ ]", "", key).lower()):
            if meaning in keys:
                raise ValueError(f"{keys[meaning]} and {key} mean the same; keep one")
            keys[meaning] = key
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
        return "fisheye" if documents.whole(document, keys["is_fisheye"]) else "pinhole"
    return None if coefficients == 4 and "lens" not in keys else lens


def read(document: dict[str, Any], stem: str, rectified: bool) -> Entries:
    keys = _keys(document)
    entry: dict[str, Any] = {"name": document.get(keys.get("name", "")) or stem}
    if "width" in keys or "height" in keys:
        entry |= {
            side: documents.whole(document, keys.get(side, f"image_{side}"))
            for side in ("width", "height")
        }
    elif "size" in keys:
        entry |= documents.width_and_height(document, keys["size"])
    if rectified:
        projection = documents.numbers(document, keys.get("projection", "projection_matrix"), 3, 4)
        return [entry | {"K": projection[:, :3], "model": "pinhole"}]
    distortion = documents.numbers(document, keys.get("distortion", "distortion_coefficients"))
    matrix = documents.numbers(document, keys["matrix"], 3, 3)
    return [
        entry
        | {"K": matrix, "distortion": distortion, "model": _model(document, keys, len(distortion))}
    ]
