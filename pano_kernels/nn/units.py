"""The plain building blocks of our layers and the networks."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn


def resize(x: Tensor, size: Sequence[int], align_corners: bool = True) -> Tensor:
    if x.shape[2:] == tuple(size):
        return x
    return F.interpolate(x, tuple(size), mode="bilinear", align_corners=align_corners)


def conv_bn_act(
    in_channels: int,
    out_channels: int,
    kernel: int | tuple[int, int],
    *activation: nn.Module,
    stride: int = 1,
    dilation: int = 1,
    padding: int | None = None,
) -> nn.Sequential:
    """Convolution, BatchNorm and any activation. By default it pads to keep the size."""
    height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
    same = dilation * (height - 1) // 2, dilation * (width - 1) // 2
    conv = nn.Conv2d(
        in_channels,
        out_channels,
        kernel,
        stride,
        same if padding is None else padding,
        dilation,
        bias=False,
    )
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), *activation)
