"""Imports that only some users need."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def requires_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turns a failed import in the block into one line that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{purpose} needs {error.name}; in the pano-kernels folder, run pip install "
            f"'.[{extra}]'"
        ) from None
