"""A dynamic batch size: the first axis of the inputs, from 1 to a limit that the file states."""

import re
from collections.abc import Mapping

AXIS = "batch"  # its name in the graph
METADATA_KEY = "max_batch"


def limit(metadata: Mapping[str, str]) -> int | None:
    """None for a file whose shapes are all static."""
    text = metadata.get(METADATA_KEY, "")
    return int(text) if text.isdecimal() else None


def dim_at(dim: object, size: int | None) -> int | None:
    """A dimension such as 18*batch at that batch size, or None if it depends on anything else."""
    if isinstance(dim, int):
        return dim
    multiple = re.fullmatch(rf"(?:(\d+)\*)?{AXIS}", str(dim))
    return int(multiple[1] or 1) * size if multiple and size else None
