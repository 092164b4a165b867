"""Each fused Triton kernel's tile for a layer. These rules have not been timed."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from pano_kernels.ops._core import triton_launch
from pano_kernels.ops._core.triton_launch import Config, cdiv, mma_size, next_power_of_2

_LONGEST_UNSPLIT = 32  # steps of a GEMM's depth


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


def _depth_step(depth: int, dtype: torch.dtype) -> int:
    """A cache line of each pixel."""
    return min(128 // dtype.itemsize, mma_size(depth))


def conv(
    pixels: int, outputs: int, depth: int, dtype: torch.dtype, device: torch.device
) -> tuple[Config, int]:
    """The largest that fills the GPU, and the number of splits of a depth that is left too long."""
    filled, step = 1.5 * triton_launch.sm_count(device), _depth_step(depth, dtype)
    for rows, widest in ((128, 128), (128, 64), (64, 64), (64, 32)):
        # 3xTF32 holds each operand twice.
        columns = min(widest, mma_size(outputs), 256 // dtype.itemsize)
        programs = cdiv(pixels, rows) * cdiv(outputs, columns)
        if programs >= filled and -outputs % columns < 0.15 * outputs + 32:
            break
    steps = cdiv(depth, step)
    most = min(9, int(filled / programs), steps // 4) if steps > _LONGEST_UNSPLIT else 1
    splits = max(each for each in range(1, max(1, most) + 1) if steps % each == 0)
    stages = min(steps, 4 if triton_launch.has_large_smem(device) else 3)
    return Config(
        (rows, columns, step), 8 if rows * columns * dtype.itemsize > 2**14 else 4, stages
    ), splits


def depthwise(channels: int, projected: int, dtype: torch.dtype) -> Config:
    """`projected` is the number of outputs of a 1×1 convolution that follows, or 0."""
    step = _depth_step(channels, dtype)
    return Config((4, 16, mma_size(projected) if projected else step, step))


def projects(pixels: int, outputs: int, device: torch.device) -> bool:
    """Whether the depthwise kernel takes the 1×1 convolution after it, in one tile of outputs."""
    return outputs <= 128 and pixels >= 64 * triton_launch.sm_count(device)


def dmlp(channels: int, outputs: int, dtype: torch.dtype) -> Config:
    """The predictor's operand must fit in registers, and its weights in shared memory."""
    rows, stages = (4, 2) if channels * dtype.itemsize <= 256 else (1, 1)
    return Config((rows, 16, min(128, mma_size(outputs)), 16), 4, stages)


def layer_norm(channels: int) -> Config:
    block = next_power_of_2(channels)
    return Config((max(1, 2048 // block), block), 4 if block <= 4096 else 16)
