"""Loads the library of our plugins, which registers them with TensorRT."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from pano_kernels.export.onnx.plugins import kernels, nodes
from pano_kernels.export.tensorrt import installation

NAMES = tuple(kernels.KERNELS)
VARIABLE, USUAL_PATH = "PANO_PLUGIN_LIBRARY", "build/libpano_plugins.so"
RTX_REFUSAL = "TensorRT-RTX takes no plugins"


def needed_by(model: onnx.ModelProto) -> list[str]:
    """The plugin of each node that has one."""
    return [node.op_type for node in model.graph.node if node.domain == nodes.DOMAIN]


def named(library: str | os.PathLike[str] | None) -> Path | None:
    given = library or os.environ.get(VARIABLE)
    return Path(given) if given else None


def load(
    trt: Any, library: str | os.PathLike[str] | None, needed: Sequence[str], user: object
) -> None:
    """Raises ValueError unless TensorRT then has the plugins that the file `user` needs."""
    if not needed and library is None:
        return
    if trt.__name__ == installation.RTX:  # Its parser would abort the process.
        raise ValueError(f"{RTX_REFUSAL}; use TensorRT itself, or export {user} without them")
    if path := named(library):
        try:
            ctypes.CDLL(str(path.resolve()), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise ValueError(f"the plugin library {path} does not load: {error}") from None
    registry = trt.get_plugin_registry()
    # TensorRT 10 renamed it.
    find = getattr(registry, "get_creator", None) or registry.get_plugin_creator
    if missing := sorted({name for name in needed if find(name, nodes.VERSION, "") is None}):
        remedy = (
            f"{path} does not register them with this TensorRT; build it again from this release"
            if path
            else f"build {Path(USUAL_PATH).name} as docs/plugins.md shows, and name it in "
            f"${VARIABLE} or with plugins="
        )
        raise ValueError(f"{user} needs the plugins {', '.join(missing)}: {remedy}")
