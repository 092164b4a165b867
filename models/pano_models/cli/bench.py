"""`pano bench`."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.table import Column, Table
from torch import Tensor

from pano_models.catalogue import create_model
from pano_models.cli import models
from pano_models.optimization import optimize
from pano_models.progress import track
from pano_models.sizes import parse_size
from pano_models.timing import latencies

_NETWORKS = "trans4pass_tiny", "trans4pass_plus_tiny", "segformer_b1", "fanet", "erfnet", "enet"
_PERCENTILES = 50, 90, 99


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"the CPU, {torch.get_num_threads()} threads"


class Timing(NamedTuple):
    size: str | None
    seconds: float
    precision: str
    device: torch.device

    def image(self) -> Tensor:
        height, width = parse_size("--size", self.size or "400x2048")
        return torch.randn(1, height, width, 3, device=self.device).permute(0, 3, 1, 2)


def of_file(file: str, timing: Timing) -> None:
    device = timing.device
    work: Any
    if models.is_exported(file):
        from pano_models.deployment import open_runner

        if timing.size or timing.precision != "float32":
            raise ValueError(f"--size and --precision are for weights; {file} has its own")
        work = runner = open_runner(Path(file), device)
        device, inputs = runner.device, [each.noise().to(runner.device) for each in runner.inputs]
        described = ", ".join(map(str, runner.inputs))
    else:
        inputs, work = (
            [timing.image()],
            models.for_inference(file, device, timing.precision).predict,
        )
        described = "{}x{}, {}".format(*inputs[0].shape[2:], timing.precision)
    found = latencies(lambda: work(*inputs), device, timing.seconds)
    rate = 1000 * len(inputs[0]) * len(found) / sum(found)
    shown = (f"p{each} {np.percentile(found, each):.2f}" for each in _PERCENTILES)
    print(f"{file} ({described}) on {_hardware(device)}, {len(found)} calls")
    print(f"{rate:.1f} FPS; latency in ms: {', '.join(shown)}, max {max(found):.2f}")


def of_networks(timing: Timing) -> None:
    x, device = timing.image(), timing.device
    title = "Image to labels at {}x{}, on {}".format(*x.shape[2:], _hardware(device))
    columns = "Eager float32, ms", f"Optimized {timing.precision}, ms", "Speed-up", "FPS"
    numbers = (Column(each, justify="right") for each in columns)
    table = Table(Column("Network", no_wrap=True), *numbers, title=title)
    for name in track(_NETWORKS, "Timing"):
        model = create_model(name).eval().to(device)
        fast = optimize(model, dtype=getattr(torch, timing.precision))
        eager, frozen = (
            np.median(latencies(functools.partial(each.predict, x), device, timing.seconds / 2))
            for each in (model, fast)
        )
        table.add_row(
            name, *(f"{each:.1f}" for each in (eager, frozen, eager / frozen, 1000 / frozen))
        )
    Console(markup=False).print(table)
