"""Adapts a model trained on pinhole images to unlabelled panoramas. Needs the `train` extra."""

import os
from pathlib import Path
from typing import Any

from pano_kernels.extras import requires_extra

with requires_extra("train", "adaptation"):
    from pano_models.adaptation import stages
    from pano_models.adaptation.settings import AdaptRecipe
    from pano_models.data.dataset import open_dataset, open_for_model
    from pano_models.networks.segmenter import Segmenter
    from pano_models.training import Data, Machine, fit, settings
    from pano_models.training.initialization import digest, open_validation, with_classes
    from pano_models.training.method import sample_heads
    from pano_models.weights.loader import load_model

__all__ = ["AdaptRecipe", "adapt"]


def adapt(
    out: str | os.PathLike[str],
    recipe: str | Path = "p2pda",
    *,
    network: Segmenter | None = None,
    machine: Machine | None = None,
    **changes: Any,
) -> list[dict[str, Any]]:
    """`pano adapt`: run a recipe with `changes` to its keys, and return the scores on `val`.

    `network` is a trained model of your own to adapt in place, instead of `weights`.
    """
    chosen = settings.load(AdaptRecipe, recipe, changes)
    settings.require(
        "adaptation",
        {
            "--data": chosen.data,
            "--target": chosen.target,
            "--weights": network or chosen.weights,
            "--steps": chosen.steps,
        },
    )
    model = network or load_model(str(chosen.weights))
    source = open_for_model(
        model.classes, chosen.data, chosen.split,
        classes=chosen.classes, class_map=chosen.class_map, to_score=False,
    )  # fmt: skip
    validation = open_validation(chosen.val, chosen, model.classes)
    model = with_classes(model, source.classes)
    planned = stages.build(
        chosen, chosen.steps or 0, source.pixel_counts, sample_heads(model).aux is not None
    )
    target = open_dataset(chosen.target, chosen.target_split, labelled=False)
    return fit(
        model,
        planned,
        Data(source, validation, target, chosen.target_augment),
        chosen,
        out,
        machine,
        start=digest(model),
    )
