"""The stamp in each result, which says what it is and of which inputs. See docs/formats.md."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from pano_models.io import images, videos

_HEADER = ["pano-kernels", "1"]  # and the version


def digest(parts: Iterable[bytes]) -> str:
    whole = hashlib.sha256()
    for part in parts:
        whole.update(hashlib.sha256(part).digest())
    return whole.hexdigest()[:16]


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def of_paths(sources: Sequence[Path]) -> str:
    """A digest, so that a result does not give away its machine's folders."""
    return digest(os.fsencode(each.resolve()) for each in sources)


def of_content(sources: Sequence[Path]) -> str:
    return digest(map(file_digest, sources))


class Stamp(NamedTuple):
    kind: str  # one word, such as labels
    paths: str = "-"
    content: str = "-"
    coverage: str = "-"  # of a panorama: see coverage.py

    def __str__(self) -> str:
        return " ".join([*_HEADER, *self])

    @classmethod
    def of(cls, kind: str, sources: Sequence[Path]) -> Self:
        return cls(kind, of_paths(sources), of_content(sources))

    @classmethod
    def parse(cls, comment: str) -> Self | None:
        words = comment.split()
        return cls(*words[2:]) if words[:2] == _HEADER and len(words[2:]) == 4 else None

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None for a file that is missing, or no result of ours."""
        try:
            if videos.is_video(path):
                return cls.parse(videos.comment_in(path))
            with images.opened(path) as file:
                return cls.parse(images.comment_of(file))
        except (OSError, ValueError):
            return None
