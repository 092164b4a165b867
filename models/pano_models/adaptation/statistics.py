"""Gives BatchNorm the panoramas' statistics."""

import torch
from torch.optim.swa_utils import update_bn

from pano_models.training.method import Context, Method


class TargetStatistics(Method):
    """Training normalises each domain by its own batches, but mixes their running means.

    So at a stage's end they are measured afresh, on the panoramas alone.
    """

    def __init__(self, batches: int) -> None:
        super().__init__()
        self.batches = batches

    def finish(self, context: Context) -> None:
        model, stream = context.model, context.stream(context.panoramas, context.target_augment)
        batches = stream.batches(range(self.batches), context.fabric.device)
        with torch.no_grad():
            update_bn((model.preprocessing(each.pictures) for each in batches), model)
