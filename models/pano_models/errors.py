"""Errors and warnings that the command words in its own way."""

import re


class OptionError(ValueError):
    """Names options as Python does, such as `per_camera`, where the command says --per-camera."""


class NotOptimizedWarning(UserWarning):
    """A network runs as plain PyTorch, since `optimize` refused it."""


def with_flags(error: BaseException) -> str:
    """The message for a user of the command."""
    if not isinstance(error, OptionError):
        return str(error)
    return re.sub(r"`([a-z_]+)`", lambda name: "--" + name[1].replace("_", "-"), str(error))


def is_out_of_memory(error: BaseException) -> bool:
    """Each library reports that in its own way."""
    return isinstance(error, MemoryError) or bool(
        re.search("out of memory|can't allocate memory", str(error))
    )
