"""Kalibr's, KITTI's and nuScenes' files of several cameras.

Only nuScenes and Waymo know the vehicle. In the others the first camera looks forward, level.
"""

import itertools
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from pano_kernels import text_files
from pano_kernels.geometry.calibration import documents
from pano_kernels.geometry.calibration.documents import get, numbers
from pano_kernels.geometry.calibration.entries import Entries, lens_model
from pano_kernels.geometry.camera import pose, validated_pose

Matrix = npt.NDArray[np.floating[Any]]

_PER_CAMERA_TRANSFORM = r"Tr_velo_to_cam_?(\d)"


def _rigid(rotation: Matrix, translation: Matrix) -> Matrix:
    return np.vstack([np.column_stack([rotation, translation]), [0, 0, 0, 1]])


def _camera_to_rig(first_to_camera: Matrix) -> Matrix:
    return pose().numpy() @ np.linalg.inv(validated_pose("its pose", first_to_camera).numpy())


def rotation_from_wxyz(mapping: Any, key: str) -> Matrix:
    w, *axis = quaternion = numbers(mapping, key, 4)
    if abs(math.hypot(*quaternion) - 1) > 0.01:
        raise ValueError(f"{key} must be a quaternion of length 1, got {quaternion.tolist()}")
    cross = np.cross(np.eye(3), axis)
    return np.eye(3) + 2 * (w * cross + cross @ cross) / (quaternion @ quaternion)


def _kalibr_lens(camera: Any) -> dict[str, Any]:
    if (model := get(camera, "camera_model")) != "pinhole":
        raise ValueError(f"Kalibr's camera model {model!r:.80} is not supported, only pinhole")
    fx, fy, cx, cy = numbers(camera, "intrinsics", 4)
    return {
        "K": [[fx, 0, cx], [0, fy, cy], [0, 0, 1]],
        "model": lens_model(get(camera, "distortion_model")),
        "distortion": numbers(camera, "distortion_coeffs"),
        **documents.width_and_height(camera, "resolution"),
    }


def _kalibr_relative_pose(camera: dict[str, Any], previous: dict[str, Any]) -> Matrix:
    """From the previous camera to this one. A file may say it twice, and must agree with itself."""

    def transform(mapping: dict[str, Any], key: str) -> Matrix:
        return validated_pose(key, numbers(mapping, key, 4, 4)).numpy()

    if "T_cam_imu" not in camera or "T_cam_imu" not in previous:
        return transform(camera, "T_cn_cnm1")
    through_imu = transform(camera, "T_cam_imu") @ np.linalg.inv(transform(previous, "T_cam_imu"))
    relative = transform(camera, "T_cn_cnm1") if "T_cn_cnm1" in camera else through_imu
    degrees = np.degrees(
        np.arccos(np.clip((np.sum(relative[:3, :3] * through_imu[:3, :3]) - 1) / 2, -1, 1))
    )
    metres = np.linalg.norm(relative[:3, 3] - through_imu[:3, 3])
    if degrees > 2 or metres > 0.1:
        raise ValueError(
            f"T_cn_cnm1 and T_cam_imu disagree by {degrees:.0f}° and {metres:.2f} m; delete the "
            "wrong one"
        )
    return relative


def kalibr(document: dict[str, Any]) -> Entries:
    names = list(itertools.takewhile(document.__contains__, map("cam{}".format, itertools.count())))
    if stray := [
        key for key in document if key[:3] == "cam" and key[3:].isdigit() and key not in names
    ]:
        raise ValueError(f"it has {stray[0]} but no cam{len(names)}, which breaks the chain")
    entries, first_to_camera = [], np.eye(4)
    for index, name in enumerate(names):
        with text_files.naming(name):
            lens = _kalibr_lens(document[name])
            if index:
                first_to_camera = (
                    _kalibr_relative_pose(document[name], document[names[index - 1]])
                    @ first_to_camera
                )
            entries.append({"name": name, **lens, "camera_to_rig": _camera_to_rig(first_to_camera)})
    return entries


def _kitti_rectified(document: dict[str, Any], key: str) -> dict[str, Any]:
    """The last column of a projection holds the baseline."""
    matrix, last = np.hsplit(numbers(document, key, 3, 4), [3])
    return {
        "K": matrix,
        "camera_to_rig": _camera_to_rig(
            _rigid(np.eye(3), np.linalg.lstsq(matrix, last, rcond=None)[0])
        ),
    }


def _posed_on_lidar(document: dict[str, Any], index: int, entry: dict[str, Any]) -> dict[str, Any]:
    """Converters from Waymo give each camera a transform of its own, from the vehicle."""
    keys = {
        int(found[1]): key
        for key in document
        if (found := re.fullmatch(_PER_CAMERA_TRANSFORM, key))
    }
    if not keys:
        return entry
    key = (keys if index else {0: "Tr_velo_to_cam"} | keys).get(index, f"Tr_velo_to_cam_{index}")
    rotation, translation = np.hsplit(numbers(document, key, 3, 4), [3])
    rectification = numbers(document, "R0_rect", 3, 3) if "R0_rect" in document else np.eye(3)
    to_rectified = validated_pose(
        key, _rigid(rectification @ rotation, rectification @ translation)
    )
    baseline = np.linalg.inv(pose().numpy()) @ entry["camera_to_rig"]
    return entry | {"camera_to_rig": np.linalg.inv(to_rectified.numpy()) @ baseline}


def kitti(document: dict[str, Any], rectified: bool) -> Entries:
    entries = []
    for index in range(10):
        name = f"{index:02}"
        if rectified and f"P_rect_{name}" in document:
            entry = _kitti_rectified(document, f"P_rect_{name}") | documents.width_and_height(
                document, f"S_rect_{name}"
            )
        elif not rectified and any(f"{key}_{name}" in document for key in "SKDRT"):
            extrinsics = _rigid(
                numbers(document, f"R_{name}", 3, 3), numbers(document, f"T_{name}", 3)
            )
            entry = {
                "K": numbers(document, f"K_{name}", 3, 3),
                "distortion": numbers(document, f"D_{name}", 5),
                "camera_to_rig": _camera_to_rig(extrinsics),
                **documents.width_and_height(document, f"S_{name}"),
            }
        elif (
            "P0" in document and f"P{index}" in document
        ):  # The benchmarks ship only rectified images.
            entry = _posed_on_lidar(document, index, _kitti_rectified(document, f"P{index}"))
        else:
            continue
        entries.append({"name": name, "model": "pinhole", **entry})
    return entries


def nuscenes(calibrations: list[Any], path: Path) -> Entries:
    if not isinstance(calibrations[0], dict) or "sensor_token" not in calibrations[0]:
        raise ValueError(
            "of the lists in JSON, only nuScenes' calibrated_sensor.json is a calibration"
        )
    if not (sensor_file := path.with_name("sensor.json")).is_file():
        raise ValueError("sensor.json, which names the cameras, must lie beside it")
    with text_files.naming(sensor_file.name):
        sensors = documents.read(sensor_file)
        channels = {
            str(get(each, "token")): str(get(each, "channel"))
            for each in (sensors if isinstance(sensors, list) else [sensors])
        }
    entries = []
    for each in calibrations:
        if get(each, "camera_intrinsic") == []:  # a lidar or a radar
            continue
        with text_files.naming(name := get(channels, str(get(each, "sensor_token")))):
            camera_to_rig = _rigid(
                rotation_from_wxyz(each, "rotation"), numbers(each, "translation", 3)
            )
            matrix = numbers(each, "camera_intrinsic", 3, 3)
            # TIER IV's T4 datasets add this to the schema.
            distortion = numbers(each, "camera_distortion") if each.get("camera_distortion") else ()
        entries.append(
            {
                "name": name,
                "token": each.get("token"),
                "model": "pinhole",
                "K": matrix,
                "distortion": distortion,
                "camera_to_rig": camera_to_rig,
            }
        )
    return entries
