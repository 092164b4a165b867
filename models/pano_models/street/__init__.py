"""A small synthetic street, ray-cast from a seed through any camera or panorama."""

from pano_models.street.folders import write
from pano_models.street.renderer import render
from pano_models.street.scene import CLASSES, Street

__all__ = ["CLASSES", "Street", "render", "write"]
