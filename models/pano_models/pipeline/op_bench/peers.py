"""What a user would run in place of each op, under the op's own names for its arguments."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

import pano_kernels as pk

Arguments = dict[str, Any]


class Peer(NamedTuple):
    name: str
    function: Callable[..., Tensor]
    prepare: Callable[[Arguments], Arguments] = dict  # once, before the clock starts
    hidden_elements: int = 0  # what it allocates inside one operator


def reference(op: Callable[..., Tensor]) -> Peer:
    def run(**arguments: Any) -> Tensor:
        with pk.use_backend("reference"):
            return op(**arguments)

    return Peer("reference", run)


def _torchvision_deform(weight: Tensor, wrap: bool = False, **others: Any) -> Tensor:
    kernel = weight if weight.dim() == 4 else weight[:, :, None, None]
    return importlib.import_module("torchvision.ops").deform_conv2d(weight=kernel, **others)


def deformable(op: Callable[..., Tensor], arguments: Arguments) -> list[Peer]:
    if arguments.get("wrap"):
        return [reference(op)]
    input, offset, weight = (arguments[name].shape for name in ("input", "offset", "weight"))
    samples = math.prod((*input[:2], *weight[2:], *offset[2:]))
    return [reference(op), Peer("torchvision", _torchvision_deform, hidden_elements=samples)]


def position_attention(
    query: Tensor, key: Tensor, value: Tensor, heads: int = 1, scale: float = 1.0
) -> Tensor:
    queries, keys, values = (
        each.flatten(2).unflatten(1, (heads, -1)).mT.contiguous() for each in (query, key, value)
    )
    output = F.scaled_dot_product_attention(queries, keys, values, scale=scale)
    return output.mT.flatten(1, 2).unflatten(2, query.shape[2:])


def channel_attention(x: Tensor) -> Tensor:
    tokens = x.flatten(2)
    return ((-(tokens @ tokens.transpose(1, 2))).softmax(-1) @ tokens).reshape(x.shape)


def fast_attention(query: Tensor, key: Tensor, value: Tensor, averaged: bool = False) -> Tensor:
    queries, keys = (F.normalize(each.flatten(2), dim=1) for each in (query, key))
    context = value.flatten(2) @ keys.transpose(1, 2)
    output = (context / keys.shape[2] if averaged else context) @ queries
    return output.reshape(*value.shape[:2], *query.shape[2:])


def grid_of(coords: Tensor, size_hw: tuple[int, ...]) -> Tensor:
    """From pixels to grid_sample's -1 to 1, without `align_corners`."""
    return (coords + 0.5) * 2 / coords.new_tensor(size_hw[::-1]) - 1


def _with_grid(arguments: Arguments) -> Arguments:
    return arguments | {"coords": grid_of(arguments["coords"], arguments["image"].shape[2:])}


def _grid_sample(
    image: Tensor, coords: Tensor, mode: str = "bilinear", wrap: bool = False
) -> Tensor:
    """In float32, as under autocast: the grid must have the image's type."""
    grid = coords.expand(len(image), -1, -1, -1)
    return F.grid_sample(image.float(), grid, mode, align_corners=False).to(image.dtype)


def remap(arguments: Arguments) -> list[Peer]:
    if arguments.get("wrap"):
        return [reference(pk.remap)]
    return [Peer("grid_sample", _grid_sample, _with_grid)]


_resized = functools.partial(F.interpolate, mode="bilinear")


def upsample_argmax(logits: Tensor, size: tuple[int, int], align_corners: bool = False) -> Tensor:
    return _resized(logits, size, align_corners=align_corners).argmax(1)


def upsample_cross_entropy(logits: Tensor, target: Tensor, align_corners: bool = False) -> Tensor:
    """The loss is in float32, as under autocast: a sum over all pixels overflows float16."""
    resized = _resized(logits, target.shape[1:], align_corners=align_corners)
    return F.cross_entropy(resized.float(), target)
