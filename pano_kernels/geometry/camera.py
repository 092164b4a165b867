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

_LARGEST_NUMBER = 1e12
_ROUNDING = 1e-6  # pixels by which the ray of a border pixel may seem to miss the picture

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
    """A `camera_to_rig` that is turned right, then tilted up, then rolled clockwise."""
    angles = torch.tensor([yaw_deg, pitch_deg, roll_deg], dtype=torch.float64).deg2rad()
    (cos_y, cos_p, cos_r), (sin_y, sin_p, sin_r) = angles.cos().tolist(), angles.sin().tolist()
    ahead = np.array([cos_y * cos_p, -sin_y * cos_p, sin_p])
    level_right = np.array([-sin_y, -cos_y, 0])
    right = cos_r * level_right + sin_r * np.cross(ahead, level_right)
    columns = np.stack([right, np.cross(ahead, right), ahead, np.asarray(position, float)], 1)
    return torch.tensor(np.vstack([columns, [0, 0, 0, 1]]))


def _numbers(name: str, values: Any, shape: tuple[int, ...] | None) -> Tensor:
    array = np.array(values.tolist() if isinstance(values, Tensor) else values, dtype=np.float64)
    if shape and array.shape != shape:
        raise ValueError(f"{name} must be {shape[0]}x{shape[1]}, got shape {list(array.shape)}")
    if not (abs(array) < _LARGEST_NUMBER).all():
        raise ValueError(f"{name} must hold finite numbers below 1e12, got {array.tolist()}")
    return torch.from_numpy(array)


def checked_pose(name: str, values: Any) -> Tensor:
    """A 4×4 rotation and translation, as float64."""
    matrix = _numbers(name, values, (4, 4))
    rotation = matrix[:3, :3]
    slant = (rotation.T @ rotation - torch.eye(3)).abs().max()
    if slant > 0.01 or rotation.det() < 0 or (matrix[3] - torch.eye(4)[3]).abs().max() > 1e-6:
        raise ValueError(
            f"{name} must be a rotation beside a translation, above 0 0 0 1; got {matrix.tolist()}"
        )
    return matrix


@dataclass(frozen=True, eq=False)
class Camera(Projection):
    """A lens, a sensor and their place on a rig. Matrices are kept as float64 tensors.

    Args:
        K: 3×3, as in OpenCV.
        model: "pinhole", with `distortion` k1 k2 p1 p2 k3 k4 k5 k6, or "fisheye", with k1 to k4.
        camera_to_rig: 4×4, in metres. By default the camera looks forward from the origin.
        mask: [height, width], zero on bodywork and dead corners.
        max_angle_deg: Rays further than this from the axis are not seen.
        image, timestamp: A picture that the camera took, and when, as in a rig file.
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
        matrix = _numbers("K", self.K, (3, 3))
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
        distortion = tuple(_numbers("distortion", self.distortion, None).flatten().tolist())
        checked = {
            "K": matrix,
            "distortion": distortion,
            "camera_to_rig": checked_pose("camera_to_rig", self.camera_to_rig),
            "mask": mask,
            "lens": LENSES[self.model](distortion, math.radians(self.max_angle_deg or 180)),
        }
        for name, value in checked.items():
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
        **others: Any,
    ) -> "Camera":
        """An ideal camera of that horizontal field: turned right, tilted up, rolled clockwise."""
        limit, half = (180 if model == "pinhole" else 360), math.radians(fov_deg) / 2
        if not 0 < fov_deg < limit:
            raise ValueError(f"a {model}'s fov_deg must lie between 0 and {limit}, got {fov_deg}")
        focal = width / 2 / (math.tan(half) if model == "pinhole" else half)
        matrix = [[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]]
        placed = pose(yaw_deg, pitch_deg, roll_deg, position)
        return cls(width, height, matrix, model=model, camera_to_rig=placed, **others)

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
        """The same camera, for its pictures after they have been resized (not cropped)."""
        height, width = size_hw
        across, down = width / self.width, height / self.height
        scale = self.K.new_tensor(
            [[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2], [0, 0, 1]]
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
        # Where the field ends inside the picture, its rim is the border.
        limit = math.tan(min(self.lens.field, math.radians(max_angle_deg))) * (1 - 1e-6)
        turn = torch.linspace(0, math.tau, 3600, dtype=torch.float64)
        rim = torch.stack([limit * turn.cos(), limit * turn.sin(), torch.ones_like(turn)], 1)
        bare = self.replace(mask=None)
        edge, exists = bare.unproject(border)
        edge = edge[exists & (edge[:, :2].norm(dim=1) <= limit * edge[:, 2])]
        rays = torch.cat([edge, rim[bare.project(rim)[1]]])
        low, high = (rays[:, :2] / rays[:, 2:]).aminmax(dim=0)
        last = low.new_tensor([width - 1, height - 1])
        focal = (last / (high - low)).min().item()
        centre_x, centre_y = ((last - focal * (low + high)) / 2).tolist()
        matrix = [[focal, 0, centre_x], [0, focal, centre_y], [0, 0, 1]]
        return Camera(width, height, matrix, camera_to_rig=self.camera_to_rig, name=self.name)

    def _pixels(self, x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (fx, skew, cx), (_, fy, cy), _ = self.K.tolist()
        u, v, exists = self.lens.project(x, y, z)
        return fx * u + skew * v + cx, fy * v + cy, exists

    def _rays(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        (fx, skew, cx), (_, fy, cy), _ = self.K.tolist()
        v = (y - cy) / fy
        return self.lens.unproject((x - cx - skew * v) / fx, v)

    def _shows(self, x: Tensor, y: Tensor) -> Tensor:
        middle_x, middle_y = (self.width - 1) / 2, (self.height - 1) / 2
        shown = ((x - middle_x).abs() <= middle_x + _ROUNDING) & (
            (y - middle_y).abs() <= middle_y + _ROUNDING
        )
        if self.mask is None:
            return shown
        row, column = (torch.where(shown, each + 0.5, 0).long() for each in (y, x))
        return shown & self.mask.to(x.device)[row, column]
