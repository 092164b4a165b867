"""Supervised training, and the loop that adaptation shares. Needs the `train` extra."""

import math
import os
from pathlib import Path
from typing import Any

from pano_kernels.extras import requires_extra

with requires_extra("train", "training"):
    import torch

    from pano_models.data.dataset import has_split, open_dataset
    from pano_models.factory import create_model
    from pano_models.labels import Classes
    from pano_models.networks.segmenter import Segmenter
    from pano_models.training import settings
    from pano_models.training.initialization import digest, open_validation, with_classes
    from pano_models.training.loop import Data, fit
    from pano_models.training.machine import Machine, process_count
    from pano_models.training.method import Context, Method, Stage, Step
    from pano_models.training.settings import TrainRecipe
    from pano_models.training.supervised import Supervised
    from pano_models.weights.loader import load_model

__all__ = [
    "Context",
    "Data",
    "Machine",
    "Method",
    "Stage",
    "Step",
    "Supervised",
    "TrainRecipe",
    "fit",
    "train",
]


def _starting_model(
    recipe: TrainRecipe, classes: tuple[str, ...], given: Segmenter | None
) -> tuple[Segmenter, str | None]:
    """And a digest of the stored weights that went into it. A given one may have random ones."""
    torch.manual_seed(recipe.seed)
    if given is not None:
        if len(given.classes.names) != len(classes):
            raise ValueError(
                f"the model has {len(given.classes.names)} classes, and the data {len(classes)}"
            )
        return with_classes(given, classes), None
    if recipe.weights:
        model = load_model(recipe.weights, **recipe.model_options)
        if model.architecture and recipe.model not in (None, model.architecture[0]):
            raise ValueError(f"{recipe.weights} holds {model.architecture[0]}, not {recipe.model}")
        return with_classes(model, classes), digest(model)
    assert recipe.model
    # FANet's released attention would fail on any other size than that of its training crops.
    options = ({"averaged": True} if recipe.model == "fanet" else {}) | recipe.model_options
    model = create_model(
        recipe.model, len(classes), pretrained_encoder=recipe.pretrained, **options
    )
    model.classes = Classes.named(classes)
    return model, digest(model.get_submodule("encoder")) if recipe.pretrained else None


def train(
    out: str | os.PathLike[str],
    recipe: str | Path = "default",
    *,
    network: Segmenter | None = None,
    machine: Machine | None = None,
    **changes: Any,
) -> list[dict[str, Any]]:
    """`pano train`: run a recipe with `changes` to its keys, and return the validation scores.

    `network` is a model of your own to train in place, instead of the recipe's.
    """
    chosen = settings.load(TrainRecipe, recipe, changes)
    settings.require(
        "training",
        {
            "--data": chosen.data,
            "--model or --weights": network or chosen.model or chosen.weights,
            "--steps": chosen.steps or chosen.epochs,
        },
    )
    source = open_dataset(
        chosen.data, chosen.split, classes=chosen.classes, class_map=chosen.class_map
    )
    folders = chosen.val or [each for each in chosen.data if has_split(each, chosen.val_split)]
    validation = open_validation(folders, chosen, Classes.named(source.classes))
    epoch = math.ceil(len(source) / chosen.batch_size / process_count())
    stage = Stage(
        "training",
        chosen.steps or math.ceil((chosen.epochs or 1) * epoch),
        [Supervised(chosen.loss, source.pixel_counts)],
        chosen.batch_size,
        chosen.optimiser,
        chosen.val_every or (epoch if chosen.optimiser.schedule == "plateau" else None),
    )
    model, start = _starting_model(chosen, source.classes, network)
    return fit(model, [stage], Data(source, validation), chosen, out, machine, start=start)
