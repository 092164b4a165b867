"""What `pano evaluate` reports."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pano_models.data.dataset import open_for_model
from pano_models.evaluation import Protocol, Scores, evaluate
from pano_models.pipeline import calibration, models, replay


def score(
    weights: str, sources: Sequence[str], split: str, protocol: Protocol, device: torch.device, *,
    classes: str | None, class_map: Path | None, precision: str,
    typical: Sequence[Path] | None = None,
) -> tuple[Scores, dict[str, Any]]:  # fmt: skip
    """The scores, and the report that holds them beside how they were taken."""
    if models.is_exported(weights) and tuple(protocol.scales) != (1,):
        raise ValueError(f"--scales needs weights, since {weights} runs at one size")
    model, images = (
        models.opened(weights, device, precision),
        calibration.at_size(typical, protocol.size),
    )
    calibration.check(precision, images)
    data = open_for_model(model.classes, sources, split, classes=classes, class_map=class_map)
    models.report_agreement(model := models.optimized(model, precision, images))
    scores = evaluate(replay.with_replayed_network(model), data, protocol)
    metadata = {
        "weights": weights,
        "precision": "the file's own" if models.is_exported(weights) else precision,
        **({"calibration": list(map(str, typical))} if typical else {}),
        "data": data.description,
        "split": split,
        "pictures": len(data),
        "averaged": "classes that are true or predicted somewhere",
        **dataclasses.asdict(protocol),
    }
    return scores, {**scores.whole, "directions": scores.directions, "protocol": metadata}
