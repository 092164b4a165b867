"""Blending several images into one through a lookup table, for `geometry.Stitcher`."""

from pano_kernels.ops.stitch.functional import stitch, stitch_labels
from pano_kernels.ops.stitch.lookup_table import MAX_CAMERAS, LookupTable
from pano_kernels.ops.stitch.taps import Taps

__all__ = ["MAX_CAMERAS", "LookupTable", "Taps", "stitch", "stitch_labels"]
