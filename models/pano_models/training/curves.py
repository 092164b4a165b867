"""TensorBoard's curves and sample images."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from pano_models.evaluation.evaluator import eval_mode
from pano_models.io import images
from pano_models.networks.segmenter import Segmenter
from pano_models.training.batches import Batch


class Curves:
    """Without a folder it does nothing, as in all processes but the first."""

    def __init__(self, folder: Path | None, steps_done: int) -> None:
        # A run that resumes hides what it wrote after its last checkpoint.
        self._writer = SummaryWriter(str(folder), purge_step=steps_done + 1) if folder else None

    def add(self, values: Mapping[str, float], step: int) -> None:
        for name, value in values.items() if self._writer else ():
            self._writer.add_scalar(name, value, step)  # type: ignore[union-attr]

    def show(self, name: str, model: Segmenter, batch: Batch, labelled: bool, step: int) -> None:
        """The batch's first image, above its prediction and any labels."""
        if self._writer is None:
            return
        with eval_mode(model):
            predicted = model.predict(model.preprocessing(batch.images[:1]))
        image = images.as_image(batch.images)
        label_maps = [
            each[0].byte().cpu().numpy() for each in (predicted, batch.labels)[: 1 + labelled]
        ]
        rows = [image, *(images.overlay(image, each, model.classes) for each in label_maps)]
        self._writer.add_image(name, np.vstack([*map(np.asarray, rows)]), step, dataformats="HWC")

    def close(self) -> None:
        if self._writer:
            self._writer.close()
