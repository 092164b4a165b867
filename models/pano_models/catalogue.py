"""The networks by name."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from pano_models.networks import mit
from pano_models.networks.danet import DANet
from pano_models.networks.enet import ENet
from pano_models.networks.erfnet import ERFNet
from pano_models.networks.fanet import FANet
from pano_models.networks.nano import Nano
from pano_models.networks.segformer import SegFormer
from pano_models.networks.segmenter import Segmenter
from pano_models.networks.trans4pass import Trans4PASS
from pano_models.weights import encoders


class _Entry(NamedTuple):
    build: Callable[..., Segmenter]
    options: dict[str, tuple[Any, ...]]  # the values allowed, the default first


_AUX = {"aux": (True, False)}
_ENTRIES = {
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
    return list(_ENTRIES)


def build(name: str, num_classes: int, options: dict[str, Any]) -> Segmenter:
    """A network with random weights. This never downloads, whatever a file's `options` say."""
    if name not in _ENTRIES:
        raise ValueError(f"there is no model {name!r}; choose from {', '.join(_ENTRIES)}")
    entry = _ENTRIES[name]
    for option, value in options.items():
        if value not in entry.options.get(option, ()):
            raise ValueError(
                f"{name} cannot take {option}={value!r}; it takes {entry.options or 'no options'}"
            )
    options = {option: values[0] for option, values in entry.options.items()} | options
    model = entry.build(num_classes, **options)
    model.architecture = name, options
    return model


def class_axes(name: str, options: dict[str, Any]) -> dict[str, int]:
    """The classifiers' tensors, each with the axis that runs over the classes."""
    with torch.device("meta"):
        one, two = (build(name, count, options).state_dict() for count in (1, 2))
    return {
        key: axis
        for key, value in one.items()
        for axis in range(value.dim())
        if value.shape[axis] != two[key].shape[axis]
    }


def create_model(
    name: str,
    num_classes: int = 19,
    *,
    pretrained_encoder: bool | str | os.PathLike[str] = False,
    **options: Any,
) -> Segmenter:
    """Build a network of `list_models()` with random weights.

    Args:
        pretrained_encoder: start the encoder from ImageNet weights. True downloads the usual ones
            from the Hugging Face hub; or give another hub name, a folder or a file.
        options: `depth` (danet: 50, 101; fanet: 34, 18), `stride` (danet: 16, 8), `width`
            (nano: 32, 4), `aux` (danet, fanet, erfnet: whether it has the auxiliary head) and
            `averaged` (fanet: whether its attention suits every size; choose it for a new model).
    """
    model = build(name, num_classes, options)
    if pretrained_encoder is not False:
        encoders.load_encoder(model, None if pretrained_encoder is True else pretrained_encoder)
    return model
