"""Inference ops: whole layers with their residual and activations. They have no backward pass."""

from pano_kernels.ops.fused.affine import affine
from pano_kernels.ops.fused.attention import attention
from pano_kernels.ops.fused.conv2d import conv2d
from pano_kernels.ops.fused.conv_transpose2d import by_output, conv_transpose2d
from pano_kernels.ops.fused.definition import FusedOp
from pano_kernels.ops.fused.deform_layer import deform_layer
from pano_kernels.ops.fused.inverted_residual import inverted_residual
from pano_kernels.ops.fused.norms import group_norm_affine, layer_norm
from pano_kernels.ops.fused.packing import has_bfloat16
from pano_kernels.ops.fused.pool import global_average, pool2d
from pano_kernels.ops.fused.resize import resize

__all__ = [
    "FusedOp",
    "affine",
    "attention",
    "by_output",
    "conv2d",
    "conv_transpose2d",
    "deform_layer",
    "global_average",
    "group_norm_affine",
    "has_bfloat16",
    "inverted_residual",
    "layer_norm",
    "pool2d",
    "resize",
]
