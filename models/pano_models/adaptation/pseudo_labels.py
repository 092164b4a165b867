"""Trans4PASS's class-balanced pseudo-labels, made once before a stage and trained on."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pano_models.data import Dataset
from pano_models.evaluation.evaluator import Protocol, eval_mode, mean_logits, whole_images
from pano_models.io import images
from pano_models.labels import VOID
from pano_models.training.method import Context, Method, Step

_HIGHEST_THRESHOLD = 0.9
_LEVELS = 0x3C01  # float16's, from 0 to 1


def count_levels(labels: Tensor, confidence: Tensor, classes: int) -> Tensor:
    """[classes, levels]: how often each float16 confidence occurs, so a median needs no sorting."""
    cells = labels * _LEVELS + confidence.view(torch.int16)
    return cells[labels != VOID].bincount(minlength=classes * _LEVELS).view(classes, _LEVELS)


def thresholds(levels: Tensor) -> Tensor:
    """[256]: each class's confidence number round(n / 2) from below, but at most 0.9."""
    totals = levels.cpu().cumsum(1)
    places = (totals[:, -1:].double() / 2).round().long()
    medians = (
        torch.searchsorted(totals, places, right=True)[:, 0].short().view(torch.float16).float()
    )
    return torch.cat(
        [medians.clamp(max=_HIGHEST_THRESHOLD), medians.new_zeros(VOID + 1 - len(medians))]
    )


def _paths(context: Context) -> list[Path]:
    return [context.folder / f"{index:06}.png" for index in range(len(context.panoramas))]


class PseudoLabels(Method):
    def __init__(self, factor: float, scales: Sequence[float]) -> None:
        super().__init__()
        self.factor, self.protocol = factor, Protocol(scales=scales)

    def prepare(self, context: Context) -> None:
        model, mine, paths = context.model, context.share(context.panoramas), _paths(context)
        levels = torch.zeros(
            len(model.classes.names), _LEVELS, dtype=torch.int64, device=context.fabric.device
        )
        context.folder.mkdir(exist_ok=True)
        # The predictions wait on disk for the thresholds, which need all of them.
        with eval_mode(model), tempfile.TemporaryFile(dir=context.folder) as waiting:
            for x, shown in whole_images(
                model, context.panoramas, context.target_augment.whole_size, mine, "Pseudo-labels"
            ):
                confidence, outputs = mean_logits(model, x, self.protocol)[0].softmax(0).max(0)
                labels, confidence = model.as_labels(outputs), confidence.half()
                labels = labels.masked_fill(shown[0] == VOID, VOID)
                levels += count_levels(labels, confidence, len(levels))
                for each in (labels.byte(), confidence):
                    np.save(waiting, each.cpu().numpy())
            bounds = thresholds(context.total(levels)).numpy()
            waiting.seek(0)
            for index in mine:
                ids, sureness = np.load(waiting), np.load(waiting)
                ids[sureness < bounds[ids]] = VOID
                images.write(Image.fromarray(ids), paths[index])
        context.fabric.barrier()

    def target_data(self, context: Context) -> Dataset:
        return context.panoramas.with_labels(_paths(context))

    def losses(self, step: Step) -> dict[str, Tensor]:
        return {
            "pseudo_labels": self.factor
            * step.model.loss(step.panoramas.heads.main, step.panoramas.labels)
        }
