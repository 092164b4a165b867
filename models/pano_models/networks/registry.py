"""Users' networks by name. Only a decorator or an installed package adds one, never a file."""

import importlib.metadata
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Any

from pano_models.networks.options import Signature

GROUP = "pano_models.networks"
ADVICE = (
    "import the module that registers it with @pano_models.register_model, or install a package "
    f"that has it as an entry point in the group {GROUP}"
)

Builder = Callable[..., Any]  # a Segmenter subclass, or a factory
Architecture = tuple[str, dict[str, Any]]  # a name and options

_BUILDERS: dict[str, Builder] = {}


def _origin(builder: Builder) -> str:
    """As an entry point names it. It stays the same when a notebook runs a definition again."""
    return f"{builder.__module__}:{getattr(builder, '__qualname__', repr(builder))}"


def _entry_points(**selection: Any) -> list[EntryPoint]:
    return list(importlib.metadata.entry_points(group=GROUP, **selection))


def _offers(point: EntryPoint, builder: Builder) -> bool:
    """Judged without importing it. A package may re-export a network, or be run as a script."""
    module = builder.__module__
    if module == "__main__":
        script = Path(getattr(sys.modules[module], "__file__", ""))
        return script.stem == point.module.rpartition(".")[2]
    return point.module.partition(".")[0] == module.partition(".")[0]


def add(name: str, builder: Builder) -> None:
    Signature(name, builder)
    holders = [each.value for each in _entry_points(name=name) if not _offers(each, builder)]
    if name in _BUILDERS and _origin(_BUILDERS[name]) != _origin(builder):
        holders.append(_origin(_BUILDERS[name]))
    if holders:
        raise ValueError(f"register_model: {name!r} already names {holders[0]}; choose another")
    _BUILDERS[name] = builder


def names() -> list[str]:
    """No plugin is imported for this."""
    return sorted({*_BUILDERS, *(each.name for each in _entry_points())})


def find(name: str) -> Builder | None:
    """Imports the one plugin that has this name, if need be."""
    if name in _BUILDERS:
        return _BUILDERS[name]
    points = {each.value: each for each in _entry_points(name=name)}
    if len(points) > 1:
        raise ValueError(f"{' and '.join(sorted(points))} both claim {name!r}; uninstall one")
    for point in points.values():
        try:
            loaded = point.load()
        except Exception as error:  # It is a stranger's code.
            raise ValueError(
                f"the plugin {point.value}, which offers {name!r}, failed to load: {error!r}"
            ) from error
        if name not in _BUILDERS and not callable(loaded):
            raise ValueError(f"the plugin {point.value} is no class or factory, nor adds {name!r}")
        return _BUILDERS.setdefault(name, loaded)
    return None


def _name_of(kind: type) -> str | None:
    for name, builder in _BUILDERS.items():
        if _origin(builder) == _origin(kind):
            return name
    for point in _entry_points():
        # Not `point.module`, which raises for a stranger's malformed entry.
        module, _, name = map(str.strip, point.value.partition(":"))
        if getattr(sys.modules.get(module), name, None) is kind:
            return point.name
    return None


def architecture_of(kind: type, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Architecture:
    """What builds an instance again that was constructed so. Raises ValueError if nothing can."""
    if (name := _name_of(kind)) is None:
        raise ValueError(
            f"{kind.__name__} did not come from create_model or load_model, and is not "
            "registered; decorate its class or factory with @pano_models.register_model"
        )
    return name, Signature(name, kind).options_of(args, kwargs)
