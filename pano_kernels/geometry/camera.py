"""One calibrated camera. Its rays are in camera axes: right, down, and along the optical axis."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.geometry.lenses import LENSES, Lens
from pano_kernels.geometry.projection import Projection

_MAX_MAGNITUDE = 1e12
_EDGE_TOLERANCE = 1e-6  # pixels by which the ray of a border pixel may seem to miss the image

Sizes = Sequence[int] | Mapping[str, Sequence[int]]  # one height and width, or each camera's


class CalibrationIO(Protocol):
    """What `load` and `save` call. The `calibration` package implements it, and imports this."""

    def read(
        self, path: Path, *, model: str | None = None, size_hw: Sizes | None = None,
        cameras: Sequence[str] | None = None, rectified: bool = False,
    ) -> list["Camera"]: ...  # fmt: skip

    def write(self, cameras: Sequence["Camera"], path: Path) -> None: ...


def pose(
    yaw_deg: float = 0,
    pitch_deg: float = 0,
    roll_deg: float = 0,
    position: Sequence[float] = (0, 0, 0),
) -> Tensor:
    """A `camera_to_rig` from yaw (right), then pitch (up), then roll (clockwise)."""
    angles = torch.tensor([yaw_deg, pitch_deg, roll_deg], dtype=torch.float64).deg2rad()
    (cos_y, cos_p, cos_r), (sin_y, sin_p, sin_r) = angles.cos().tolist(), angles.sin().tolist()
    forward = np.array([cos_y * cos_p, -sin_y * cos_p, sin_p])
    level_right = np.array([-sin_y, -cos_y, 0])
    right = cos_r * level_right + sin_r * np.cross(forward, level_right)
    columns = np.stack([right, np.cross(forward, right), forward, np.asarray(position, float)], 1)
    return torch.tensor(np.vstack([columns, [0, 0, 0, 1]]))


def _as_float64(name: str, values: Any, shape: tuple[int, ...] | None) -> Tensor:
    array = np.array(values.tolist() if isinstance(values, Tensor) else values, dtype=np.float64)
    if shape and array.shape != shape:
        raise ValueError(f"{name} must be {shape[0]}x{shape[1]}, got shape {list(array.shape)}")
    if not (abs(array) < _MAX_MAGNITUDE).all():
        raise ValueError(f"{name} must hold finite numbers below 1e12, got {array.tolist()}")
    return torch.from_numpy(array)


def validated_pose(name: str, values: Any) -> Tensor:
    """A 4×4 rotation and translation, as float64."""
    matrix = _as_float64(name, values, (4, 4))
    rotation = matrix[:3, :3]
    orthogonality_error = (rotation.T @ rotation - torch.eye(3)).abs().max()
    if (
        orthogonality_error > 0.01
        or rotation.det() < 0
        or (matrix[3] - torch.eye(4)[3]).abs().max() > 1e-6
    ):
        raise ValueError(
            f"{name} must be a rotation and a translation, above 0 0 0 1; got {matrix.tolist()}"
        )
    return matrix


@dataclass(frozen=True, eq=False)
class Camera(Projection):
    """Intrinsics, distortion and a pose on a rig. Matrices are kept as float64 tensors.

    Args:
        K: 3×3, as in OpenCV.
        model: "pinhole", with `distortion` k1 k2 p1 p2 k3 k4 k5 k6, or "fisheye", with k1 to k4.
        camera_to_rig: 4×4, in metres. By default the camera looks forward from the origin.
        mask: [height, width], zero on bodywork and dead corners.
        max_angle_deg: Rays further than this from the axis are not seen.
        image, timestamp: An image that the camera took, and when, as in a rig file.
    """

    width: int
    height: int
    K: Any
    _: KW_ONLY
    model: str = "pinhole"
    distortion: Sequence[float] = ()
    camera_to_rig: Any = field(default_factory=pose)
    name: str = "camera"
    mask: Any = field(default=None, repr=False)
    max_angle_deg: float | None = None
    image: Path | None = None
    timestamp: float | None = None
    lens: Lens = field(init=False, repr=False)

    calibration_io: ClassVar[CalibrationIO]  # set in geometry/__init__.py

    def __post_init__(self) -> None:
        self._check_size()
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"name must be some text, got {self.name!r}")
        if self.model not in tuple(LENSES):
            raise ValueError(
                f"the lens model {self.model!r} is not supported, only pinhole and fisheye"
            )
        if self.max_angle_deg is not None and not 0 < self.max_angle_deg <= 180:
            raise ValueError(
                f"max_angle_deg must be above 0 and at most 180, got {self.max_angle_deg}"
            )
        matrix = _as_float64("K", self.K, (3, 3))
        if matrix[1, 0] != 0 or matrix[2].tolist() != [0, 0, 1] or matrix.diag().min() <= 0:
            raise ValueError(
                "K must be [[fx, skew, cx], [0, fy, cy], [0, 0, 1]] with positive fx and fy, got "
                f"{matrix.tolist()}"
            )
        mask = None if self.mask is None else torch.as_tensor(self.mask).cpu() != 0
        if mask is not None and mask.shape != self.size_hw:
            raise ValueError(
                f"mask must be [{self.height}, {self.width}], got shape {list(mask.shape)}"
            )
        distortion = tuple(_as_float64("distortion", self.distortion, None).flatten().tolist())
        validated = {
            "K": matrix,
            "distortion": distortion,
            "camera_to_rig": validated_pose("camera_to_rig", self.camera_to_rig),
            "mask": mask,
            "lens": LENSES[self.model](distortion, math.radians(self.max_angle_deg or 180)),
        }
        for name, value in validated.items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_fov(
        cls,
        width: int,
        height: int,
        fov_deg: float,
        *,
        model: str = "pinhole",
        yaw_deg: float = 0,
        pitch_deg: float = 0,
        roll_deg: float = 0,
        position: Sequence[float] = (0, 0, 0),
        **options: Any,
    ) -> "Camera":
        """An ideal camera with that horizontal field of view. Angles are as in `pose`."""
        limit, half = (180 if model == "pinhole" else 360), math.radians(fov_deg) / 2
        if not 0 < fov_deg < limit:
            raise ValueError(f"a {model}'s fov_deg must lie between 0 and {limit}, got {fov_deg}")
        focal = width / 2 / (math.tan(half) if model == "pinhole" else half)
        matrix = [[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]]
        camera_to_rig = pose(yaw_deg, pitch_deg, roll_deg, position)
        return cls(width, height, matrix, model=model, camera_to_rig=camera_to_rig, **options)

    @staticmethod
    def load(path: str | os.PathLike[str], name: str | None = None, **options: Any) -> "Camera":
        """The only camera of a calibration file, or the one named. `Rig.load` has the options."""
        chosen = None if name is None else [name]
        cameras = Camera.calibration_io.read(Path(path), cameras=chosen, **options)
        if len(cameras) > 1:
            names = ", ".join(camera.name for camera in cameras)
            raise ValueError(f"{path} holds {names}; choose one with name=, or use Rig.load")
        return cameras[0]

    def replace(self, **changes: Any) -> "Camera":
        return dataclasses.replace(self, **changes)

    def resized(self, size_hw: Sequence[int]) -> "Camera":
        """The same camera, for its images after they have been resized (not cropped)."""
        height, width = size_hw
        scale_x, scale_y = width / self.width, height / self.height
        scale = self.K.new_tensor(
            [[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]]
        )
        resized = self.replace(width=width, height=height, K=scale @ self.K, mask=None, image=None)
        if self.mask is None:
            return resized
        return resized.replace(
            mask=F.adaptive_max_pool2d((~self.mask)[None].float(), (height, width))[0] == 0
        )

    def undistorted(
        self, size_hw: Sequence[int] | None = None, *, max_angle_deg: float = 80
    ) -> "Camera":
        """An ideal pinhole in the same pose that holds the whole frame, corners included.

        No pinhole can hold 90°, so what lies past `max_angle_deg` from the axis may be cut.
        """
        if not 0 < max_angle_deg < 90:
            raise ValueError(f"max_angle_deg must lie between 0 and 90, got {max_angle_deg}")
        height, width = size_hw or self.size_hw
        x, y = torch.arange(self.width).double(), torch.arange(self.height).double()
        border = torch.cat(
            [torch.cartesian_prod(x, y[[0, -1]]), torch.cartesian_prod(x[[0, -1]], y)]
        )
        # Where the field ends inside the image, its rim is the border.
        limit = math.tan(min(self.lens.field, math.radians(max_angle_deg))) * (1 - 1e-6)
        angles = torch.linspace(0, math.tau, 3600, dtype=torch.float64)
        rim = torch.stack([limit * angles.cos(), limit * angles.sin(), torch.ones_like(angles)], 1)
        unmasked = self.replace(mask=None)
        edge, valid = unmasked.unproject(border)
        edge = edge[valid & (edge[:, :2].norm(dim=1) <= limit * edge[:, 2])]
        rays = torch.cat([edge, rim[unmasked.project(rim)[1]]])
        low, high = (rays[:, :2] / rays[:, 2:]).aminmax(dim=0)
        last = low.new_tensor([width - 1, height - 1])
        focal = (last / (high - low)).min().item()
        centre_x, centre_y = ((last - focal * (low + high)) / 2).tolist()
        matrix = [[focal, 0, centre_x], [0, focal, centre_y], [0, 0, 1]]
        return Camera(width, height, matrix, camera_to_rig=self.camera_to_rig, name=self.name)

    def _project(self, x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (fx, skew, cx), (_, fy, cy), _ = self.K.tolist()
        u, v, valid = self.lens.project(x, y, z)
        return fx * u + skew * v + cx, fy * v + cy, valid

    def _unproject(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        (fx, skew, cx), (_, fy, cy), _ = self.K.tolist()
        v = (y - cy) / fy
        return self.lens.unproject((x - cx - skew * v) / fx, v)

    def _contains(self, x: Tensor, y: Tensor) -> Tensor:
        centre_x, centre_y = (self.width - 1) / 2, (self.height - 1) / 2
        inside = ((x - centre_x).abs() <= centre_x + _EDGE_TOLERANCE) & (
            (y - centre_y).abs() <= centre_y + _EDGE_TOLERANCE
        )
        if self.mask is None:
            return inside
        row, column = (torch.where(inside, each + 0.5, 0).long() for each in (y, x))
        return inside & self.mask.to(x.device)[row, column]
