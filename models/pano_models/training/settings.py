"""What a recipe can say. docs/training.md explains each key."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from pano_kernels import text_files
from pano_models import catalogue
from pano_models.sizes import check_size, parse_size

Share = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[
    tuple[PositiveInt, PositiveInt],
    BeforeValidator(lambda value: parse_size("a size", value) if isinstance(value, str) else value),
    AfterValidator(lambda value: check_size("a size", value)),
]
Folders = Annotated[
    tuple[str, ...],
    BeforeValidator(
        lambda value: [
            str(each) for each in ([value] if isinstance(value, str | Path) else value or ())
        ]
    ),
]
Location = Annotated[
    str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)
]


_BOOLS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _typed(value: Any) -> Any:
    """A recipe's scalars arrive as text. Numbers and bools are told by their look."""
    if isinstance(value, dict):
        return {key: _typed(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError):
        return json.loads(value, parse_constant=str)
    return _BOOLS.get(value.lower(), value)


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Augment(Settings):
    """A name alone is the probability that an image gets it."""

    size: Size | None = None  # by default the first image's
    resize: Size | None = None  # the whole image's size before `scale`
    scale: tuple[PositiveFloat, PositiveFloat] | None = (
        None  # with a crop; without, the image is fitted
    )
    flip: Share = 0
    shift: NonNegativeInt = 0
    blur: Share = 0
    blur_radius: PositiveFloat = 1
    noise: Share = 0
    noise_level: PositiveFloat = 5
    gamma: Share = 0
    skew: Share = 0
    skew_deg: tuple[float, float] = (20, 50)
    panoramic: Share = 0
    fov_deg: PositiveFloat = 60

    @property
    def whole_size(self) -> tuple[int, int] | None:
        """The size at which the model sees a whole image, if not its own."""
        return self.resize or (None if self.scale else self.size)


class Optimiser(Settings):
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: NonNegativeFloat = 1e-3
    head_factor: PositiveFloat = 1
    momentum: Share = 0.9
    weight_decay: NonNegativeFloat = 1e-4
    schedule: Literal["poly", "plateau", "constant"] = "poly"
    stop_at: Annotated[float, Field(gt=0, le=1)] = 1  # where along the poly curve the steps end
    warm_up: Share = 0
    patience: NonNegativeInt = 2


class Loss(Settings):
    name: Literal["cross_entropy", "hard_pixels", "focal"] = "cross_entropy"
    class_weights: Literal["data"] | tuple[NonNegativeFloat, ...] | None = None
    weight_offset: Annotated[float, Field(gt=1)] = 1.1
    main: NonNegativeFloat = 1
    aux: NonNegativeFloat = 0.4


class Recipe(Settings):
    weights: Location | None = None
    data: Folders = ()
    split: str = "train"
    classes: str | tuple[str, ...] | None = None
    class_map: Location | None = None
    val: Folders = ()
    val_split: str = "val"
    val_size: Size | None = None
    steps: PositiveInt | None = None
    batch_size: PositiveInt = 8
    seed: NonNegativeInt = 0
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    augment: Augment = Augment()


class TrainRecipe(Recipe):
    model: str | None = None
    model_options: dict[str, Any] = Field(default_factory=dict)
    pretrained: Annotated[bool | Location, Field(union_mode="left_to_right")] = False
    epochs: PositiveFloat | None = None  # counts only without `steps`
    val_every: PositiveInt | None = None
    optimiser: Optimiser = Optimiser()
    loss: Loss = Loss()

    @pydantic.field_validator("model_options")
    @classmethod
    def _with_types(cls, options: dict[str, Any], info: pydantic.ValidationInfo) -> dict[str, Any]:
        name = info.data.get("model")
        texts = catalogue.text_options(name) if name and options else ()
        return {key: each if key in texts else _typed(each) for key, each in options.items()}


def shipped() -> list[str]:
    return sorted(
        each.name.removesuffix(".yaml")
        for each in (resources.files("pano_models") / "recipes").iterdir()
    )


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merged(merged[key], value) if both else value
    return merged


def _read(name: str, seen: Sequence[Path] = ()) -> dict[str, Any]:
    """A shipped recipe or a file, over the one that it `extends`."""
    if name in shipped():
        path = Path(str(resources.files("pano_models") / "recipes" / f"{name}.yaml"))
    elif not (path := (seen[-1].parent / name if seen else Path(name)).resolve()).is_file():
        raise ValueError(f"{name} is no file, nor one of the recipes {', '.join(shipped())}")
    with text_files.naming(name):
        if path in seen:
            raise ValueError("it extends itself")
        if not isinstance(document := text_files.read(path) or {}, dict):
            raise ValueError("a recipe must map keys to values")
        base = document.pop("extends", None)
        return _merged(_read(str(base), [*seen, path]), document) if base else document


def require(purpose: str, given: Mapping[str, Any]) -> None:
    if lacking := [flags for flags, value in given.items() if not value]:
        raise ValueError(f"{purpose} needs {' and '.join(lacking)}, here or in the recipe")


def validated[R: Recipe](kind: type[R], values: Any) -> R:
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        faults = (
            f"{'.'.join(map(str, each['loc']))}: "
            + ("there is no such setting" if each["type"] == "extra_forbidden" else each["msg"])
            for each in error.errors()
        )
        raise ValueError("; ".join(faults)) from None


def load[R: Recipe](kind: type[R], recipe: str | Path, changes: Mapping[str, Any]) -> R:
    """`changes` may have dotted keys, such as optimiser.lr."""
    values = _read(str(recipe))
    for key, value in changes.items():
        *parents, last = key.split(".")
        change = {last: value}
        for parent in reversed(parents):
            change = {parent: change}
        values = _merged(values, change)
    return validated(kind, values)
