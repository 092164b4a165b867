"""Fast, autograd-enabled PyTorch ops for segmenting 360° imagery."""

from pano_kernels import nn
from pano_kernels.inference import explain, optimize
from pano_kernels.ops._core.backends import BackendError, backend_status, use_backend
from pano_kernels.ops.attention import (
    channel_attention,
    fast_attention,
    position_attention,
    position_attention_map,
)
from pano_kernels.ops.boundary import boundary_strength
from pano_kernels.ops.deform import deform_conv2d, deform_mlp
from pano_kernels.ops.remap import remap
from pano_kernels.ops.upsample import upsample_argmax, upsample_cross_entropy

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "backend_status",
    "boundary_strength",
    "channel_attention",
    "deform_conv2d",
    "deform_mlp",
    "explain",
    "fast_attention",
    "nn",
    "optimize",
    "position_attention",
    "position_attention_map",
    "remap",
    "upsample_argmax",
    "upsample_cross_entropy",
    "use_backend",
]
