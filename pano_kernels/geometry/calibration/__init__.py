"""Recognises a calibration file by its content, and reads its cameras."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pano_kernels import text_files
from pano_kernels.geometry.calibration import documents, foreign_rigs, own_format, single_camera
from pano_kernels.geometry.calibration.entries import Entries, MissingOption
from pano_kernels.geometry.calibration.own_format import write
from pano_kernels.geometry.camera import Camera, Sizes
from pano_kernels.ops.stitch import MAX_CAMERAS

__all__ = ["MissingOption", "read", "write"]


def _entries(document: Any, path: Path, rectified: bool) -> Entries:
    keys = document if isinstance(document, dict) else {}
    if "K_00" in keys or "P_rect_00" in keys or "P0" in keys:
        return foreign_rigs.kitti(document, rectified)
    if single_camera.recognises(keys):
        return single_camera.read(document, path.stem, rectified)
    if rectified:
        raise ValueError("only ROS and KITTI files describe rectified images")
    if "cameras" in keys:
        return own_format.read(document, path.parent)
    if "cam0" in keys:
        return foreign_rigs.kalibr(document)
    if isinstance(document, list) and document:
        return foreign_rigs.nuscenes(document, path)
    if isinstance(keys.get("intrinsic"), dict):
        model = keys["intrinsic"].get("model")
        raise ValueError(
            f"WoodScape's lens model {model!r} is not supported, only pinhole and fisheye"
        )
    if isinstance(keys.get("rig"), dict):
        raise ValueError("DriveWorks rigs and their ftheta (f-theta) lenses are not supported")
    raise ValueError(
        "this is not a rig.json, nor an OpenCV, ROS, Kalibr, KITTI or nuScenes calibration"
    )


def _select(entries: Entries, names: Sequence[str] | None) -> Entries:
    if names is None:
        chosen = entries
    else:
        chosen = []
        for name in [names] if isinstance(names, str) else names:
            if not (
                matches := [each for each in entries if name in (each["name"], each.get("token"))]
            ):
                known = ", ".join(
                    list(dict.fromkeys(each["name"] for each in entries))[:MAX_CAMERAS]
                )
                raise ValueError(f"there is no camera {name!r}, only {known}")
            chosen += matches
    if len({each["name"] for each in chosen}) < len(chosen) and "token" in chosen[0]:
        raise MissingOption(
            "it has several calibrations of one camera; give their tokens", "cameras"
        )
    if not 1 <= len(chosen) <= MAX_CAMERAS:
        raise ValueError(f"a rig has from 1 to {MAX_CAMERAS} cameras, got {len(chosen)}")
    return chosen


def _camera(entry: dict[str, Any], model: str | None, size_hw: Sizes | None) -> Camera:
    """Options supply what the file omits, and never override it."""
    entry = {key: value for key, value in entry.items() if key != "token"}
    if entry.get("model") is None and model is None:
        raise MissingOption(
            "four distortion coefficients may be a fisheye's k1 k2 k3 k4 or a pinhole's "
            'k1 k2 p1 p2; say "fisheye" or "pinhole"', "model",
        )  # fmt: skip
    entry["model"] = entry.get("model") or model
    if model not in (None, entry["model"]):
        raise ValueError(f"the file describes a {entry['model']} lens, not a {model} one")
    size = size_hw.get(entry["name"]) if isinstance(size_hw, Mapping) else size_hw
    if "width" not in entry:
        if size is None:
            raise MissingOption(
                "the file lacks the image's size; give its height and width", "size_hw"
            )
        entry["height"], entry["width"] = size
    if size is not None and tuple(size) != (entry["height"], entry["width"]):
        raise ValueError(
            f"the file is for images of {entry['height']}x{entry['width']}, not "
            f"{size[0]}x{size[1]}; "
            "load it without a size, and then rescale it"
        )
    return Camera(**own_format.with_mask(entry))


def read(
    path: Path, *, model: str | None = None, size_hw: Sizes | None = None,
    cameras: Sequence[str] | None = None, rectified: bool = False,
) -> list[Camera]:  # fmt: skip
    """See `Rig.load`. Raises OSError, or a ValueError that names the file."""
    with text_files.naming(str(path)):
        found = []
        for entry in _select(_entries(documents.read(path), path, rectified), cameras):
            with text_files.naming(f"camera {entry['name']}"):
                found.append(_camera(entry, model, size_hw))
        return found
