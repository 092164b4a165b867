"""Runs the deformable ops on the C++ kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pano_kernels.ops._core import native
from pano_kernels.ops.deform.geometry import Gradients, describe

# The most input that the forward pass repacks at once.
WINDOW_BYTES = 30 * 2**20


def forward(
    output: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Sequence[int],
    wrap: bool,
) -> None:
    g, weight = describe(input, offset, weight, window, wrap), weight.contiguous()
    operands = native.views(input, offset, weight, bias, mask)
    native.run_on_cpu("deform_forward", [output], g, operands, native.view(output), WINDOW_BYTES)


def backward(
    results: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Sequence[int],
    wrap: bool,
) -> None:
    g, weight = describe(input, offset, weight, window, wrap), weight.contiguous()
    wanted = filled = Gradients(*results)
    if wanted.weight is not None and not wanted.weight.is_contiguous():
        filled = wanted._replace(weight=torch.empty_like(weight))
    operands, upstream = native.views(input, offset, weight, bias, mask), native.view(grad_output)
    native.run_on_cpu(
        "deform_backward", filled, g, operands, upstream, native.views(*filled), WINDOW_BYTES
    )
    if wanted.weight is not None and filled.weight is not None:
        wanted.weight.copy_(filled.weight)
