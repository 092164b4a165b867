"""The upsampling ops in plain PyTorch. This defines them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import tensors

# Stands for -inf, which a weight of zero would turn into NaN: so a class can be masked out.
LOWEST_LOGIT = -1e38


def _resized(logits: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    promoted = logits.to(tensors.compute_dtype(logits.dtype)).clamp(min=LOWEST_LOGIT)
    return F.interpolate(promoted, tuple(size), mode="bilinear", align_corners=align_corners)


def upsample_argmax(logits: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    return _resized(logits, size, align_corners).argmax(1).contiguous()


def upsample_cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, align_corners: bool
) -> Tensor:
    resized = _resized(logits, target.shape[1:], align_corners)
    counted = (target != ignore_index).to(resized.dtype)
    if weight is not None:
        weight = weight.to(resized.dtype)
        counted = counted * weight[target.clamp(0, len(weight) - 1)]
    losses = F.cross_entropy(resized, target, weight, ignore_index=ignore_index, reduction="none")
    total = counted.sum()
    return losses.sum() / torch.where(total == 0, 1, total)
