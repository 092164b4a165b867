"""A free batch size: the first axis of the inputs, from 1 to a limit that the file states."""

import re
from collections.abc import Mapping

AXIS = "batch"  # its name in the graph
METADATA_KEY = "max_batch"


def limit(metadata: Mapping[str, str]) -> int | None:
    """None for a file whose shapes are all static."""
    text = metadata.get(METADATA_KEY, "")
    return int(text) if text.isdecimal() else None


def side_at(side: object, size: int | None) -> int | None:
    """A side such as 18*batch at that batch size, or None if it depends on anything else."""
    if isinstance(side, int):
        return side
    multiple = re.fullmatch(rf"(?:(\d+)\*)?{AXIS}", str(side))
    return int(multiple[1] or 1) * size if multiple and size else None
