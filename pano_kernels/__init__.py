"""Fast, autograd-enabled PyTorch ops for segmenting 360° imagery."""

from pano_kernels import nn
from pano_kernels.ops.backends import BackendError, backend_status, use_backend
from pano_kernels.ops.deform import deform_conv2d, deform_mlp

__version__ = "0.1.0"

__all__ = ["BackendError", "backend_status", "deform_conv2d", "deform_mlp", "nn", "use_backend"]
