"""The public deformable ops."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pano_kernels.ops._core import tensors
from pano_kernels.ops._core.registration import Gemm, Op
from pano_kernels.ops._core.tensors import IntPair, as_pair
from pano_kernels.ops._core.tracing import fx_leaf
from pano_kernels.ops.deform import reference
from pano_kernels.ops.deform.geometry import check_shapes


def _allocate(input: Tensor, offset: Tensor, weight: Tensor, *_: object) -> tuple[Tensor]:
    batch, _channels, height, width = offset.shape
    return (tensors.empty_like(input, (batch, weight.shape[0], height, width)),)


def _check(
    op: str,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Sequence[int],
    *_: object,
) -> None:
    tensors.check_tensor(op, "input", input, "B, C, H, W")
    tensors.check_filled(op, "input", input)
    tensors.check_tensor(op, "offset", offset, "B, 2*G*taps, h, w", input)
    tensors.check_tensor(op, "weight", weight, "O, C/groups, kh, kw", input)
    tensors.check_same_dtype(op, "weight", weight, input)
    if bias is not None:
        tensors.check_tensor(op, "bias", bias, "O", input)
        tensors.check_same_dtype(op, "bias", bias, input)
    if mask is not None:
        tensors.check_tensor(op, "mask", mask, "B, G*taps, h, w", input)
    for name, tensor in (("offset", offset), ("mask", mask)):
        if tensor is not None and tensor.dtype == torch.float64:
            tensors.check_same_dtype(op, name, tensor, input)
    bias_shape = None if bias is None else bias.shape
    mask_shape = None if mask is None else mask.shape
    check_shapes(op, input.shape, offset.shape, weight.shape, bias_shape, mask_shape, window)


def _gemms(input: torch.Size, offset: torch.Size, weight: torch.Size, *_: object) -> list[Gemm]:
    return [(2 * offset[0] * offset[2] * offset[3] * math.prod(weight), [2], [0, 1, 4])]


def _register(name: str) -> Op:
    modules = {"cpu": "cpu", "cuda": "cuda", "triton": "triton", "reference": "portable"}
    return Op(
        name,
        operands="Tensor input, Tensor offset, Tensor weight, Tensor? bias, Tensor? mask",
        options="int[] window, bool wrap",
        check=_check,
        allocate=_allocate,
        reference=reference.deform_conv2d,
        kernels={backend: f"{__package__}.{each}_backend" for backend, each in modules.items()},
        gemms=_gemms,
    )


# One set of kernels under two names, so that errors and profiles name what the user called.
_conv = _register("deform_conv2d")
_mlp = _register("deform_mlp")


@fx_leaf
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntPair = 1,
    padding: IntPair = 0,
    dilation: IntPair = 1,
    mask: Tensor | None = None,
    *,
    wrap: bool = False,
) -> Tensor:
    """A convolution whose taps each read at a learnt offset; a drop-in for torchvision's.

    Args:
        input: [B, C, H, W], in any memory format. A channels-last input gives such a result.
        offset: [B, 2·G·kh·kw, h, w] in pixels, as a (dy, dx) pair per tap, for G offset groups.
        weight: [O, C / groups, kh, kw].
        bias: [O].
        stride, padding, dilation: as in `torch.nn.functional.conv2d`.
        mask: [B, G·kh·kw, h, w], which scales each sample.
        wrap: join the left and right edges, for padding and offsets alike.

    Returns:
        [B, O, h, w].
    """
    op = "deform_conv2d"
    window = [
        *as_pair(op, "stride", stride),
        *as_pair(op, "padding", padding),
        *as_pair(op, "dilation", dilation),
    ]
    input, weight, bias = tensors.autocast(input, weight, bias)
    return _conv(input, offset, weight, bias, mask, window, bool(wrap))


@fx_leaf
def deform_mlp(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    wrap: bool = False,
) -> Tensor:
    """A linear layer over channels, each of which is first read at its own offset.

    Args:
        input: [B, C, H, W], in any memory format. A channels-last input gives such a result.
        offset: [B, 2C, H, W] in pixels, as a (dy, dx) pair per channel.
        weight: [O, C].
        bias: [O].
        mask: [B, C, H, W], which scales each sample.
        wrap: join the left and right edges.

    Returns:
        [B, O, H, W].
    """
    op = "deform_mlp"
    tensors.check_tensor(op, "input", input, "B, C, H, W")
    tensors.check_tensor(op, "offset", offset, "B, 2C, H, W")
    tensors.check_tensor(op, "weight", weight, "O, C")
    channels = input.shape[1]
    if offset.shape[1] != 2 * channels:
        raise ValueError(
            f"{op}: offset needs {2 * channels} channels, got {offset.shape[1]}; "
            "supply a y and an x per input channel"
        )
    if weight.shape[1] != channels:
        raise ValueError(f"{op}: weight must be [O, {channels}], got shape {list(weight.shape)}")
    input, kernel, bias = tensors.autocast(input, weight.view(*weight.shape, 1, 1), bias)
    return _mlp(input, offset, kernel, bias, mask, [1, 1, 0, 0, 1, 1], bool(wrap))
