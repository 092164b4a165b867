"""Deformable convolution, and the deformable MLP that is its 1×1, per-channel case."""

from pano_kernels.ops.deform.functional import deform_conv2d, deform_mlp

__all__ = ["deform_conv2d", "deform_mlp"]
