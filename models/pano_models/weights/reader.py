"""Finds a weights file and reads its tensors. Nothing in a file is ever run."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from pano_kernels.extras import requires_extra

State = dict[str, Tensor]

_FOLDER_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_FOLDER_SETTINGS = ("config.json", "preprocessor_config.json")
_HUB_NAME = re.compile(
    r"\w[\w.-]*/\w[\w.-]*(?<!\.pt)(?<!\.pth)(?<!\.bin)(?<!\.tar)(?<!\.ckpt)(?<!\.safetensors)"
)


class Stored(NamedTuple):
    state: State
    metadata: dict[str, str]  # a safetensors file's
    folder: Path

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file beside the weights, as the Hugging Face layout has them; {} if absent."""
        path = self.folder / name
        try:
            settings = json.loads(path.read_bytes()) if path.exists() else None
        except ValueError as error:
            raise ValueError(f"{name} is not valid JSON ({error})") from error
        if not isinstance(settings, dict | None):
            raise ValueError(f"{name} must hold a JSON object")
        return settings or {}


def _download(name: str) -> Path:
    with requires_extra(
        "hub", f"{name} is no file or folder, and fetching it from the Hugging Face hub"
    ):
        from huggingface_hub import snapshot_download
    for weights in _FOLDER_WEIGHTS:
        folder = Path(snapshot_download(name, allow_patterns=[weights, *_FOLDER_SETTINGS]))
        if (folder / weights).exists():
            break
    return folder


def _locate(source: str | os.PathLike[str], from_hub: bool) -> Path:
    path = Path(source)
    # A name under a folder that exists is a mistyped path, and no business of the hub's.
    if from_hub or (
        isinstance(source, str) and _HUB_NAME.fullmatch(source) and not path.parent.exists()
    ):
        path = _download(str(source))
    if path.is_dir():
        for name in _FOLDER_WEIGHTS:
            if (path / name).exists():
                return path / name
        raise FileNotFoundError(f"{source} holds neither {' nor '.join(_FOLDER_WEIGHTS)}")
    return path


class _Unread:
    """Stands in for the scores and settings that training scripts save beside their weights."""

    def __init__(self, *_: object) -> None: ...
    def __setstate__(self, _: object) -> None: ...


_SKIPPED = (
    "argparse.Namespace", "types.SimpleNamespace", "datetime.datetime", "datetime.timedelta",
    "numpy.dtype", "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core")
      for name in ("scalar", "_reconstruct")),
    *(f"pathlib.{inner}{kind}Path" for inner in ("", "_local.") for kind in ("Posix", "Windows")),
)  # fmt: skip
_STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")


def _is_state(content: object) -> bool:
    return isinstance(content, dict) and all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in content.items()
    )


def _read_pickled(path: Path) -> State:
    with (
        path.open("rb") as file,
        torch.serialization.safe_globals([(_Unread, name) for name in _SKIPPED]),
    ):
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged pickle can raise anything.
            needed = re.search(r"GLOBAL (\S+)", str(error))
            raise ValueError(
                f"it holds a pickled {needed[1]}, which would run code; save the state dict alone"
                if needed
                else "it is cut short, or is neither a safetensors file nor a PyTorch checkpoint"
            ) from error
    inner = map(content.get, _STATE_KEYS) if isinstance(content, dict) else ()
    for state in filter(_is_state, (*inner, content)):
        return state
    raise ValueError(f"it holds no state dict, either bare or under {', '.join(_STATE_KEYS)}")


@contextlib.contextmanager
def naming(source: str | os.PathLike[str]) -> Iterator[None]:
    """Puts the source's name before what is wrong with it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {source}: {error}") from error.__cause__


def read(source: str | os.PathLike[str], from_hub: bool = False) -> Stored:
    """Read a file, a Hugging Face folder, or a hub model by its "owner/name"."""
    path = _locate(source, from_hub)
    metadata: dict[str, str] = {}
    with path.open("rb") as file:
        is_safetensors = file.read(10)[8:] == b'{"'
    if is_safetensors:
        try:
            with safetensors.safe_open(path, "pt") as opened:
                state = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
                metadata = opened.metadata() or {}
        except safetensors.SafetensorError as error:
            raise ValueError(f"it is a damaged safetensors file ({error})") from error
    else:
        state = _read_pickled(path)
    state = {
        re.sub(r"^(module\.)+|\b_orig_mod\.(module\.)*", "", key): value
        for key, value in state.items()
    }
    return Stored(state, metadata, path.parent)
