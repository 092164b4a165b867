"""The networks by name: ours, and those that users register."""

import contextlib
import re
import warnings
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple, cast, overload

import torch

from pano_models.errors import is_out_of_memory
from pano_models.labels import check_count
from pano_models.networks import mit, registry
from pano_models.networks.danet import DANet
from pano_models.networks.enet import ENet
from pano_models.networks.erfnet import ERFNet
from pano_models.networks.fanet import FANet
from pano_models.networks.nano import Nano
from pano_models.networks.options import Signature
from pano_models.networks.segformer import SegFormer
from pano_models.networks.segmenter import Segmenter
from pano_models.networks.trans4pass import Trans4PASS


class _Entry(NamedTuple):
    build: Callable[..., Segmenter]
    options: dict[str, tuple[Any, ...]]  # the values allowed, the default first


_AUX = {"aux": (True, False)}
_BUILT_IN = {
    "trans4pass_tiny": _Entry(partial(Trans4PASS, mit.SIZES["b1"], False), {}),
    "trans4pass_small": _Entry(partial(Trans4PASS, mit.SIZES["b2"], False), {}),
    "trans4pass_plus_tiny": _Entry(partial(Trans4PASS, mit.SIZES["b1"], True), {}),
    "trans4pass_plus_small": _Entry(partial(Trans4PASS, mit.SIZES["b2"], True), {}),
    "danet": _Entry(DANet, {"depth": (50, 101), "stride": (16, 8), **_AUX}),
    "fanet": _Entry(FANet, {"depth": (34, 18), "averaged": (False, True), **_AUX}),
    "erfnet": _Entry(ERFNet, _AUX),
    "enet": _Entry(ENet, {}),
    "nano": _Entry(Nano, {"width": (32, 4)}),
    **{
        f"segformer_{name}": _Entry(partial(SegFormer, size), {})
        for name, size in mit.SIZES.items()
    },
}


def list_models() -> list[str]:
    """Ours, then those that are registered or installed."""
    others = registry.names()
    for name in _BUILT_IN.keys() & others:
        warnings.warn(f"a plugin's {name!r} is ignored, since that name is built in", stacklevel=2)
    return list(dict.fromkeys([*_BUILT_IN, *others]))


def is_built_in(model: Segmenter) -> bool:
    return (architecture := model.architecture) is not None and architecture[0] in _BUILT_IN


def text_options(name: str) -> list[str]:
    """Those of a network's options that stay text when they look like a number."""
    builder = None if name in _BUILT_IN else registry.find(name)
    return Signature(name, builder).text_options if builder else []


def _noting_architecture(name: str, factory: registry.Builder) -> registry.Builder:
    """So that a model can be saved when its factory is called directly."""

    @wraps(factory)
    def noting(*args: Any, **kwargs: Any) -> Any:
        model = factory(*args, **kwargs)
        if isinstance(model, Segmenter):
            with contextlib.suppress(ValueError):  # It runs all the same.
                model.architecture = name, Signature(name, factory).options_of(args, kwargs)
        return model

    return noting


def _register[B: registry.Builder](name: str | None, builder: B) -> B:
    is_class = isinstance(builder, type)
    if not callable(builder) or (is_class and not issubclass(cast(type, builder), Segmenter)):
        raise TypeError(
            "register_model takes a subclass of pano_models.Segmenter, or a function that returns "
            f"one; got {builder!r}"
        )
    name = getattr(builder, "__name__", "") if name is None else name
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f"register_model: a name has letters, digits, _, . and -; got {name!r}")
    if name in _BUILT_IN:
        raise ValueError(f"register_model: {name!r} already names a built-in model; choose another")
    registry.add(name, builder)
    return builder if is_class else cast(B, _noting_architecture(name, builder))


@overload
def register_model[B: registry.Builder](name: B) -> B: ...
@overload
def register_model[B: registry.Builder](name: str | None = None) -> Callable[[B], B]: ...
def register_model(name: Any = None) -> Any:
    """Decorate a `Segmenter` subclass or a factory, so that every function and command takes it.

    It is called with `num_classes` and keyword options, which must suit JSON, since a weights file
    stores them beside the name. Without a name, it gets its own `__name__`.
    """
    if name is None or isinstance(name, str):
        return partial(_register, name)
    if isinstance(name, Segmenter):
        raise TypeError(f"register_model takes the class {type(name).__name__}, not an instance")
    return _register(None, name)


def _build_registered(name: str, num_classes: int, options: dict[str, Any]) -> Segmenter:
    if (builder := registry.find(name)) is None:
        raise ValueError(
            f"there is no model {name!r}; choose from {', '.join(list_models())}. For a network of "
            f"your own, {registry.ADVICE}"
        )
    check_count(num_classes)
    signature = Signature(name, builder)
    options = signature.checked(options)
    try:
        model = builder(**signature.keywords(num_classes, options))
    except Exception as error:  # Options from a file may make it raise anything.
        if is_out_of_memory(error):
            raise
        raise ValueError(f"{name} cannot be built with {options}: {error!r}") from error
    if not isinstance(model, Segmenter):
        raise ValueError(f"{name} must give a pano_models.Segmenter, not {type(model).__name__}")
    if (outputs := model.classes.output_count) != num_classes:
        raise ValueError(f"{name} was asked for {num_classes} classes, and has {outputs}")
    model.architecture = name, options
    return model


def build(name: str, num_classes: int, options: dict[str, Any]) -> Segmenter:
    """A network with random weights. Ours never download, whatever a file's `options` say."""
    if name not in _BUILT_IN:
        return _build_registered(name, num_classes, options)
    entry = _BUILT_IN[name]
    for option, value in options.items():
        if value not in entry.options.get(option, ()):
            raise ValueError(
                f"{name} cannot take {option}={value!r}; it takes {entry.options or 'no options'}"
            )
    options = {option: values[0] for option, values in entry.options.items()} | options
    model = entry.build(num_classes, **options)
    model.architecture = name, options
    return model


def skeleton(name: str, num_classes: int, options: dict[str, Any]) -> Segmenter:
    """A network for its tensors' names and shapes. It draws none of the caller's random numbers."""
    with torch.random.fork_rng(devices=[]):
        if name not in _BUILT_IN:
            registry.find(name)  # What a plugin makes on import must not land on the meta device.
        with contextlib.suppress(ValueError), torch.device("meta"):
            return build(name, num_classes, options)
        with torch.device("cpu"):  # Some constructors read their tensors' values.
            return build(name, num_classes, options)


def class_axes(name: str, options: dict[str, Any]) -> dict[str, int]:
    """The classifiers' tensors: those with one axis that has a place for each class."""
    two, three = (skeleton(name, count, options).state_dict() for count in (2, 3))
    axes = {}
    for key in two.keys() & three.keys():
        sizes = list(zip(two[key].shape, three[key].shape))
        if [each for each in sizes if each[0] != each[1]] == [(2, 3)]:
            axes[key] = sizes.index((2, 3))
    return axes
