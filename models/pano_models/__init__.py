"""Segmentation networks on pano_kernels. Names load on first use, to keep `pano` quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pano_models.catalogue import list_models, register_model
    from pano_models.factory import create_model
    from pano_models.labels import Classes
    from pano_models.networks.segmenter import Heads, Preprocessing, Segmenter
    from pano_models.optimization import optimize
    from pano_models.pipeline.predictor import Predictor
    from pano_models.weights.loader import load_model
    from pano_models.weights.own_format import save_model

_HOMES = {
    "Classes": "labels",
    "Heads": "networks.segmenter",
    "Predictor": "pipeline.predictor",
    "Preprocessing": "networks.segmenter",
    "Segmenter": "networks.segmenter",
    "create_model": "factory",
    "list_models": "catalogue",
    "load_model": "weights.loader",
    "optimize": "optimization",
    "register_model": "catalogue",
    "save_model": "weights.own_format",
}
__all__ = [
    "Classes",
    "Heads",
    "Predictor",
    "Preprocessing",
    "Segmenter",
    "create_model",
    "list_models",
    "load_model",
    "optimize",
    "register_model",
    "save_model",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
