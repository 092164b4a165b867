"""The one training loop: stages of methods, which can stop at any step and resume exactly."""

import contextlib
import math
import os
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pano_models import progress
from pano_models.data import Dataset
from pano_models.evaluation import Protocol, Scores, evaluate
from pano_models.networks.segmenter import Segmenter
from pano_models.training import optimising
from pano_models.training.batches import Batch, Stream
from pano_models.training.curves import Curves
from pano_models.training.machine import Machine, process_count
from pano_models.training.method import Context, Method, Stage, Step, View, sample_heads
from pano_models.training.run_folder import Position, RunFolder
from pano_models.training.settings import Augment, Recipe

_CURVE_EVERY = 10


@dataclass(frozen=True)
class Data:
    source: Dataset
    validation: Dataset | None = None  # only reported, unless a schedule waits for a plateau
    target: Dataset | None = None
    target_augment: Augment = field(default_factory=Augment)


class _Objective(nn.Module):
    """A whole step as one forward pass, which is what DistributedDataParallel expects."""

    def __init__(self, model: Segmenter, methods: Sequence[Method]) -> None:
        super().__init__()
        self.model, self.held, self.methods = model, nn.ModuleList(methods), tuple(methods)

    def forward(self, number: int, source: Batch, target: Batch | None) -> dict[str, Tensor]:
        views = (
            View(self.model, source, self.methods),
            target and View(self.model, target, self.methods),
        )
        step = Step(self.model, number, *views)
        return {name: loss for method in self.methods for name, loss in method.losses(step).items()}


def _below(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): each for key, each in state.items() if key.startswith(prefix)}


class _Run:
    def __init__(
        self,
        model: Segmenter,
        stages: Sequence[Stage],
        data: Data,
        recipe: Recipe,
        folder: RunFolder,
        machine: Machine,
    ) -> None:
        self.stages, self.data, self.recipe = stages, data, recipe
        self.folder, self.machine = folder, machine
        self.fabric = machine.launch(recipe.precision)
        if self.fabric.world_size > 1 and self.fabric.device.type == "cuda":
            nn.SyncBatchNorm.convert_sync_batchnorm(model)
        self.model = model.to(self.fabric.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        methods = list(dict.fromkeys(method for stage in stages for method in stage.methods))
        self._reseed(0)
        heads = sample_heads(model)
        for method in methods:
            method.build(model, heads)
        self.methods = nn.ModuleList(methods).to(self.fabric.device)
        self.position, self.optimiser_state = Position(), dict[str, Tensor]()
        self.seconds = {"loading": 0.0, "stepping": 0.0}

    def _reseed(self, *place: int) -> None:
        """Dropout then depends on the step alone, so a checkpoint needs no generator's state."""
        torch.manual_seed(int(np.random.default_rng([self.recipe.seed, *place]).integers(2**63)))

    @property
    def _steps_done(self) -> int:
        return sum(each.steps for each in self.stages[: self.position.stage]) + self.position.step

    def _context(self, stage: Stage) -> Context:
        def stream(data: Dataset, augment: Augment) -> Stream:
            seed = self.recipe.seed, zlib.crc32(stage.name.encode()), int(data is self.data.source)
            return Stream(
                data,
                augment,
                stage.batch_size,
                seed,
                self.fabric.global_rank,
                self.fabric.world_size,
            )

        return Context(
            stage.name,
            self.model,
            self.data.source,
            self.data.target,
            self.data.target_augment,
            self.recipe.augment,
            self.fabric,
            self.folder.path / f"stage-{self.position.stage}",
            stream,
        )

    def _share_buffers(self) -> None:
        """BatchNorm's statistics drift apart during a step."""
        for buffer in self.model.buffers() if self.fabric.world_size > 1 else ():
            torch.distributed.broadcast(buffer, 0)

    def _score(self, name: str, context: Context) -> float | None:
        if (data := self.data.validation) is None:
            return None
        self._share_buffers()
        own = evaluate(self.model, data, Protocol(self.recipe.val_size), context.share(data))
        scores = Scores(context.total(own.confusion).cpu(), data.classes).whole
        self.position.scores.append({"stage": name, "step": self._steps_done, **scores})
        self.curves.add(
            {f"validation/{key}": scores[key] for key in ("miou", "pixel_accuracy")},
            self._steps_done,
        )
        progress.console.print(
            f"{name}, step {self._steps_done}: mIoU {scores['miou']:.2f}, pixel accuracy "
            f"{scores['pixel_accuracy']:.2f}"
        )
        return scores["miou"]

    def _stop_unless(self, sound: bool, what: str) -> None:
        if not sound:
            kept = (
                f"{self.folder.checkpoint} is the last good state"
                if self.folder.checkpoint.exists()
                else "there is no checkpoint yet"
            )
            raise ValueError(
                f"{what} not finite at step {self._steps_done + 1}; {kept}. Try a lower rate in a "
                "new folder"
            )

    def _save(self, optimisers: Sequence[torch.optim.Optimizer]) -> None:
        others = {f"methods.{key}": each for key, each in self.methods.state_dict().items()}
        self._share_buffers()
        weights = [*self.model.state_dict().values(), *others.values()]
        self._stop_unless(all(each.isfinite().all() for each in weights), "the weights are")
        others |= {
            f"optimisers.{key}": each for key, each in optimising.state_of(optimisers).items()
        }
        if self.fabric.is_global_zero:
            self.folder.save(self.model, others, self.position)

    def _batches(self, stage: Stage, context: Context) -> Iterator[tuple[Batch, Batch | None]]:
        how = range(self.position.step, stage.steps), self.fabric.device, self.machine.loaders
        sources = context.stream(context.source, context.source_augment).batches(*how)
        if context.target is None:
            return ((each, None) for each in sources)
        return zip(sources, context.stream(context.target, context.target_augment).batches(*how))

    def _run_stage(self, stage: Stage) -> None:
        position, context, fabric = self.position, self._context(stage), self.fabric
        for method in stage.methods:
            if position.step == 0:
                method.prepare(context)
            context.target = method.target_data(context)
        optimisers = optimising.for_stage(stage, context)
        optimising.restore(optimisers, self.optimiser_state)
        objective, *steppers = fabric.setup(_Objective(self.model, stage.methods), *optimisers)
        with progress.bar() as bar:
            task = bar.add_task(stage.name, total=stage.steps, completed=position.step)
            waiting_since = time.perf_counter()
            for source, target in self._batches(stage, context):
                started = time.perf_counter()
                self._reseed(1, self._steps_done, fabric.global_rank)
                factor = optimising.rate_factor(
                    stage.optimiser, position.step, stage.steps, position.plateau
                )
                for group in (group for each in optimisers for group in each.param_groups):
                    group["lr"] = factor * group["initial_lr"]
                losses = objective(position.step, source, target)
                terms = torch.stack(list(losses.values()))
                means = (context.total(terms.detach()) / fabric.world_size).tolist()
                self._stop_unless(all(map(math.isfinite, means)), "the loss is")
                fabric.backward(terms.sum())
                for stepper in steppers:
                    stepper.step()
                    stepper.zero_grad()
                for method in stage.methods:
                    method.after_step(position.step, context)
                position.step += 1
                self.seconds["loading"] += started - waiting_since
                self.seconds["stepping"] += time.perf_counter() - started

                bar.update(task, advance=1, description=f"{stage.name}, loss {sum(means):.3f}")
                if position.step % _CURVE_EVERY == 0 or position.step in (1, stage.steps):
                    values = {f"loss/{name}": mean for name, mean in zip(losses, means)}
                    self.curves.add(
                        values | {"rate": factor * stage.optimiser.lr}, self._steps_done
                    )
                self._pause(stage, context, optimisers, source, target)
                waiting_since = time.perf_counter()

    def _pause(
        self,
        stage: Stage,
        context: Context,
        optimisers: Sequence[torch.optim.Optimizer],
        source: Batch,
        target: Batch | None,
    ) -> None:
        """Score, show and save, where each is due."""
        step = self.position.step
        is_last = step == stage.steps
        is_due = is_last or step % (stage.val_every or math.inf) == 0
        if is_due and (score := self._score(stage.name, context)) is not None:
            self.position.plateau.update(score, stage.optimiser.patience)
        if is_last or step % self.machine.save_every == 0:
            for name, batch in (("source", source), ("target", target)):
                if batch:
                    self.curves.show(name, self.model, batch, batch is source, self._steps_done)
            if is_last:
                self.position = Position(self.position.stage + 1, scores=self.position.scores)
                self.optimiser_state = {}
            self._save([] if is_last else optimisers)

    def run(self) -> None:
        if self.folder.checkpoint.exists():
            others, self.position = self.folder.load(self.model)
            self.methods.load_state_dict(_below("methods.", others))
            self.optimiser_state = _below("optimisers.", others)
            progress.console.print(f"Resuming after step {self._steps_done}")
        self.curves = Curves(
            self.folder.path / "tensorboard" if self.fabric.is_global_zero else None,
            self._steps_done,
        )
        with contextlib.closing(self.curves):
            if self._steps_done == 0 and self.data.target:
                self._score("before", self._context(self.stages[0]))
            for stage in self.stages[self.position.stage :]:
                self._run_stage(stage)
        if self.seconds["stepping"]:
            steps = sum(self.seconds.values())
            progress.console.print(
                f"Steps took {steps:.0f} s, of which {self.seconds['loading'] / steps:.1%} went on "
                "loading pictures"
            )
        if self.fabric.is_global_zero:
            self.folder.write_json("scores.json", self.position.scores)
            self.folder.save_model(self.model)
        self.fabric.barrier()


def fit(
    model: Segmenter,
    stages: Sequence[Stage],
    data: Data,
    recipe: Recipe,
    out: str | os.PathLike[str],
    machine: Machine | None = None,
) -> list[dict[str, Any]]:
    """Train `model` in place, in the folder `out`, and return its validation scores in order.

    Of `recipe` this reads the seed, the precision, `augment` and `val_size`, but stores it all: a
    folder is resumed only with the same recipe, data and number of processes.
    """
    if any(each.optimiser.schedule == "plateau" for each in stages):
        if data.target:
            raise ValueError(
                "a plateau schedule would let the target's labels steer the adaptation"
            )
        if data.validation is None:
            raise ValueError("a plateau schedule needs validation data")
    settings = {
        "recipe": recipe.model_dump(mode="json"),
        "network": dict([model.architecture or (type(model).__name__, {})]),
        "stages": [
            [each.name, each.steps, *(type(method).__name__ for method in each.methods)]
            for each in stages
        ],
        "source": data.source.fingerprint,
        "target": data.target and data.target.fingerprint,
        "processes": process_count(),
    }
    folder = RunFolder(Path(out))
    run = _Run(model, stages, data, recipe, folder, machine or Machine())
    with folder.claimed(settings) if run.fabric.is_global_zero else contextlib.nullcontext():
        run.fabric.barrier()
        run.run()
    model.eval()
    return run.position.scores
