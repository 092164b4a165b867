"""Several cameras on one vehicle. Rig axes are forward, left and up, in metres."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from pano_kernels.geometry.camera import Camera, Sizes
from pano_kernels.ops.stitch import MAX_CAMERAS


class Rig:
    def __init__(self, cameras: Iterable[Camera]) -> None:
        self.cameras = tuple(cameras)
        if not 1 <= len(self.cameras) <= MAX_CAMERAS:
            raise ValueError(f"a rig has from 1 to {MAX_CAMERAS} cameras, got {len(self.cameras)}")
        if len(set(self.names)) < len(self.names):
            raise ValueError(f"each camera needs a name of its own, got {', '.join(self.names)}")

    def __repr__(self) -> str:
        return f"Rig({', '.join(self.names)})"

    def __getitem__(self, name: str | int) -> Camera:
        return (
            dict(zip(self.names, self.cameras))[name]
            if isinstance(name, str)
            else self.cameras[name]
        )

    def __len__(self) -> int:
        return len(self.cameras)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(camera.name for camera in self.cameras)

    @property
    def centre(self) -> Tensor:
        """The mean of the cameras' positions."""
        return torch.stack([camera.camera_to_rig[:3, 3] for camera in self.cameras]).mean(0)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        model: str | None = None,
        size_hw: Sizes | None = None,
        cameras: Sequence[str] | None = None,
        rectified: bool = False,
    ) -> "Rig":
        """Read our rig.json, or an OpenCV, ROS, Kalibr, KITTI or nuScenes calibration.

        Args:
            model: "pinhole" or "fisheye", where the file does not say.
            size_hw: The images' height and width, or each camera's, where the file does not say.
            cameras: The names of those to keep, in order.
            rectified: Describe the rectified images of a ROS or KITTI file, not the raw ones.
        """
        found = Camera.calibration_io.read(
            Path(path), model=model, size_hw=size_hw, cameras=cameras, rectified=rectified
        )
        return cls(found)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write rig.json atomically."""
        Camera.calibration_io.write(self.cameras, Path(path))

    def resized(self, size_hw: Sizes) -> "Rig":
        """The same rig for resized images: all of one size, or the sizes of those named."""
        sizes = size_hw if isinstance(size_hw, Mapping) else dict.fromkeys(self.names, size_hw)
        if unknown := set(sizes) - set(self.names):
            raise ValueError(
                f"the rig has {', '.join(self.names)}, but no {', '.join(sorted(unknown))}"
            )
        return Rig(
            each.resized(sizes[each.name]) if each.name in sizes else each for each in self.cameras
        )
