"""remap in plain PyTorch. This defines it."""

import math

import torch
from torch import Tensor

from pano_kernels.ops._core import images, sampling, tensors


def _nearest(image: Tensor, y: Tensor, x: Tensor, fill: float, wrap: bool) -> Tensor:
    index, inside = sampling.nearest((y, x), (image.shape[2], image.shape[3]), wrap)
    # Torch cannot gather from uint16.
    pixels = image.flatten(2).int() if image.dtype == torch.uint16 else image.flatten(2)
    values = pixels.gather(2, index.flatten(2).expand(*pixels.shape[:2], -1))
    return values.unflatten(2, x.shape[2:]).masked_fill(~inside, fill).to(image.dtype)


def _bilinear(image: Tensor, y: Tensor, x: Tensor, fill: float, wrap: bool) -> Tensor:
    if image.dtype == torch.uint8:  # It cannot represent NaN.
        y, x = (torch.where(each.isnan(), math.inf, each) for each in (y, x))
    origin = torch.zeros((), dtype=torch.int64, device=image.device)
    values = sampling.sample(image.to(x.dtype), (origin, origin), (y, x), wrap)
    if fill != 0:
        corners = sampling.corners((origin, origin), (y, x), (image.shape[2], image.shape[3]), wrap)
        outside = torch.stack([weight * ~inside for _, weight, inside in corners]).sum(0)
        finite = abs(fill) < math.inf
        values = values + outside * fill if finite else values.masked_fill(outside > 0, fill)
    return images.round_to(values, image.dtype)


def remap(image: Tensor, coords: Tensor, nearest: bool, fill: float, wrap: bool) -> Tensor:
    x, y = coords.to(tensors.compute_dtype(image.dtype))[:, None].unbind(4)
    values = (_nearest if nearest else _bilinear)(image, y, x, fill, wrap)
    return values.contiguous(memory_format=tensors.memory_format(image))
