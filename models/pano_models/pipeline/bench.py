"""What `pano bench` times."""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from pano_models.factory import create_model
from pano_models.optimization import optimize
from pano_models.pipeline import calibration, models, replay
from pano_models.pipeline.exported import open_runner
from pano_models.progress import track
from pano_models.sizes import parse_size
from pano_models.timing import Summary, latencies

_NETWORKS = "trans4pass_tiny", "trans4pass_plus_tiny", "segformer_b1", "fanet", "erfnet", "enet"


class Settings(NamedTuple):
    size: str | None
    seconds: float
    precision: str
    device: torch.device
    calibration: Sequence[Path] | None = None

    @property
    def size_hw(self) -> tuple[int, int]:
        return parse_size("--size", self.size or "400x2048")

    def noise(self) -> Tensor:
        return torch.randn(1, *self.size_hw, 3, device=self.device).permute(0, 3, 1, 2)


class Measurement(NamedTuple):
    inputs: str  # described
    device: torch.device
    latencies_ms: list[float]
    batch_size: int = 1

    @property
    def fps(self) -> float:
        return 1000 * self.batch_size * len(self.latencies_ms) / sum(self.latencies_ms)


def of_file(file: str, settings: Settings) -> Measurement:
    size, seconds, precision, device, typical = settings
    if not models.is_exported(file):
        images = calibration.at_size(typical, settings.size_hw)
        models.report_agreement(model := models.for_inference(file, device, precision, images))
        call = functools.partial(replay.replayed_predict(model), settings.noise())
        described = "{}x{}, {}".format(*settings.size_hw, precision)
        return Measurement(described, device, latencies(call, device, seconds))
    if size or typical or precision != "float32":
        raise ValueError(
            f"--size, --precision and --calibration are for weights; {file} has its own"
        )
    runner = open_runner(Path(file), device)
    inputs = [each.noise().to(runner.device) for each in runner.inputs]
    found = latencies(lambda: runner(*inputs), runner.device, seconds)
    return Measurement(", ".join(map(str, runner.inputs)), runner.device, found, len(inputs[0]))


def of_networks(settings: Settings) -> Iterator[tuple[str, Summary, Summary]]:
    """Each one's name, and its latencies, eager and optimized."""
    x, device, seconds = settings.noise(), settings.device, settings.seconds / 2
    for name in track(_NETWORKS, "Timing"):
        model = create_model(name).eval().to(device)
        if settings.precision == "int8":  # Random weights have no labels to keep.
            frozen = optimize(model, dtype=torch.int8, calibration=[(x,)], tolerance=math.inf)
        else:
            frozen = models.for_inference(model, device, settings.precision)
        fast = replay.replayed_predict(frozen)
        eager, optimized = (
            Summary.of(latencies(functools.partial(predict, x), device, seconds))
            for predict in (model.predict, fast)
        )
        yield name, eager, optimized
