"""From weights, a model or an exported file to a model that is ready to predict."""

import copy
import os
import warnings
from pathlib import Path

import torch

from pano_models import catalogue
from pano_models.errors import NotOptimizedWarning, OptionError, is_out_of_memory
from pano_models.networks.segmenter import Segmenter
from pano_models.optimization import Frozen, optimize
from pano_models.pipeline import devices
from pano_models.pipeline.exported import Exported
from pano_models.pipeline.options import Precision, check_choice
from pano_models.weights.loader import load_model

ModelSource = str | os.PathLike[str] | Segmenter

EXPORTED_SUFFIXES = (".onnx", ".engine", ".plan", ".trt")


def is_exported(weights: str | os.PathLike[str]) -> bool:
    return Path(weights).suffix.lower() in EXPORTED_SUFFIXES


def _optimized_or_plain(model: Segmenter, precision: str) -> Segmenter:
    try:
        return optimize(model, dtype=getattr(torch, precision))
    except (ValueError, RuntimeError) as error:  # The latter, if it cannot run the example's size.
        is_finite = all(each.isfinite().all() for each in model.state_dict().values())
        # The plain network is float32, so it cannot stand in for another precision.
        can_run = is_finite and precision == "float32" and not is_out_of_memory(error)
        if not can_run or catalogue.is_built_in(model):
            raise
        warnings.warn(
            f"{type(model).__name__} runs unoptimized: {error}", NotOptimizedWarning, stacklevel=4
        )
    return copy.deepcopy(model).float().eval().requires_grad_(False)


def for_inference(
    source: ModelSource, device: torch.device | str | None, precision: str = "float32"
) -> Segmenter:
    """Without `device`, a model stays on its own. One that can be trained is copied."""
    check_choice("precision", precision, Precision)
    if isinstance(source, str | os.PathLike):
        chosen = devices.choose(device)
        if not is_exported(source):
            return _optimized_or_plain(load_model(source).to(chosen), precision)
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
        return _optimized_or_plain(copy.deepcopy(model).to(chosen) if moves else model, precision)
    if moves or precision != "float32":
        raise OptionError(
            f"an optimized or exported model has its own `precision` and `device` ({model.device})"
        )
    return model
