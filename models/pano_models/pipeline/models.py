"""From weights, a model or an exported file to a model that is ready to predict."""

import copy
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from pano_models import catalogue
from pano_models.errors import NotOptimizedWarning, OptionError, is_out_of_memory
from pano_models.networks.segmenter import Segmenter
from pano_models.optimization import Frozen, optimize
from pano_models.pipeline import calibration, devices
from pano_models.pipeline.exported import Exported
from pano_models.pipeline.options import Precision, check_choice
from pano_models.weights.loader import load_model

ModelSource = str | os.PathLike[str] | Segmenter

EXPORTED_SUFFIXES = (".onnx", ".engine", ".plan", ".trt")


def report_agreement(model: Segmenter) -> None:
    """Of int8, beside a command's progress."""
    if isinstance(model, Frozen) and model.agreement:
        print(model.agreement, file=sys.stderr)


def is_exported(weights: str | os.PathLike[str]) -> bool:
    return Path(weights).suffix.lower() in EXPORTED_SUFFIXES


def optimized(model: Segmenter, precision: str, images: Iterable[Tensor] | None) -> Segmenter:
    """Of what `opened` gave. `images`, RGB [1, 3, H, W] of 0 to 255, calibrate int8."""
    if isinstance(model, Frozen | Exported):
        return model
    batches = None if images is None else ((model.preprocessing.normalise(x),) for x in images)
    try:
        return optimize(model, dtype=getattr(torch, precision), calibration=batches)
    except (ValueError, RuntimeError) as error:  # The latter, if it cannot run the example's size.
        is_finite = all(each.isfinite().all() for each in model.state_dict().values())
        # The plain network is float32, so it cannot stand in for another precision.
        can_run = is_finite and precision == "float32" and not is_out_of_memory(error)
        if not can_run or catalogue.is_built_in(model):
            raise
        warnings.warn(
            f"{type(model).__name__} runs unoptimized: {error}", NotOptimizedWarning, stacklevel=3
        )
    return copy.deepcopy(model).float().eval().requires_grad_(False)


def for_inference(
    source: ModelSource, device: torch.device | str | None, precision: str = "float32",
    images: Iterable[Tensor] | None = None,
) -> Segmenter:  # fmt: skip
    """Without `device`, a model stays on its own. One that can be trained is copied."""
    model = opened(source, device, precision)
    calibration.check(precision, images)
    return optimized(model, precision, images)


def opened(source: ModelSource, device: torch.device | str | None, precision: str) -> Segmenter:
    check_choice("precision", precision, Precision)
    if isinstance(source, str | os.PathLike):
        chosen = devices.choose(device)
        if not is_exported(source):
            return load_model(source).to(chosen)
        if precision != "float32":
            raise OptionError(f"`precision` is for weights; {source} has its own")
        return Exported(source, chosen)
    model = getattr(source, "_orig_mod", source)  # torch.compile's wrapper
    if not isinstance(model, Segmenter):
        raise TypeError(
            f"expected weights, an exported file or a Segmenter, got {type(model).__name__}; to "
            "use your own network, subclass pano_models.Segmenter"
        )
    chosen = model.device if device is None else devices.choose(device)
    moves = not devices.is_on(model.device, chosen)
    if not isinstance(model, Frozen | Exported):
        return copy.deepcopy(model).to(chosen) if moves else model
    if moves or precision != "float32":
        raise OptionError(
            f"an optimized or exported model has its own `precision` and `device` ({model.device})"
        )
    return model
