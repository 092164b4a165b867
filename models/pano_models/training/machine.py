"""The devices and processes that a run uses. None of this changes what it means."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning_fabric.strategies.ddp import DDPStrategy

_PRECISIONS: dict[str, Any] = {
    "float32": "32-true",
    "bfloat16": "bf16-mixed",
    "float16": "16-mixed",
}


@dataclass(frozen=True)
class Machine:
    device: torch.device | str = "cuda" if torch.cuda.is_available() else "cpu"
    workers: int | None = None  # that load images; by default none on a CPU and four for a GPU
    save_every: int = 500

    @property
    def loaders(self) -> int:
        usual = 4 if torch.device(self.device).type == "cuda" else 0
        return usual if self.workers is None else self.workers

    def launch(self, precision: str) -> Fabric:
        """Joins the other processes, if torchrun has started any."""
        device = torch.device(self.device)
        if precision == "float16" and device.type != "cuda":
            raise ValueError("float16 needs a GPU; use bfloat16")
        if (processes := process_count()) == 1:
            devices = [device.index or 0] if device.type == "cuda" else 1
            return Fabric(
                accelerator=device.type,
                devices=devices,
                precision=_PRECISIONS[precision],
                plugins=LightningEnvironment(),
            )
        here = int(os.environ["LOCAL_WORLD_SIZE"])
        # Methods choose their heads, and some networks have layers that no loss reaches.
        strategy = DDPStrategy(
            cluster_environment=TorchElasticEnvironment(), find_unused_parameters=True
        )
        fabric = Fabric(
            accelerator=device.type,
            strategy=strategy,
            devices=here,
            num_nodes=processes // here,
            precision=_PRECISIONS[precision],
        )
        fabric.launch()
        return fabric


def process_count() -> int:
    return int(os.environ["WORLD_SIZE"]) if TorchElasticEnvironment.detect() else 1


def scaler_of(fabric: Fabric) -> torch.amp.GradScaler:
    """The one that scales its losses in float16, or else one that does nothing."""
    return getattr(fabric.strategy.precision, "scaler", None) or torch.amp.GradScaler(enabled=False)
