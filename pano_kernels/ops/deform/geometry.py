"""The sizes of a deformable convolution, worked out and checked once for all backends."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

# Kernels keep coordinates and pixel indices in 32 bits; only addresses are 64-bit.
MAX_SIDE = 2**29
MAX_PIXELS = 2**30


class Geometry(NamedTuple):
    """In the order of DeformGeometry in csrc/common/deform.h."""

    batch: int
    channels: int
    height: int
    width: int
    out_channels: int
    out_height: int
    out_width: int
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    padding_h: int
    padding_w: int
    dilation_h: int
    dilation_w: int
    groups: int
    offset_groups: int
    wrap: bool

    @property
    def taps(self) -> int:
        return self.kernel_h * self.kernel_w

    @property
    def segment(self) -> int:
        """How many consecutive channels share both a weight group and an offset group."""
        return math.gcd(self.channels // self.groups, self.channels // self.offset_groups)


class Gradients(NamedTuple):
    """The gradients to fill, in the op's order of operands; None where not asked for."""

    input: Tensor | None
    offset: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    mask: Tensor | None


def describe(
    input: Tensor, offset: Tensor, weight: Tensor, window: Sequence[int], wrap: bool
) -> Geometry:
    """The geometry of operands that passed `check_shapes`.

    `window` is the stride, padding and dilation, each as height then width.
    """
    batch, channels, height, width = input.shape
    _, offset_channels, out_height, out_width = offset.shape
    out_channels, group_channels, kernel_h, kernel_w = weight.shape
    stride_h, stride_w, padding_h, padding_w, dilation_h, dilation_w = window
    return Geometry(
        batch, channels, height, width, out_channels, out_height, out_width, kernel_h, kernel_w,
        stride_h, stride_w, padding_h, padding_w, dilation_h, dilation_w,
        groups=channels // group_channels,
        offset_groups=offset_channels // (2 * kernel_h * kernel_w),
        wrap=wrap,
    )  # fmt: skip


def check_shapes(
    op: str,
    input: Sequence[int],
    offset: Sequence[int],
    weight: Sequence[int],
    bias: Sequence[int] | None,
    mask: Sequence[int] | None,
    window: Sequence[int],
) -> None:
    """Raise ValueError, naming the argument, unless these shapes make a convolution."""
    batch, channels, height, width = input
    out_channels, group_channels, kernel_h, kernel_w = weight
    taps = kernel_h * kernel_w
    for name, pair, minimum in (
        ("stride", window[0:2], 1),
        ("padding", window[2:4], 0),
        ("dilation", window[4:6], 1),
    ):
        if not (minimum <= pair[0] <= MAX_SIDE and minimum <= pair[1] <= MAX_SIDE):
            raise ValueError(f"{op}: {name} must be from {minimum} to 2^29, got {tuple(pair)}")
    if out_channels == 0 or group_channels == 0 or taps == 0:
        raise ValueError(f"{op}: weight must not be empty, got shape {list(weight)}")
    if channels % group_channels != 0:
        raise ValueError(
            f"{op}: weight takes {group_channels} channels per group, "
            f"which does not divide the input's {channels}"
        )
    if out_channels % (channels // group_channels) != 0:
        raise ValueError(
            f"{op}: weight has {out_channels} outputs, "
            f"which its {channels // group_channels} groups do not divide"
        )
    if bias is not None and bias[0] != out_channels:
        raise ValueError(f"{op}: bias needs {out_channels} values, one per output, got {bias[0]}")

    padded_h, padded_w = height + 2 * window[2], width + 2 * window[3]
    span_h, span_w = window[4] * (kernel_h - 1) + 1, window[5] * (kernel_w - 1) + 1
    if padded_h > MAX_SIDE or padded_w > MAX_SIDE:
        raise ValueError(
            f"{op}: input is {padded_h}x{padded_w} with padding; a side's limit is 2^29"
        )
    if height * (width + 2) > MAX_PIXELS:
        raise ValueError(f"{op}: input is {height}x{width}; an image's limit is 2^30 pixels")
    if padded_h < span_h or padded_w < span_w:
        raise ValueError(
            f"{op}: input is {padded_h}x{padded_w} with padding, "
            f"smaller than the kernel's span of {span_h}x{span_w}"
        )
    out_h, out_w = (padded_h - span_h) // window[0] + 1, (padded_w - span_w) // window[1] + 1

    if offset[1] == 0 or offset[1] % (2 * taps) != 0:
        raise ValueError(
            f"{op}: offset needs {2 * taps} channels per offset group for a {kernel_h}x{kernel_w} "
            f"kernel, got {offset[1]}; supply a y and an x per tap"
        )
    offset_groups = offset[1] // (2 * taps)
    if channels % offset_groups != 0:
        raise ValueError(
            f"{op}: offset has {offset_groups} groups, "
            f"which do not divide the input's {channels} channels"
        )
    for name, shape, depth in (("offset", offset, offset[1]), ("mask", mask, offset_groups * taps)):
        if shape is not None and tuple(shape) != (batch, depth, out_h, out_w):
            raise ValueError(
                f"{op}: {name} must have shape {[batch, depth, out_h, out_w]}, got {list(shape)}"
            )
