"""Deformable convolution in plain PyTorch. This defines the op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pano_kernels.ops import sampling, tensors
from pano_kernels.ops.deform.geometry import Geometry, describe


def tap_positions(g: Geometry, device: torch.device) -> tuple[Tensor, Tensor]:
    """The row and the column that each tap reads before its offset, both [taps, out pixels]."""

    def axis(count: int, step: int, place: int) -> Tensor:
        shape = [-1 if each == place else 1 for each in range(4)]
        return (torch.arange(count, device=device) * step).view(shape)

    rows = axis(g.kernel_h, g.dilation_h, 0) + axis(g.out_height, g.stride_h, 2) - g.padding_h
    columns = axis(g.kernel_w, g.dilation_w, 1) + axis(g.out_width, g.stride_w, 3) - g.padding_w
    rows, columns = torch.broadcast_tensors(rows, columns)
    return rows.reshape(g.taps, -1), columns.reshape(g.taps, -1)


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
    wide = tensors.compute_dtype(input.dtype)
    pixels = g.out_height * g.out_width
    per_sample = (g.batch, g.offset_groups, 1, g.taps * pixels)

    rows, columns = tap_positions(g, input.device)
    dy, dx = (
        offset[:, 0::2].to(wide).reshape(per_sample),
        offset[:, 1::2].to(wide).reshape(per_sample),
    )
    image = input.to(wide).unflatten(1, (g.offset_groups, -1))
    samples = sampling.sample(image, (rows.flatten(), columns.flatten()), (dy, dx), wrap)
    if mask is not None:
        samples = samples * mask.to(wide).reshape(per_sample)

    matrix = weight.to(wide).flatten(1).unflatten(0, (g.groups, -1))  # [groups, O/groups, depth]
    with tensors.without_autocast(input):
        output = matrix @ samples.reshape(g.batch, g.groups, matrix.shape[2], pixels)
    output = output.reshape(g.batch, g.out_channels, g.out_height, g.out_width)
    if bias is not None:
        output = output + bias.to(wide)[:, None, None]
    return output.to(input.dtype).contiguous(memory_format=tensors.memory_format(input))
