"""An op's shapes and options, from the command line's words."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from pano_models.pipeline.op_bench import catalogue

_PRECISIONS = "float32", "bfloat16", "float16"


class Request(NamedTuple):
    op: str
    shapes: catalogue.Shapes
    options: dict[str, Any]
    precision: str
    channels_last: bool


def _sides(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d{1,9}([xX×,]\d{1,9})*", text):
        raise ValueError
    return tuple(map(int, re.findall(r"\d+", text)))


def _count(text: str) -> int:
    (count,) = _sides(text)
    return count


def _pair(text: str) -> tuple[int, int]:
    sides = _sides(text)
    height, width = 2 * sides if len(sides) == 1 else sides
    return height, width


def _switch(text: str) -> bool:
    return bool(["false", "true"].index(text.lower()))


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError
    return value


_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    **dict.fromkeys(("stride", "padding", "dilation", "size"), (_pair, "a whole number or HxW")),
    **dict.fromkeys(("wrap", "averaged", "align_corners"), (_switch, "true or false")),
    "heads": (_count, "a whole number"),
    "scale": (_finite, "a finite number"),
    "mode": (str, "a word"),
}


def _assignments(
    op: str, flag: str, words: Sequence[str], names: Collection[str]
) -> dict[str, str]:
    found: dict[str, str] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals or name not in names:
            takes = f"NAME=VALUE for {', '.join(names)}" if names else "nothing"
            raise ValueError(f"{op}: {flag} takes {takes}; got {word!r}")
        if found.setdefault(name, text) != text:
            raise ValueError(f"{op}: {name} takes one value, but got {found[name]} and {text}")
    return found


def _shape(op: str, name: str, text: str, layout: str) -> tuple[int, ...]:
    try:
        shape = _sides(text)
    except ValueError:
        shape = ()
    if len(shape) != len(layout.split("x")) or 0 in shape:
        raise ValueError(f"{op}: {name} must be {layout}, each from 1 to 999999999; got {text!r}")
    return shape


def _option(op: str, name: str, text: str) -> Any:
    parser, expected = _PARSERS[name]
    try:
        return parser(text)
    except ValueError:
        raise ValueError(f"{op}: {name} must be {expected}, got {text!r}") from None


def parse(
    op: str,
    shape_words: Sequence[str],
    option_words: Sequence[str],
    precision: str,
    channels_last: bool,
) -> Request:
    """Whether the shapes fit each other is left to the op's own checks."""
    entry = catalogue.find(op)
    if precision not in _PRECISIONS:
        raise ValueError(f"{op}: --precision must be one of {', '.join(_PRECISIONS)}")
    shapes = {
        name: _shape(op, name, text, entry.layouts[name])
        for name, text in _assignments(op, "--shape", shape_words, entry.layouts).items()
    }
    options = {
        name: _option(op, name, text)
        for name, text in _assignments(op, "--set", option_words, entry.options).items()
    }
    if missing := [name for name in entry.required if name not in shapes | options]:
        usage = {name: f"--shape {name}={layout}" for name, layout in entry.layouts.items()}
        wanted = (usage.get(name, f"--set {name}=HxW") for name in missing)
        raise ValueError(f"{op} needs {' '.join(wanted)}")
    shapes = entry.default_shapes(shapes, options) | shapes
    in_order = {name: shapes[name] for name in entry.layouts if name in shapes}
    return Request(op, in_order, options, precision, channels_last)
