"""Our weights file: safetensors, with a description in its metadata. See docs/models.md."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch

from pano_kernels.files import replacing
from pano_models import catalogue
from pano_models.labels import Classes
from pano_models.networks.segmenter import Preprocessing, Segmenter
from pano_models.weights.reading import Stored
from pano_models.weights.translation import load_strictly

METADATA_KEY = "pano_kernels"
VERSION = 1


def save_model(model: Segmenter, path: str | os.PathLike[str]) -> None:
    """Write a model of `create_model` or `load_model`, with its classes and preprocessing."""
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if (architecture := getattr(model, "architecture", None)) is None:
        raise ValueError(
            f"save_model: {type(model).__name__} did not come from create_model or load_model"
        )
    name, options = architecture
    state = {key: value.cpu().contiguous() for key, value in model.state_dict().items()}
    # Refuse now what could not be opened later, such as a model with a replaced layer.
    try:
        load_strictly(catalogue.build(name, model.classes.output_count, options), state, name)
    except ValueError as error:
        raise ValueError(
            f"save_model: with {len(model.classes.names)} class names, {error}"
        ) from None
    description = {
        "version": VERSION,
        "architecture": name,
        "options": options,
        "classes": dataclasses.asdict(model.classes),
        "preprocessing": dataclasses.asdict(model.preprocessing),
    }
    content = safetensors.torch.save(state, {METADATA_KEY: json.dumps(description)})
    with replacing(Path(path)) as temporary:
        temporary.write_bytes(content)


def load(stored: Stored, options: dict[str, Any]) -> Segmenter:
    try:
        description = json.loads(stored.metadata[METADATA_KEY])
        if description["version"] != VERSION:
            raise ValueError(
                f"it has format version {description['version']}, and this release reads "
                f"up to {VERSION}; upgrade pano-kernels"
            )
        names, palette, void = (
            description["classes"][key] for key in ("names", "palette", "void_output")
        )
        classes = Classes(tuple(names), tuple(map(tuple, palette)), void)
        mean, std = (tuple(description["preprocessing"][key]) for key in ("mean", "std"))
        name, preprocessing = description["architecture"], Preprocessing(mean, std)
        model = catalogue.build(name, classes.output_count, description["options"] | options)
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"its description is damaged ({error!r})") from error
    load_strictly(model, stored.state, name)
    model.classes, model.preprocessing = classes, preprocessing
    return model
