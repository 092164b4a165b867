"""Parsing of user-written configuration files, with errors that give the location."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

MAX_BYTES = 16 * 2**20
MAX_YAML_BYTES = 2 * 2**20  # Its parser reads about 100 kB a second.
_MAX_ALIASES = 32


@contextlib.contextmanager
def naming(location: str) -> Iterator[None]:
    """Prefixes the message of a ValueError with its location."""
    try:
        yield
    except ValueError as error:
        error.args = (f"{location}: {error.args[0]}", *error.args[1:])
        raise


def unique(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if str(key) in result:
            raise ValueError(f"{key!r} is given twice")
        result[str(key)] = value
    return result


class _Loader(yaml.BaseLoader):
    """Keeps values as text and ignores tags, so `1e-5` and `!!opencv-matrix` are no trouble."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return unique((key.value, self.construct_object(value, deep)) for key, value in node.value)

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null") else node.value

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # A few aliases can stand for gigabytes.
            self.aliases = getattr(self, "aliases", 0) + 1
            if self.aliases > _MAX_ALIASES:
                raise ValueError(f"it has more than {_MAX_ALIASES} YAML aliases")
        return super().compose_node(parent, index)


def parse_yaml(text: str) -> Any:
    """The first document, as dicts, lists, text and None."""
    if len(text) > MAX_YAML_BYTES:
        raise ValueError(f"it is YAML, and larger than {MAX_YAML_BYTES >> 20} MB")
    return next(yaml.load_all(text, _Loader), None)


@contextlib.contextmanager
def parsing() -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as that") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except (yaml.YAMLError, ElementTree.ParseError, json.JSONDecodeError) as error:
        raise ValueError(f"it cannot be parsed: {' '.join(str(error).split())}") from None


def read(path: Path, parse: Callable[[str], Any] = parse_yaml) -> Any:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB")
    with parsing():
        return parse(data.decode("utf-8-sig"))
