"""Sampling an image at given pixel coordinates."""

from pano_kernels.ops.remap.functional import remap

__all__ = ["remap"]
