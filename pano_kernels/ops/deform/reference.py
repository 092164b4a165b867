"""Deformable convolution in plain PyTorch. This defines the op."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import backends, sampling, tensors
from pano_kernels.ops.deform.geometry import Geometry, describe


def tap_positions(g: Geometry, device: torch.device) -> tuple[Tensor, Tensor]:
    """The row [kh, 1, h, 1] and column [1, kw, 1, w] that each tap reads before its offset."""

    def axis(count: int, step: int, dim: int) -> Tensor:
        shape = [-1 if each == dim else 1 for each in range(4)]
        return (torch.arange(count, device=device) * step).view(shape)

    rows = axis(g.kernel_h, g.dilation_h, 0) + axis(g.out_height, g.stride_h, 2) - g.padding_h
    columns = axis(g.kernel_w, g.dilation_w, 1) + axis(g.out_width, g.stride_w, 3) - g.padding_w
    return rows, columns


def _gemm(samples: Tensor, weight: Tensor, bias: Tensor | None, g: Geometry) -> Tensor:
    samples = samples.reshape(g.batch, g.channels * g.taps, g.out_height, g.out_width)
    # TensorRT has INT8 for a convolution, and norms fold into one. In torch it may round to TF32.
    if backends.is_lowering():
        return F.conv2d(samples, weight.reshape(g.out_channels, -1, 1, 1), bias, groups=g.groups)
    matrix = weight.flatten(1).unflatten(0, (g.groups, -1))  # [groups, O/groups, depth]
    output = matrix @ samples.flatten(2).unflatten(1, (g.groups, -1))
    output = output.reshape(g.batch, g.out_channels, g.out_height, g.out_width)
    return output if bias is None else output + bias[:, None, None]


def _onnx_operator(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
    g: Geometry,
) -> Tensor:  # fmt: skip
    """The node that torchvision's op exports as."""
    attributes: dict[str, Any] = {
        "strides": [g.stride_h, g.stride_w],
        "pads": 2 * [g.padding_h, g.padding_w],
        "dilations": [g.dilation_h, g.dilation_w],
        "group": int(g.groups),
        "offset_group": int(g.offset_groups),
    }
    shape = g.batch, g.out_channels, g.out_height, g.out_width
    operands = input, weight, offset, bias, mask
    return torch.onnx.ops.symbolic(
        "DeformConv", operands, attributes, dtype=input.dtype, shape=shape, version=19
    )


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Sequence[int],
    wrap: bool,
) -> Tensor:
    g = describe(input, offset, weight, window, wrap)
    if backends.in_torch_onnx_export() and not wrap and offset.dtype == input.dtype:
        return _onnx_operator(input, offset, weight, bias, mask, g)
    compute_dtype = tensors.compute_dtype(input.dtype)
    per_sample = (g.batch, g.offset_groups, 1, g.kernel_h, g.kernel_w, g.out_height, g.out_width)
    dy, dx = (offset[:, axis::2].to(compute_dtype).reshape(per_sample) for axis in range(2))
    image = input.to(compute_dtype).unflatten(1, (g.offset_groups, -1))
    samples = sampling.sample(image, tap_positions(g, input.device), (dy, dx), wrap)
    if mask is not None:
        samples = samples * mask.to(compute_dtype).reshape(per_sample)
    with tensors.without_autocast(input):
        output = _gemm(
            samples, weight.to(compute_dtype), None if bias is None else bias.to(compute_dtype), g
        )
    return output.to(input.dtype).contiguous(memory_format=tensors.memory_format(input))
