"""Lenses, rigs, panoramas, stitching and augmentation. docs/rigs.md gives the conventions."""

from pano_kernels.geometry import calibration
from pano_kernels.geometry.augment import Gamma, Panoramic, Skew
from pano_kernels.geometry.camera import Camera
from pano_kernels.geometry.panoramas import Cylinder, Equirectangular, Panorama
from pano_kernels.geometry.projection import UNSEEN, Projection
from pano_kernels.geometry.rig import Rig
from pano_kernels.geometry.stitcher import Stitcher

# Injected, because `calibration` imports the cameras and they must not import it back.
Camera.calibration_io = calibration

__all__ = [
    "UNSEEN",
    "Camera",
    "Cylinder",
    "Equirectangular",
    "Gamma",
    "Panorama",
    "Panoramic",
    "Projection",
    "Rig",
    "Skew",
    "Stitcher",
]
