"""Turns JSON, YAML, OpenCV's XML and ROS's INI into dicts and lists, and reads their numbers."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import numpy.typing as npt

from pano_kernels import text_files
from pano_kernels.text_files import unique

_MAX_NUMBERS = 32


def _from_xml(element: ElementTree.Element) -> Any:
    if not len(element):
        return (element.text or "").strip().strip('"')
    if element[0].tag == "_":
        return [_from_xml(child) for child in element]
    return unique((child.tag, _from_xml(child)) for child in element)


def _from_ini(text: str) -> dict[str, Any]:
    """A line of words names the numbers on the lines below it."""
    pairs: list[tuple[str, Any]] = []
    for line in filter(None, (re.split("[#;]", each)[0].strip() for each in text.splitlines())):
        if line.startswith("["):
            pairs += (
                [] if line in ("[image]", "[externals]") else [("camera_name", line.strip("[]"))]
            )
        elif line[0].isalpha() or not pairs or not isinstance(pairs[-1][1], list):
            pairs.append((line, []))
        else:
            pairs[-1][1].append(line)
    return unique(pairs)


def _parse(text: str) -> Any:
    start = text.lstrip()[:1]
    if start == "<":
        return _from_xml(ElementTree.fromstring(text.lstrip()))
    if "[image]" in map(str.strip, text.splitlines()):
        return _from_ini(text)
    if start in ("{", "["):
        return json.loads(text, object_pairs_hook=unique)
    # OpenCV's first line is not YAML.
    return text_files.parse_yaml(re.sub(r"^%YAML[^\r\n]*", "", text, count=1, flags=re.M))


def read(path: Path) -> Any:
    return text_files.read(path, _parse)


def get(mapping: Any, key: str) -> Any:
    if not isinstance(mapping, dict) or mapping.get(key) is None:
        raise ValueError(f"{key} is missing")
    return mapping[key]


def _tokens(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, list) and depth < 3:
        for each in value:
            yield from _tokens(each, depth + 1)
    else:
        yield from value.split() if isinstance(value, str) else [value]


def numbers(mapping: Any, key: str, *shape: int) -> npt.NDArray[np.float64]:
    """A list, rows, text with spaces or a matrix with `data`, in that shape or else flat."""
    value, found = get(mapping, key), []
    for token in _tokens(value.get("data") if isinstance(value, dict) else value):
        try:
            number = math.nan if isinstance(token, bool) else float(token)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            shown = (
                repr(token)[:40]
                if isinstance(token, str | int | float | None)
                else "a nested value"
            )
            raise ValueError(f"{key} must hold numbers, but has {shown}")
        found.append(number)
        if len(found) > _MAX_NUMBERS:
            raise ValueError(f"{key} has more than {_MAX_NUMBERS} numbers")
    if isinstance(value, dict) and "rows" in value and "cols" in value:
        # A comma for a decimal point would otherwise pass for more coefficients.
        stated = integer(value, "rows") * integer(value, "cols")
        if stated != len(found):
            raise ValueError(f"{key} should have {stated} numbers, but has {len(found)}")
    if shape and len(found) != math.prod(shape):
        raise ValueError(f"{key} needs {math.prod(shape)} numbers, but has {len(found)}")
    return np.array(found).reshape(shape or -1)


def integer(mapping: Any, key: str, index: int = 0, count: int = 1) -> int:
    """The integer at `key`, or one of `count` there."""
    value = numbers(mapping, key, count)[index]
    if value != int(value):
        raise ValueError(f"{key} must be an integer, got {value}")
    return int(value)


def width_and_height(mapping: Any, key: str) -> dict[str, int]:
    return {"width": integer(mapping, key, 0, 2), "height": integer(mapping, key, 1, 2)}
