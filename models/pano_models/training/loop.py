"""The one training loop: stages of methods, which can stop at any step and resume exactly."""

import contextlib
import math
import os
import time
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pano_models import progress
from pano_models.data import Dataset
from pano_models.evaluation import Protocol, evaluate
from pano_models.evaluation.scores import describe_lacking
from pano_models.networks.segmenter import Segmenter
from pano_models.training import optimisation
from pano_models.training.batches import Batch, Stream
from pano_models.training.curves import Curves
from pano_models.training.initialization import digest, start_training
from pano_models.training.machine import Machine, process_count, scaler_of
from pano_models.training.method import Context, Method, Stage, Step, View, sample_heads
from pano_models.training.run_folder import Position, RunFolder
from pano_models.training.settings import Augment, Recipe
from pano_models.weights import own_format

_CURVE_EVERY = 10
# A model is trained in place, so a second call finds it as the first left it, not as it started.
_STARTS: weakref.WeakKeyDictionary[Segmenter, dict[tuple[Path, str], str]]
_STARTS = weakref.WeakKeyDictionary()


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
        step = Step(self.model, number, *views, target.seen if target else None)
        try:
            return {name: loss for each in self.methods for name, loss in each.losses(step).items()}
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise ValueError(
                "a batch of one needs larger images, since the network shrinks these to one "
                "pixel, which BatchNorm cannot normalise; raise --size or --batch-size"
            ) from error


def _under(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + key: each for key, each in state.items()}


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
        self.model = model.to(self.fabric.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        start_training(model)
        self.scaler = scaler_of(self.fabric)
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
                is_target=data is not self.data.source,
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
        scores = replace(own, confusion=context.total(own.confusion).cpu()).whole
        if scores["lacking"] and not self.position.scores:
            progress.console.print(describe_lacking(scores))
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
        others = _under("methods.", self.methods.state_dict())
        self._share_buffers()
        weights = [*self.model.state_dict().values(), *others.values()]
        self._stop_unless(all(each.isfinite().all() for each in weights), "the weights are")
        others |= _under("optimisers.", optimisation.state_of(optimisers))
        others |= _under("scaler.", optimisation.scaler_state(self.scaler))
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
        optimisers = optimisation.for_stage(stage, context)
        optimisation.restore(optimisers, self.optimiser_state)
        objective = fabric.setup_module(_Objective(self.model, stage.methods))
        with progress.bar() as bar:
            task = bar.add_task(stage.name, total=stage.steps, completed=position.step)
            waiting_since = time.perf_counter()
            for source, target in self._batches(stage, context):
                started = time.perf_counter()
                self._reseed(1, self._steps_done, fabric.global_rank)
                factor = optimisation.rate_factor(
                    stage.optimiser, position.step, stage.steps, position.plateau
                )
                for group in (group for each in optimisers for group in each.param_groups):
                    group["lr"] = factor * group["initial_lr"]
                losses = objective(position.step, source, target)
                terms = torch.stack(list(losses.values()))
                means = (context.total(terms.detach()) / fabric.world_size).tolist()
                self._stop_unless(all(map(math.isfinite, means)), "the loss is")
                fabric.backward(terms.sum())
                optimisation.step(optimisers, self.scaler)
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
            optimisation.restore_scaler(self.scaler, _below("scaler.", others))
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
                "loading images"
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
    *,
    start: str | None = None,
) -> list[dict[str, Any]]:
    """Train `model` in place, in the folder `out`, and return its validation scores in order.

    Of `recipe` this reads the seed, the precision, `augment` and `val_size`, but stores it all: a
    folder is resumed only with the same recipe, data and number of processes, and the same
    `start`, which is a digest of the weights that the model starts from.
    """
    if any(each.optimiser.schedule == "plateau" for each in stages):
        if data.target:
            raise ValueError(
                "a plateau schedule would let the target's labels steer the adaptation"
            )
        if data.validation is None:
            raise ValueError("a plateau schedule needs validation data")
    if model.architecture:
        own_format.describe(model)  # Fail now, not at the first checkpoint.
    place = Path(out).resolve()
    start = start and _STARTS.get(model, {}).get((place, start), start)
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
        "digests": {  # These keys are stored.
            "starting weights": start,
            "labelled pictures": data.source.content,
            "validation pictures": data.validation and data.validation.content,
            "target pictures": data.target and data.target.content,
        },
    }
    folder = RunFolder(Path(out))
    run = _Run(model, stages, data, recipe, folder, machine or Machine())
    with folder.claimed(settings) if run.fabric.is_global_zero else contextlib.nullcontext():
        run.fabric.barrier()
        try:
            run.run()
        finally:
            if start:
                _STARTS[model] = {(place, digest(model)): start}
    model.eval()
    return run.position.scores
