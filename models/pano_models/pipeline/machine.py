"""The hardware and the libraries that a measurement was made on."""

import importlib.metadata
import itertools
import platform
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import pano_kernels as pk
from pano_kernels.ops._core import native

_LIBRARIES = (
    "numpy", "triton", "torchvision", "onnxruntime", "onnxruntime-gpu", "tensorrt", "tensorrt-rtx",
)  # fmt: skip


def cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", listing.read_text() if listing.exists() else "")
    return name[1] if name else platform.machine()


def installed_versions(packages: Iterable[str]) -> dict[str, str]:
    """Of those that are installed. Of several copies, Python imports the first."""
    return {
        name: each.version
        for name in packages
        for each in itertools.islice(importlib.metadata.distributions(name=name), 1)
    }


def hardware(device: torch.device) -> dict[str, Any]:
    return {
        "cpu": cpu_name(),
        "instruction_set": None if native.load_failure("cpu") else native.instruction_set(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "system": platform.platform(),
    }


def versions() -> dict[str, str | None]:
    return {
        "pano-kernels": pk.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        **installed_versions(_LIBRARIES),
    }
