"""The small objects that give the loop its losses, and what they may look at."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from lightning_fabric import Fabric
from torch import Tensor, nn

from pano_kernels.nn.units import resize
from pano_models.data import Dataset
from pano_models.evaluation.evaluator import eval_mode
from pano_models.networks.segmenter import Heads, Segmenter
from pano_models.training.batches import Batch, Stream
from pano_models.training.settings import Augment, Optimiser


@dataclass
class Context:
    """The run, as it is outside a step."""

    stage: str
    model: Segmenter
    source: Dataset
    target: Dataset | None  # Its only labels are those that a method has made.
    target_augment: Augment
    source_augment: Augment
    fabric: Fabric
    folder: Path  # the stage's own, for what must survive a restart
    stream: Callable[[Dataset, Augment], Stream]

    @property
    def panoramas(self) -> Dataset:
        if self.target is None:
            raise ValueError("this method needs target images")
        return self.target

    def share(self, data: Dataset) -> range:
        """The samples that this process is to visit."""
        return range(self.fabric.global_rank, len(data), self.fabric.world_size)

    def total(self, values: Tensor) -> Tensor:
        """The sum over all processes."""
        summed = self.fabric.all_reduce(values.to(self.fabric.device, copy=True), reduce_op="sum")
        assert isinstance(summed, Tensor)
        return summed


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """0 if all weights are."""
    return (values * weights).mean() / weights.mean().clamp(min=1e-12)


def sample_heads(model: Segmenter) -> Heads:
    with eval_mode(model):
        return model.heads(torch.zeros(1, 3, 64, 64, device=next(model.parameters()).device))


class View:
    """One batch and the model's heads on it, which are computed once, when first asked for."""

    def __init__(self, model: Segmenter, batch: Batch, taps: Sequence["Method"]) -> None:
        self._model, self._taps = model, taps
        self.images, self.labels = batch.images, batch.labels.long()

    @functools.cached_property
    def heads(self) -> Heads:
        x = self._model.preprocessing(self.images)
        offers = (method.heads(self._model, x) for method in self._taps)
        with torch.enable_grad():  # whatever the method that happens to ask first is doing
            return next(filter(None, offers), None) or self._model.heads(x)

    def at_full_size(self, logits: Tensor) -> Tensor:
        return resize(logits, self.images.shape[2:], self._model.align_corners)


@dataclass
class Step:
    model: Segmenter
    number: int  # from 0, within the stage
    source: View
    target: View | None
    seen: Tensor | None = None  # bool [B, H, W]: the target's pixels that a camera saw

    def share_seen(self, x: Tensor) -> Tensor:
        """How much a camera saw of each pixel of the target's `x` [B, C, h, w], to broadcast."""
        if self.seen is None:
            return x.new_ones((), dtype=torch.float32)
        return F.adaptive_avg_pool2d(self.seen[:, None].float(), (x.shape[2], x.shape[3]))

    @property
    def panoramas(self) -> View:
        if self.target is None:
            raise ValueError("this method needs target images")
        return self.target


class Method(nn.Module):
    """Override `losses`, and any of the rest. Parameters and buffers are checkpointed.

    A method that serves in several stages keeps its state from one to the next.
    """

    def build(self, model: Segmenter, heads: Heads) -> None:
        """Make layers and buffers, given the heads of some image. Called at every start."""

    def optimiser(self, context: Context) -> torch.optim.Optimizer | None:
        """One of its own for a stage. With None, its parameters train with the model's."""
        return None

    def prepare(self, context: Context) -> None:
        """Called once before a stage's first step, and not again when that stage resumes."""

    def target_data(self, context: Context) -> Dataset | None:
        """The target images, with any labels that `prepare` has made."""
        return context.target

    def heads(self, model: Segmenter, x: Tensor) -> Heads | None:
        """Run the model in a way of its own, for all methods. The first that does so counts."""
        return None

    def losses(self, step: Step) -> dict[str, Tensor]:
        """Weighted scalars, by the names of their curves. The loop minimises their sum."""
        return {}

    def after_step(self, step: int, context: Context) -> None:
        """Called when the weights have moved."""


@dataclass(frozen=True)
class Stage:
    name: str
    steps: int
    methods: Sequence[Method]
    batch_size: int = 8  # in each process
    optimiser: Optimiser = field(default_factory=Optimiser)
    val_every: int | None = None
