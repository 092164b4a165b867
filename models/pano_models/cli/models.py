"""The --weights option of the commands that only predict."""

from pathlib import Path

import torch

from pano_models.networks.segmenter import Segmenter
from pano_models.optimization import optimize
from pano_models.weights.loader import load_model

EXPORTED_SUFFIXES = (".onnx", ".engine", ".plan", ".trt")


def is_exported(weights: str) -> bool:
    return Path(weights).suffix.lower() in EXPORTED_SUFFIXES


def for_inference(weights: str, device: torch.device, precision: str = "float32") -> Segmenter:
    if is_exported(weights):
        from pano_models.deployment import Exported

        if precision != "float32":
            raise ValueError(f"--precision is for weights; {weights} has its own")
        return Exported(weights, device)
    return optimize(load_model(weights).to(device), dtype=getattr(torch, precision))
