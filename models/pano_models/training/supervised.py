"""The loss on labelled images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pano_models.labels import VOID
from pano_models.networks.segmenter import Segmenter
from pano_models.training.method import Method, Step, View
from pano_models.training.settings import Loss

_HARD_BELOW, _FEWEST_HARD = 0.7, 100_000


def class_weights(settings: Loss, pixel_counts: Sequence[int]) -> Tensor | None:
    """From the data, 1 / ln(offset + the class's share of the pixels)."""
    if settings.class_weights == "data":
        counts = torch.tensor(pixel_counts, dtype=torch.float64)
        return (1 / (settings.weight_offset + counts / counts.sum()).log()).float()
    if settings.class_weights is None:
        return None
    if len(settings.class_weights) != len(pixel_counts):
        raise ValueError(
            f"class_weights has {len(settings.class_weights)} values, for {len(pixel_counts)} "
            "classes"
        )
    return torch.tensor(settings.class_weights)


@torch.no_grad()
def _hard_labels(model: Segmenter, view: View, logits: Tensor) -> Tensor:
    """Void where the true class is likelier than both 0.7 and the 100,000th least likely."""
    counted = view.labels != VOID
    outputs = model.as_outputs(view.labels).masked_fill(~counted, 0)
    probabilities = (
        view.at_full_size(logits.float())
        .softmax(1)
        .gather(1, outputs[:, None])[:, 0]
        .masked_fill(~counted, 1)
    )
    if probabilities.numel() <= _FEWEST_HARD:
        return view.labels
    bound = probabilities.flatten().kthvalue(_FEWEST_HARD).values.clamp(min=_HARD_BELOW)
    return view.labels.masked_fill(probabilities > bound, VOID)


class Supervised(Method):
    weights: Tensor | None

    def __init__(self, settings: Loss, pixel_counts: Sequence[int]) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("weights", class_weights(settings, pixel_counts), persistent=False)

    def _loss(self, model: Segmenter, view: View, logits: Tensor) -> Tensor:
        labels = (
            _hard_labels(model, view, logits)
            if self.settings.name == "hard_pixels"
            else view.labels
        )
        loss = model.loss(logits, labels, self.weights)
        return 0.5 * (1 - (-loss).exp()).square() * loss if self.settings.name == "focal" else loss

    def losses(self, step: Step) -> dict[str, Tensor]:
        heads = step.source.heads
        terms = {
            "labels": (self.settings.main, heads.main),
            "labels_aux": (self.settings.aux, heads.aux),
        }
        return {
            name: factor * self._loss(step.model, step.source, logits)
            for name, (factor, logits) in terms.items()
            if factor and logits is not None
        }
