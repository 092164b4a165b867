"""Each fused Triton kernel's tile for a layer. The rules come from sweeps on an H100."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from pano_kernels.ops._core import triton_launch
from pano_kernels.ops._core.triton_launch import Config, cdiv, mma_size, next_power_of_2


class Window(NamedTuple):
    kernel_h: int = 1
    kernel_w: int = 1
    stride_h: int = 1
    stride_w: int = 1
    dilation_h: int = 1
    dilation_w: int = 1
    top: int = 0
    left: int = 0
    wrap: bool = False

    @classmethod
    def of(
        cls, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int],
        dilation: Sequence[int] = (1, 1),
    ) -> Self:  # fmt: skip
        return cls._make((*kernel, *stride, *dilation, *padding[:2], False))

    @property
    def is_pointwise(self) -> bool:
        return self[:4] == (1, 1, 1, 1) and not (self.top or self.left)


def conv(
    pixels: int, outputs: int, depth: int, channels: int, prologue: bool, dtype: torch.dtype,
    device: torch.device,
) -> tuple[Config, int]:  # fmt: skip
    """With the number of splits, which divides the steps of the depth."""
    sms, half = triton_launch.sm_count(device), dtype.itemsize == 2
    step = min(64 if half else 32, mma_size(depth))
    steps = cdiv(depth, step)
    for rows, columns in ((128, 128), (128, 64), (64, 64), (64, 32)):
        columns = min(columns, mma_size(outputs))
        programs = cdiv(pixels, rows) * cdiv(outputs, columns)
        if programs >= 1.5 * sms and cdiv(outputs, columns) * columns < 1.15 * outputs + 32:
            break
    splits = max(
        n
        for n in range(1, 10)
        if steps % n == 0
        and (n == 1 or (n * programs <= 1.5 * sms and steps >= 4 * n and steps > 24))
    )
    stages = min(steps, 4 if triton_launch.has_large_smem(device) else 3)
    return Config((rows, columns, step), 8 if rows * columns > 8192 else 4, stages), splits


def depthwise(
    pixels: int, channels: int, projected: int, dtype: torch.dtype, device: torch.device
) -> Config:
    """`projected` is the number of outputs of a 1×1 convolution that follows, or 0."""
    depth = min(64 if dtype.itemsize == 2 else 32, mma_size(channels))
    return Config((4, 16, mma_size(projected) if projected else depth, depth))


def projects(pixels: int, outputs: int, device: torch.device) -> bool:
    """Whether the depthwise kernel takes the 1×1 convolution after it."""
    return outputs <= 128 and pixels >= 64 * triton_launch.sm_count(device)


def dmlp(
    pixels: int, channels: int, outputs: int, dtype: torch.dtype, device: torch.device
) -> Config:
    rows, stages = (4, 2) if channels * dtype.itemsize <= 256 else (2, 1)  # to fit shared memory
    return Config((rows, 16, min(128, mma_size(outputs)), 16), 4, stages)


def layer_norm(pixels: int, channels: int) -> Config:
    block = next_power_of_2(channels)
    return Config((max(1, 2048 // block), block), 4 if block <= 4096 else 16)
