"""`pano train` and `pano adapt`."""

from collections.abc import Callable
from typing import Any

from pano_kernels import text_files
from pano_models.cli.options import RunOptions
from pano_models.pipeline import devices
from pano_models.progress import console
from pano_models.training import Machine

_SAME_NAMES = ("data", "weights", "val", "class_map", "steps", "batch_size", "seed", "precision")


def run(
    command: Callable[..., Any], recipe: str, options: RunOptions, flags: dict[str, Any]
) -> None:
    flags = (
        flags
        | {name: getattr(options, name) for name in _SAME_NAMES}
        | {"augment.size": options.size}
    )
    changes = {key: value for key, value in flags.items() if value is not None}
    for assignment in options.assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals or key in ("out", "recipe", "network", "machine"):
            raise ValueError(f"--set takes a recipe's KEY=VALUE, got {assignment!r}")
        if key in ("weights", "model", "data", "val", "target", "class_map") and key in changes:
            raise ValueError(f"--set {assignment} would replace {changes[key]}; give one of them")
        with text_files.naming(f"--set {key}"), text_files.parsing():
            changes[key] = text_files.parse_yaml(value)
    machine = Machine(devices.choose(options.device), options.workers, options.save_every)
    command(options.out, recipe, machine=machine, **changes)
    console.print(f"The model is {options.out / 'model.safetensors'}", soft_wrap=True)
