"""The file that `pano bench --json` writes. docs/formats.md describes it."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from pano_kernels.files import atomic_write
from pano_models.pipeline import machine

_FORMAT, _VERSION = "pano-bench", 1
_MOST_BYTES = 2**20  # A larger file is no report, and is not read.


def _is_report(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        return False
    try:
        report = json.loads(path.read_bytes())
        return (report["format"], report["version"]) == (_FORMAT, _VERSION)
    except (ValueError, TypeError, KeyError, RecursionError):
        return False


def check_destination(path: Path) -> None:
    """Before anything is timed: that a report can be written there, and replaces only a report."""
    if path.exists() and not _is_report(path):
        raise ValueError(f"{path} exists, and is no earlier report; choose another --json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error.strerror}") from None


def write(path: Path, content: dict[str, Any]) -> None:
    """`content` names the device that it was measured on."""
    report = {
        "format": _FORMAT,
        "version": _VERSION,
        "machine": machine.hardware(torch.device(content["device"])),
        "versions": machine.versions(),
        **content,
    }
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps(report, indent=2, allow_nan=False) + "\n", "utf-8")
