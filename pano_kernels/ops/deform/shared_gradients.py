"""The gradients that both GPU backends leave to torch's own kernels."""

import torch
from torch import Tensor

from pano_kernels.ops.deform import portable_backend
from pano_kernels.ops.deform.geometry import Geometry, Gradients


def fill(
    gradients: Gradients,
    grad_output: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    g: Geometry,
) -> Gradients:
    """Fill the bias's gradient, and the input's in deterministic mode; return what is left."""
    if gradients.bias is not None:
        torch.sum(grad_output, (0, 2, 3), out=gradients.bias)
    if gradients.input is not None and torch.are_deterministic_algorithms_enabled():
        input_only = Gradients(gradients.input, None, None, None, None)
        portable_backend.fill(input_only, grad_output, gradients.input, offset, weight, mask, g)
        return gradients._replace(input=None)
    return gradients
