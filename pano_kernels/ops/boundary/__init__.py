"""The strongest boundary between each two pixels, from which regions are built."""

from pano_kernels.ops.boundary.functional import boundary_strength

__all__ = ["boundary_strength"]
