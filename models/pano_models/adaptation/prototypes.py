"""Mutual prototypical adaptation: both domains' features are drawn to shared class prototypes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.nn.units import resize
from pano_kernels.ops._core.tensors import without_autocast
from pano_models.data import Dataset
from pano_models.evaluation.evaluator import eval_mode, whole_images
from pano_models.labels import VOID
from pano_models.networks.segmenter import Heads, Segmenter
from pano_models.training.method import Context, Method, Step, weighted_mean

_TEMPERATURE = 20


def shrunk(labels: Tensor, features: Tensor) -> Tensor:
    """Labels [B, H, W] at the features' size: row ⌊i H / h⌋, and likewise for columns."""
    for axis, side in ((1, features.shape[2]), (2, features.shape[3])):
        labels = labels.index_select(
            axis, torch.arange(side, device=labels.device) * labels.shape[axis] // side
        )
    return labels


def prototype_loss(features: Tensor, labels: Tensor, memory: Tensor, weights: Tensor) -> Tensor:
    """`labels` have the features' size. An unlabelled pixel is its own prototype."""
    prototypes = memory[labels.clamp(max=len(memory) - 1)].permute(0, 3, 1, 2)
    wanted = torch.where((labels == VOID)[:, None], features.detach(), prototypes)
    own, target = ((each / _TEMPERATURE).log_softmax(1) for each in (features, wanted))
    divergence = (target.exp() * (target - own)).mean(1)
    entropy = F.cross_entropy(features, wanted.argmax(1), reduction="none")
    return weighted_mean((0.9 * _TEMPERATURE**2 * divergence + 0.1 * entropy)[:, None], weights)


def class_means(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """[classes, C + 1]: each class's mean feature and a one, or zeros if it is absent."""
    members = (labels.flatten() == torch.arange(classes, device=labels.device)[:, None]).float()
    with without_autocast(features):
        sums = members @ features.detach().permute(0, 2, 3, 1).flatten(0, 2)
    counts = members.sum(1, keepdim=True)
    return torch.cat([sums, counts], 1) / counts.clamp(min=1)


def _averaged(totals: Tensor) -> Tensor:
    """A sum of `class_means` as their mean, in the same form."""
    return totals / totals[:, -1:].clamp(min=1)


class Prototypes(Method):
    """Every `every` steps, each class seen moves 1 − `momentum` of the way to its recent mean."""

    memory: Tensor  # [classes, C]
    recent: Tensor  # the sum of `class_means` since the last update, over all processes

    def __init__(self, factor: float, momentum: float, every: int) -> None:
        super().__init__()
        self.factor, self.momentum, self.every = factor, momentum, every

    def build(self, model: Segmenter, heads: Heads) -> None:
        classes, channels = len(model.classes.names), heads.feature.shape[1]
        self.register_buffer("memory", torch.zeros(classes, channels))
        self.register_buffer("recent", torch.zeros(classes, channels + 1))

    def _domain_means(
        self, context: Context, data: Dataset, size: tuple[int, int] | None
    ) -> Tensor:
        """Over images, of the pixels that the model gets right."""
        model, totals = context.model, torch.zeros_like(self.recent)
        for x, labels in whole_images(model, data, size, context.share(data), "Prototypes"):
            heads = model.heads(x, aux=False)
            predicted = model.as_labels(
                resize(heads.main, heads.feature.shape[2:], model.align_corners).argmax(1)
            )
            labels = shrunk(labels, heads.feature)
            totals += class_means(
                heads.feature, labels.masked_fill(labels != predicted, VOID), len(totals)
            )
        return _averaged(context.total(totals))

    def prepare(self, context: Context) -> None:
        with eval_mode(context.model):
            source = self._domain_means(context, context.source, context.source_augment.whole_size)
            target = self._domain_means(
                context, context.panoramas, context.target_augment.whole_size
            )
        self.memory.copy_(_averaged(source + target)[:, :-1])

    def losses(self, step: Step) -> dict[str, Tensor]:
        losses, self._latest = {}, torch.zeros_like(self.recent)
        for name, view in (("source", step.source), ("target", step.panoramas)):
            features = view.heads.feature.float()
            labels = shrunk(view.labels, features)
            weights = step.share_seen(features) if name == "target" else features.new_ones(())
            losses[f"prototypes_{name}"] = self.factor * prototype_loss(
                features, labels, self.memory, weights
            )
            self._latest += class_means(features, labels, len(self.memory))
        return losses

    def after_step(self, step: int, context: Context) -> None:
        self.recent += context.total(self._latest)
        if (step + 1) % self.every == 0:
            means, occurred = _averaged(self.recent).tensor_split([-1], 1)
            self.memory.lerp_(means, (1 - self.momentum) * occurred)
            self.recent.zero_()
