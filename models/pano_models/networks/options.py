"""A user's network's options: the keywords of its class or factory, as JSON holds them."""

import inspect
import json
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_Parameter = inspect.Parameter
_VARIADIC = _Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD
# What a value may be, by its parameter's annotation, which may be a string.
_TYPES = {"bool": (bool,), "int": (int,), "float": (int, float), "str": (str,)}


class NotJson:
    """Stands in for an argument that no file can hold."""

    def __init__(self, value: object) -> None:
        self.kind = type(value).__name__

    def __repr__(self) -> str:
        return f"<{self.kind}>"


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


def _has_text_keys(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _has_text_keys(each) for key, each in value.items())
    return not isinstance(value, list | tuple) or all(map(_has_text_keys, value))


def snapshot(value: Any) -> Any:
    """A copy as a file would give it back, or a `NotJson`."""
    if isinstance(value, NotJson):
        return value
    try:
        copy = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return NotJson(value)
    return copy if _has_text_keys(value) else NotJson(value)


def _fits(value: Any, annotation: Any) -> bool:
    if typing.get_origin(annotation) is typing.Literal:
        return value in typing.get_args(annotation)
    name = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    return name not in _TYPES or type(value) in _TYPES[name]


class Signature:
    """The number of classes goes to `num_classes`, or else to the first parameter."""

    def __init__(self, name: str, builder: Callable[..., Any]) -> None:
        is_class = isinstance(builder, type)
        function = builder.__init__ if is_class else builder
        parameters = list(inspect.signature(function).parameters.values())[is_class:]
        named = {each.name: each for each in parameters if each.kind not in _VARIADIC}
        if not parameters or any(each.kind is each.POSITIONAL_ONLY for each in parameters):
            raise ValueError(f"{name} must take num_classes, and its options by keyword")
        self._name, self._whole = name, inspect.Signature(parameters)
        first = next(iter(named), "num_classes")
        self._count = "num_classes" if "num_classes" in named else first
        self._options = {key: each for key, each in named.items() if key != self._count}
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)

    @property
    def text_options(self) -> list[str]:
        return [
            key
            for key, each in self._options.items()
            if isinstance(each.default, str) or each.annotation in (str, "str")
        ]

    def checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """As they are stored: with the defaults, so that a later change of one spoils no file."""
        defaults = {key: snapshot(each.default) for key, each in self._options.items()}
        options = {key: each for key, each in defaults.items() if not isinstance(each, NotJson)}
        for key, value in given.items():
            parameter, options[key] = self._options.get(key), snapshot(value)
            if key == self._count or not (parameter or self._takes_any):
                fault = f"it takes {', '.join(self._options) or 'no options'}"
            elif isinstance(options[key], NotJson):
                fault = (
                    "an option is a finite number, text, a bool, None, or a list or dict of them"
                )
            elif (
                parameter
                and options[key] != defaults[key]
                and not _fits(value, parameter.annotation)
            ):
                fault = f"it takes {parameter}"
            else:
                continue
            raise ValueError(f"{self._name} cannot take {key}={value!r}; {fault}")
        for key, parameter in self._options.items():
            if parameter.default is parameter.empty and key not in options:
                raise ValueError(f"{self._name} needs the option {key}")
        return options

    def keywords(self, num_classes: int, options: Mapping[str, Any]) -> dict[str, Any]:
        """The call's. JSON has no tuples, so they come back by the default or the annotation."""
        found = {key: snapshot(value) for key, value in options.items()}
        for key in found.keys() & self._options.keys():
            default, annotation = self._options[key].default, self._options[key].annotation
            if found[key] == snapshot(default):
                found[key] = default
            elif isinstance(default, tuple) or "tuple" in str(annotation).lower():
                found[key] = _as_tuples(found[key])
        return {self._count: num_classes, **found}

    def options_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The checked options of a call that has been made."""
        given: dict[str, Any] = {}
        for key, value in self._whole.bind(*args, **kwargs).arguments.items():
            kind = self._whole.parameters[key].kind
            if kind is not _Parameter.VAR_POSITIONAL:
                given |= value if kind is _Parameter.VAR_KEYWORD else {key: value}
            elif len(value) > (self._count not in self._whole.parameters):
                raise ValueError(f"{self._name} must be given its options by keyword")
        given.pop(self._count, None)
        return self.checked(given)
