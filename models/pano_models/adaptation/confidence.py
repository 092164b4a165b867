"""P2PDA's two later stages: FCDAM, and self-training where two classifiers agree."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_models.labels import VOID
from pano_models.training.method import Method, Step, weighted_mean


class FeatureEntropy(Method):
    """FCDAM: −φ ln φ with φ = sigmoid(F), on the backbone's last stage in both domains."""

    def __init__(self, factor: float, summed: bool) -> None:
        super().__init__()
        self.factor, self.summed = factor, summed

    def _entropy(self, features: Tensor, weights: Tensor) -> Tensor:
        logs = F.logsigmoid(features.float())
        entropy = -logs.exp() * logs
        return (entropy * weights).sum() if self.summed else weighted_mean(entropy, weights)

    def losses(self, step: Step) -> dict[str, Tensor]:
        known, new = step.source.heads.backbone, step.panoramas.heads.backbone
        source = self._entropy(known, known.new_ones(()))
        target = self._entropy(new, step.share_seen(new))
        return {"feature_entropy": self.factor * (source + target)}


def disagreement(main: Tensor, second: Tensor) -> Tensor:
    """[B, H, W]: the KL divergence of the main classifier's prediction from the second one's."""
    return F.kl_div(
        main.log_softmax(1), second.log_softmax(1), reduction="none", log_target=True
    ).sum(1)


class SelfTraining(Method):
    """Online pseudo-labels, where e^(−disagreement) times the confidence reaches `threshold`.

    With no threshold, each pixel's loss is weighted by e^(−disagreement), and the disagreement is
    minimised too. A network without a second classifier has only its confidence to go by.
    """

    weights: Tensor | None

    def __init__(
        self, factor: float, threshold: float | None, class_weights: Tensor | None = None
    ) -> None:
        super().__init__()
        self.register_buffer("weights", class_weights, persistent=False)
        self.factor, self.threshold = factor, threshold

    def losses(self, step: Step) -> dict[str, Tensor]:
        view = step.panoramas
        with torch.set_grad_enabled(self.threshold is None):
            main = view.at_full_size(view.heads.main.float())
            confidence, outputs = main.detach().softmax(1).max(1)
            second = view.heads.aux
            doubt = (
                torch.zeros_like(confidence)
                if second is None
                else disagreement(main, view.at_full_size(second.float()))
            )
        shown = view.labels != VOID
        if self.threshold is None:
            each = (-doubt).exp() * F.cross_entropy(main, outputs, reduction="none") + doubt
            loss = (each * shown).sum() / shown.sum().clamp(min=1)
        else:
            trusted = shown & ((-doubt).exp() * confidence >= self.threshold)
            loss = step.model.loss(
                view.heads.main,
                step.model.as_labels(outputs).masked_fill(~trusted, VOID),
                self.weights,
            )
        return {"self_training": self.factor * loss}
