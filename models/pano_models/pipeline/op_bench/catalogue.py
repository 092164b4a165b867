"""The ops that `pano bench --op` times: what each takes, and what it is timed beside."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

import pano_kernels as pk
from pano_models.errors import OptionError
from pano_models.pipeline.op_bench import peers
from pano_models.pipeline.op_bench.peers import Arguments, Peer

Shapes = dict[str, tuple[int, ...]]


class Entry(NamedTuple):
    function: Callable[..., Tensor]
    layouts: dict[str, str]  # of each tensor
    options: tuple[str, ...]
    required: tuple[str, ...]  # tensors and options
    peers: Callable[[Arguments], list[Peer]]
    default_shapes: Callable[[Shapes, dict[str, Any]], Shapes] = lambda shapes, options: {}


def _conv_offset(shapes: Shapes, options: dict[str, Any]) -> Shapes:
    """Of one offset group. The op itself refuses a window that does not fit."""
    (batch, _, *size), (_, _, *kernel) = shapes["input"], shapes["weight"]
    window = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1)} | options
    axes = zip(size, kernel, window["stride"], window["padding"], window["dilation"])
    out_size = (
        max(0, side + 2 * padding - dilation * (taps - 1) - 1) // max(1, stride) + 1
        for side, taps, stride, padding, dilation in axes
    )
    return {"offset": (batch, 2 * kernel[0] * kernel[1], *out_size)}


def _mlp_offset(shapes: Shapes, options: dict[str, Any]) -> Shapes:
    batch, channels, *size = shapes["input"]
    return {"offset": (batch, 2 * channels, *size)}


def _key_and_value(shapes: Shapes, options: dict[str, Any]) -> Shapes:
    return dict.fromkeys(("key", "value"), shapes.get("key", shapes["query"]))


def _only(name: str, function: Callable[..., Tensor]) -> Callable[[Arguments], list[Peer]]:
    return lambda arguments: [Peer(name, function)]


_QKV = {"query": "BxDxHxW", "key": "BxDxhxw", "value": "BxCxhxw"}
OPS = {
    "deform_conv2d": Entry(
        pk.deform_conv2d,
        layouts={
            "input": "BxCxHxW",
            "offset": "Bx2GKxhxw",
            "weight": "OxCxKHxKW",
            "bias": "O",
            "mask": "BxGKxhxw",
        },
        options=("stride", "padding", "dilation", "wrap"),
        required=("input", "weight"),
        peers=functools.partial(peers.deformable, pk.deform_conv2d),
        default_shapes=_conv_offset,
    ),
    "deform_mlp": Entry(
        pk.deform_mlp,
        layouts={
            "input": "BxCxHxW",
            "offset": "Bx2CxHxW",
            "weight": "OxC",
            "bias": "O",
            "mask": "BxCxHxW",
        },
        options=("wrap",),
        required=("input", "weight"),
        peers=functools.partial(peers.deformable, pk.deform_mlp),
        default_shapes=_mlp_offset,
    ),
    "position_attention": Entry(
        pk.position_attention,
        layouts=_QKV,
        options=("heads", "scale"),
        required=("query",),
        peers=_only("SDPA", peers.position_attention),
        default_shapes=_key_and_value,
    ),
    "channel_attention": Entry(
        pk.channel_attention,
        layouts={"x": "BxCxHxW"},
        options=(),
        required=("x",),
        peers=_only("matmul", peers.channel_attention),
    ),
    "fast_attention": Entry(
        pk.fast_attention,
        layouts=_QKV,
        options=("averaged",),
        required=("query",),
        peers=_only("matmul", peers.fast_attention),
        default_shapes=_key_and_value,
    ),
    "remap": Entry(
        pk.remap,
        layouts={"image": "BxCxHxW", "coords": "Bxhxwx2"},
        options=("mode", "wrap"),
        required=("image", "coords"),
        peers=peers.remap,
    ),
    "upsample_argmax": Entry(
        pk.upsample_argmax,
        layouts={"logits": "BxCxhxw"},
        options=("size", "align_corners"),
        required=("logits", "size"),
        peers=_only("interpolate", peers.upsample_argmax),
    ),
    "upsample_cross_entropy": Entry(
        pk.upsample_cross_entropy,
        layouts={"logits": "BxCxhxw", "target": "BxHxW"},
        options=("align_corners",),
        required=("logits", "target"),
        peers=_only("interpolate", peers.upsample_cross_entropy),
    ),
}


def find(name: str) -> Entry:
    if name not in OPS:
        raise OptionError(f"`op` must be one of {', '.join(OPS)}, got {name!r}")
    return OPS[name]
