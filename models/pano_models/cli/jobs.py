"""Finds the pictures to segment, and gives each a place for its results that harms nothing."""

import collections
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pano_models import pictures


class Job(NamedTuple):
    picture: Path
    labels: Path
    overlay: Path


def _raise(error: OSError) -> None:
    raise error


def _pictures_in(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    seen = set(skipped)
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        real = Path(parent).resolve()
        if real in seen and Path(parent) != folder:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(files):
            if name.lower().endswith(pictures.SUFFIXES) and not name.startswith("."):
                yield Path(parent, name)


def plan(inputs: Sequence[Path], out: Path) -> list[Job]:
    """Results keep the pictures' folders, below the one that all inputs share."""
    roots = [Path(os.path.abspath(each)) for each in inputs]
    results = {(out / name).resolve() for name in ("labels", "overlays")}
    found = list(
        dict.fromkeys(
            path
            for root in roots
            for path in (_pictures_in(root, results) if root.is_dir() else [root])
        )
    )
    if not found:
        raise ValueError(f"there are no pictures in {', '.join(map(str, inputs))}")
    base = os.path.commonpath([root if root.is_dir() else root.parent for root in roots])

    names = [path.relative_to(base).with_suffix(".png") for path in found]
    counts = collections.Counter(str(name).casefold() for name in names)
    jobs: dict[Path, Job] = {}
    for path, name in zip(found, names):
        if counts[str(name).casefold()] > 1:  # a.jpg beside a.png
            name = name.with_name(f"{path.name}.png")
        if name in jobs:
            raise ValueError(
                f"{path} and {jobs[name].picture} would share the result {name}; rename one"
            )
        jobs[name] = Job(path, out / "labels" / name, out / "overlays" / name)

    sources = {path.resolve() for path in found}
    for target in (each for job in jobs.values() for each in job[1:] if each.exists()):
        if target.resolve() in sources or not pictures.was_written_by_us(target):
            raise ValueError(f"{target} exists, and is no earlier result; choose another --out")
    return list(jobs.values())
