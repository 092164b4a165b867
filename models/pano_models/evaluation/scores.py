"""IoU and accuracy from one confusion matrix for each of eight directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pano_models.labels import VOID

DIRECTIONS = 8


def count(predicted: Tensor, labels: Tensor, classes: int, offset: float = 0) -> Tensor:
    """[direction, label, prediction], with void as the last prediction. Void labels are skipped.

    Column x lies in direction ⌊8 ((x + offset) mod W) / W⌋, with `offset` given as a share of W.
    """
    width = labels.shape[-1]
    columns = (torch.arange(width, device=labels.device) + round(offset * width)) % width
    cells = (DIRECTIONS * columns // width * classes + labels) * (classes + 1) + predicted.clamp(
        max=classes
    )
    return (
        cells[labels != VOID]
        .bincount(minlength=DIRECTIONS * classes * (classes + 1))
        .view(DIRECTIONS, classes, -1)
    )


def _per_cent(value: Tensor) -> float | None:
    return None if value.isnan() else 100 * value.item()


def _summary(confusion: Tensor, names: Sequence[str]) -> dict[str, Any]:
    hits, true, said = confusion.diag().double(), confusion.sum(1), confusion.sum(0)[:-1]
    iou, accuracy = hits / (true + said - hits), hits / true
    return {
        "miou": _per_cent(iou.nanmean()),
        "pixel_accuracy": _per_cent(hits.sum() / true.sum()),
        "classes": {
            name: {
                "iou": _per_cent(iou[i]),
                "accuracy": _per_cent(accuracy[i]),
                "pixels": int(true[i]),
            }
            for i, name in enumerate(names)
        },
    }


@dataclass(frozen=True)
class Scores:
    """In per cent. A class that is never true or predicted has None, and is not averaged."""

    confusion: Tensor  # as `count` gives it
    names: Sequence[str]
    lacking: Sequence[str] = ()  # those that the model cannot predict

    @property
    def whole(self) -> dict[str, Any]:
        whole = _summary(self.confusion.sum(0), self.names)
        return whole | {
            "lacking": [each for each in self.lacking if whole["classes"][each]["pixels"]]
        }

    @property
    def directions(self) -> list[dict[str, Any]]:
        """From the image's left edge on."""
        return [_summary(each, self.names) for each in self.confusion]


def describe_lacking(whole: dict[str, Any]) -> str:
    """A sentence on the `lacking` classes of `Scores.whole`."""
    pixels = {name: each["pixels"] for name, each in whole["classes"].items()}
    share = sum(pixels[name] for name in whole["lacking"]) / sum(pixels.values())
    return (
        f"The model lacks {', '.join(whole['lacking'])}. Their {share:.1%} of the pixels count as "
        "misses; --classes or a class map chooses what to score."
    )
