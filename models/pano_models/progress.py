"""Progress bars, on standard error, from the first process only."""

import os
import sys
from collections.abc import Iterable

from rich import progress
from rich.console import Console

console = Console(
    stderr=True, quiet=os.environ.get("RANK", "0") != "0", markup=False, highlight=False
)


def bar(*, transient: bool = False) -> progress.Progress:
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        *progress.Progress.get_default_columns()[1:],
    )
    return progress.Progress(
        *columns,
        console=console,
        transient=transient,
        disable=transient and not console.is_terminal,
    )


def track[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """A bar that leaves no trace."""
    with bar(transient=True) as shown:
        yield from shown.track(items, total, description=description)


def warn(message: str) -> None:
    """One line, which stays above any bar."""
    print(f"pano: {message}", file=sys.stderr)
