"""Resized losses to test, with torch's resize and cross-entropy as their oracle."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import pano_kernels as pk
from support.case import Case


@dataclass(frozen=True)
class Loss(Case):
    classes: int = 5
    size: tuple = (3, 6)
    out_size: tuple = (11, 23)
    align_corners: bool = False
    weighted: bool = True
    batch: int = 2

    op = "upsample_cross_entropy"
    backends = ("reference", "cpu", "cuda")
    autocasts = False

    def draw(self, normal):
        return {"logits": 3 * normal(self.batch, self.classes, *self.size)}

    def resized(self, logits):
        return F.interpolate(
            logits, self.out_size, mode="bilinear", align_corners=self.align_corners
        )

    def ours(self, logits):
        return self.with_labels(logits, *labels(self, logits.device))

    def traceable(self, device):
        target, weight = labels(self, torch.empty(0, device=device).device)
        return lambda logits: self.with_labels(logits, target, weight)

    def with_labels(self, logits, target, weight):
        return pk.upsample_cross_entropy(
            logits, target, weight=weight, align_corners=self.align_corners
        )

    def oracle(self, logits):
        target, weight = labels(self, logits.device)
        weight = None if weight is None else weight.to(logits.dtype)
        return F.cross_entropy(self.resized(logits), target, weight, ignore_index=255)


@functools.cache
def labels(loss, device):
    generator = torch.Generator().manual_seed(3)
    target = torch.randint(loss.classes + 1, (loss.batch, *loss.out_size), generator=generator)
    target[target == loss.classes] = 255
    target[:, 0, 0] = 0
    weight = 0.5 + torch.rand(loss.classes, generator=generator)
    return target.to(device), weight.to(device) if loss.weighted else None
