"""A stage's optimisers, their rates, and their state as plain tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from pano_models.training.method import Context, Stage
from pano_models.training.settings import Optimiser


def for_stage(stage: Stage, context: Context) -> list[Optimizer]:
    """The model's, then the methods' own."""
    settings, own = stage.optimiser, [method.optimiser(context) for method in stage.methods]
    named = list(context.model.named_parameters())
    heads = [each for name, each in named if not name.startswith("encoder.")]
    heads += [
        each
        for method, found in zip(stage.methods, own)
        if found is None
        for each in method.parameters()
    ]
    groups = [
        {
            "params": [each for name, each in named if name.startswith("encoder.")],
            "lr": settings.lr,
        },
        {"params": heads, "lr": settings.lr * settings.head_factor},
    ]
    main: Optimizer
    if settings.name == "sgd":
        main = torch.optim.SGD(
            groups, momentum=settings.momentum, weight_decay=settings.weight_decay
        )
    else:
        kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
        main = kind(
            groups, betas=(settings.momentum, 0.999), weight_decay=settings.weight_decay, fused=True
        )
    optimisers = [main, *filter(None, own)]
    for group in (group for each in optimisers for group in each.param_groups):
        group["initial_lr"] = group["lr"]
    return optimisers


@dataclass
class Plateau:
    """Divides the rates by ten when the validation score has stopped rising."""

    best: float = -1.0
    stalls: int = 0
    factor: float = 1.0

    def update(self, score: float, patience: int) -> None:
        self.best, self.stalls = max(score, self.best), 0 if score > self.best else self.stalls + 1
        if self.stalls > patience:
            self.factor, self.stalls = self.factor / 10, 0


def rate_factor(settings: Optimiser, step: int, steps: int, plateau: Plateau) -> float:
    ramp = min(1, (step + 1) / max(1, math.ceil(settings.warm_up * steps)))
    if settings.schedule == "poly":
        return ramp * (1 - settings.stop_at * step / steps) ** 0.9
    return ramp * (plateau.factor if settings.schedule == "plateau" else 1)


def step(optimisers: Sequence[Optimizer], scaler: torch.amp.GradScaler) -> None:
    """All gradients have one scale, which may change only after the last optimiser has used it."""
    for each in optimisers:
        if any(p.grad is not None for group in each.param_groups for p in group["params"]):
            scaler.step(each)
        each.zero_grad()
    scaler.update()


def scaler_state(scaler: torch.amp.GradScaler) -> dict[str, Tensor]:
    """Empty unless training in float16."""
    return {
        key: torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        for key, value in scaler.state_dict().items()
    }


def restore_scaler(scaler: torch.amp.GradScaler, state: Mapping[str, Tensor]) -> None:
    if state:
        scaler.load_state_dict({key: value.item() for key, value in state.items()})


def state_of(optimisers: Sequence[Optimizer]) -> dict[str, Tensor]:
    return {
        f"{index}.{parameter}.{key}": value
        for index, optimiser in enumerate(optimisers)
        for parameter, values in optimiser.state_dict()["state"].items()
        for key, value in values.items()
        if value is not None
    }


def restore(optimisers: Sequence[Optimizer], state: Mapping[str, Tensor]) -> None:
    wholes = [each.state_dict() for each in optimisers]
    parameters = [
        [each for group in one.param_groups for each in group["params"]] for one in optimisers
    ]
    for name, value in state.items():
        index, place, key = name.split(".")
        parameter = parameters[int(index)][int(place)]
        # Fused optimisers pair their state with a parameter by its place in memory.
        laid_out = (
            torch.empty_like(parameter).copy_(value) if value.shape == parameter.shape else value
        )
        wholes[int(index)]["state"].setdefault(int(place), {})[key] = laid_out
    for optimiser, whole in zip(optimisers, wholes):
        optimiser.load_state_dict(whole)
