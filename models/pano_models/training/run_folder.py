"""What a run keeps on disk. docs/training.md describes the files."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor

from pano_kernels import text_files
from pano_kernels.files import atomic_write
from pano_models.networks.segmenter import Segmenter
from pano_models.training.optimisation import Plateau
from pano_models.weights import own_format, reader
from pano_models.weights.translation import load_strictly

VERSION = 2  # Version 1 lacks the digests, and the gradient scaler.
METADATA_KEY = "pano_run"

_LOCK = ".lock"


@dataclass
class Position:
    """How far a run has come."""

    stage: int = 0
    step: int = 0  # those done in that stage
    plateau: Plateau = field(default_factory=Plateau)
    scores: list[dict[str, Any]] = field(default_factory=list)


def _differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """A key that the old settings lack is one that a later release has added."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            yield from _differences(old[key], new.get(key), f"{path}{key}.")
    elif old != new and path.startswith("digests."):
        yield f"its {path.split('.')[1]} have changed"
    elif old != new and path != "version.":
        yield f"{path[:-1]} is {json.dumps(old)} there and {json.dumps(new)} here"


def _check_version(document: Any) -> None:
    if not isinstance(document, dict) or document.get("version") not in (1, VERSION):
        raise ValueError(
            f"it is damaged, or of a later format than version {VERSION}; upgrade pano-kernels"
        )


def _description(model: Segmenter) -> dict[str, str]:
    """A network that is not registered is stored as a bare state dict."""
    return own_format.describe(model) if model.architecture else {}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint, self.model = path / "checkpoint.safetensors", path / "model.safetensors"
        self._settings = path / "settings.json"

    def write_json(self, name: str, document: Any) -> None:
        with atomic_write(self.path / name) as temporary:
            temporary.write_text(json.dumps(document, indent=1) + "\n")

    @contextlib.contextmanager
    def claimed(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """For one run at a time, and only if the folder holds this very run, or no progress."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._settings.exists() and any(each.name[0] != "." for each in self.path.iterdir()):
            raise ValueError(f"{self.path} holds other files; choose an empty or new folder")
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise ValueError(f"another process is training in {self.path}") from None
        with lock:
            wanted = json.loads(json.dumps({"version": VERSION, **settings}))
            if self._settings.exists() and (self.checkpoint.exists() or self.model.exists()):
                with text_files.naming(str(self._settings)):
                    _check_version(stored := text_files.read(self._settings, json.loads))
                if changes := list(_differences(stored, wanted)):
                    raise ValueError(
                        f"{self.path} holds another run ({'; '.join(changes[:3])}); choose another "
                        "--out"
                    )
            self.write_json(self._settings.name, wanted)
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            yield

    def save(self, model: Segmenter, others: Mapping[str, Tensor], position: Position) -> None:
        """A weights file that also holds the rest."""
        state = {
            **model.state_dict(),
            **{own_format.RUN_PREFIX + key: each for key, each in others.items()},
        }
        document = json.dumps({"version": VERSION, **dataclasses.asdict(position)})
        own_format.write(state, {**_description(model), METADATA_KEY: document}, self.checkpoint)

    def load(self, model: Segmenter) -> tuple[dict[str, Tensor], Position]:
        with reader.naming(self.checkpoint):
            stored = reader.read(self.checkpoint)
            _check_version(document := json.loads(stored.metadata.get(METADATA_KEY, "null")))
            weights = own_format.weights_in(stored)
            load_strictly(model, weights, "this run's model")
        others = {
            key.removeprefix(own_format.RUN_PREFIX): each
            for key, each in stored.state.items()
            if key not in weights
        }
        return others, Position(
            document["stage"], document["step"], Plateau(**document["plateau"]), document["scores"]
        )

    def save_model(self, model: Segmenter) -> None:
        own_format.write(model.state_dict(), _description(model), self.model)
