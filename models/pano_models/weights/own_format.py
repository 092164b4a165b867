"""Our weights file: safetensors, with a description in its metadata. See docs/models.md."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from pano_kernels.files import atomic_write
from pano_models import catalogue
from pano_models.labels import Classes
from pano_models.networks.segmenter import (
    DESCRIPTION_VERSION,
    METADATA_KEY,
    Preprocessing,
    Segmenter,
)
from pano_models.weights.reader import Stored
from pano_models.weights.translation import check_fit, load_strictly

RUN_PREFIX = "run/"  # of what a checkpoint holds beside the weights


def describe(model: Segmenter) -> dict[str, str]:
    """The metadata from which `load` builds the model again."""
    if not isinstance(model, Segmenter):
        raise ValueError(f"save_model takes a pano_models.Segmenter, got {type(model).__name__}")
    try:
        name, options = model.checked_architecture()
    except ValueError as error:
        raise ValueError(f"save_model: {error}") from None
    # Refuse now what could not be opened later, such as a model with a replaced layer.
    try:
        blank = catalogue.skeleton(name, model.classes.output_count, options)
        check_fit(blank, model.state_dict(), name)
    except ValueError as error:
        raise ValueError(
            f"save_model: with {len(model.classes.names)} class names, {error}"
        ) from None
    return model.export_metadata()


def write(state: Mapping[str, Tensor], metadata: dict[str, str], path: Path) -> None:
    # Copies, since safetensors refuses tensors that share memory.
    dense = {
        key: value.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, value in state.items()
    }
    content = safetensors.torch.save(dense, metadata)
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)


def save_model(model: Segmenter, path: str | os.PathLike[str]) -> None:
    """Write one of our models or a registered one, with its classes and preprocessing."""
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    write(model.state_dict(), describe(model), Path(path))


def weights_in(stored: Stored) -> dict[str, Tensor]:
    """Without what a checkpoint holds beside them."""
    return {key: each for key, each in stored.state.items() if not key.startswith(RUN_PREFIX)}


@contextlib.contextmanager
def _reading_description() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"its description is damaged ({error!r})") from error


def parse(metadata: Mapping[str, str]) -> tuple[dict[str, Any], Classes, Preprocessing]:
    """The whole description, and its classes and preprocessing."""
    with _reading_description():
        description = json.loads(metadata[METADATA_KEY])
        if description["version"] != DESCRIPTION_VERSION:
            raise ValueError(
                f"it has format version {description['version']}, and this release reads "
                f"up to {DESCRIPTION_VERSION}; upgrade pano-kernels"
            )
        names, palette, void = (
            description["classes"][key] for key in ("names", "palette", "void_output")
        )
        zero_is_void = description["classes"].get("zero_is_void") is True
        classes = Classes(tuple(names), tuple(map(tuple, palette)), void, zero_is_void)
        mean, std = (tuple(description["preprocessing"][key]) for key in ("mean", "std"))
        return description, classes, Preprocessing(mean, std)


def load(stored: Stored, options: dict[str, Any]) -> Segmenter:
    description, classes, preprocessing = parse(stored.metadata)
    with _reading_description():
        name = description["architecture"]
        if not isinstance(name, str):
            raise TypeError(f"the architecture is {name!r}")
        model = catalogue.build(name, classes.output_count, description["options"] | options)
    load_strictly(model, weights_in(stored), name)
    model.classes, model.preprocessing = classes, preprocessing
    return model
