"""Decides which files a command may replace: only its own results, of the same inputs."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pano_models.io import provenance
from pano_models.io.jobs import Job
from pano_models.io.provenance import Stamp
from pano_models.progress import console

Results = Callable[[Job], Iterable[tuple[str, Path]]]  # the kind and place of each


def check_replaceable(kind: str, path: Path) -> Stamp | None:
    """That nothing lies there but an earlier result of that kind, whose stamp this gives."""
    if not path.exists():
        return None
    if (stamp := Stamp.read(path)) is None or stamp.kind != kind:
        raise ValueError(f"{path} exists, and is no earlier result; choose another --out")
    return stamp


def check_png(option: str, path: Path, kind: str) -> str:
    """That a lone image may be written there. Gives its comment."""
    if path.suffix.lower() != ".png":
        raise ValueError(f"{option} must end in .png, got {path}")
    check_replaceable(kind, path)
    return str(Stamp(kind))


def _of_other_inputs(job: Job, results: Results, content: Callable[[], str]) -> Path | None:
    """Inputs stay the same if they are moved. A named one also does if it is edited in place."""
    paths = provenance.of_paths(job.sources) if job.is_named else None
    for kind, path in results(job):
        stamp = check_replaceable(kind, path)
        if stamp and stamp.paths != paths and stamp.content != content():
            return path
    return None


def _placed(job: Job, results: Results) -> Job:
    content = functools.cache(lambda: provenance.of_content(job.sources))
    name, numbers = job.name, itertools.count(2)
    while taken := _of_other_inputs(job, results, content):
        if job.is_named:
            raise ValueError(
                f"{taken} is the result of another input than {job.sources[0]}; choose another "
                "--out, or delete it"
            )
        job = job._replace(name=Path(f"{name}-{next(numbers)}"))
    if job.name != name:
        console.print(f"{name} holds other frames, so these are {job.name}", soft_wrap=True)
    return job


def check_sources_are_spared(jobs: Sequence[Job], paths: Iterable[Path]) -> None:
    sources = {path.resolve() for job in jobs for path in job.sources}
    for path in paths:
        if path.resolve() in sources:
            raise ValueError(f"{path} is an input, and no earlier result; choose another --out")


def place(jobs: Sequence[Job], results: Results) -> list[Job]:
    """The jobs, under names at which they lose nothing. Raises ValueError if there are none."""
    placed = [_placed(job, results) for job in jobs]
    check_sources_are_spared(placed, (path for job in placed for _, path in results(job)))
    return placed


def is_result(kind: str, path: Path) -> bool:
    return (stamp := Stamp.read(path)) is not None and stamp.kind == kind


def remove_stale(kind: str, path: Path) -> None:
    """An earlier result that would no longer match those beside it. Any other file stays."""
    if is_result(kind, path):
        path.unlink()
