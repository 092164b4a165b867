"""Keeps feature maps in uint8 between int8 layers, where all their readers can take that."""

import math

import torch
from torch import Tensor

from pano_kernels.inference import shapes
from pano_kernels.inference.graph import Graph, Node, is_float32_on_cpu, match, nodes_in, shape
from pano_kernels.inference.passes.epilogue import steps
from pano_kernels.inference.passes.patterns import concatenated
from pano_kernels.inference.shapes import layer_of
from pano_kernels.ops import fused
from pano_kernels.ops.fused.definition import has_epilogue
from pano_kernels.ops.fused.int8 import QParams

_CONVOLUTIONS = fused.conv2d, fused.conv_transpose2d


def _wanted(user: Node, x: Node) -> QParams:
    """Those in which the user would best get its input."""
    if (conv := match(user, *_CONVOLUTIONS)).get("input") is x and layer_of(user).takes_bytes():
        return conv["weight_qparams"]
    pool = match(user, fused.pool2d)
    only_picks = pool.get("input") is x and pool["kind"] == "max" and not steps(pool)
    return pool["output_qparams"] if only_picks else ()


def _takes_bytes(user: Node, x: Node, qparams: QParams) -> bool:
    if not has_epilogue(user.target):
        return False
    if x in nodes_in([y for name, y in user.kwargs.items() if name not in ("input", "residual")]):
        return False
    pool = match(user, fused.pool2d)
    dequantizes = pool.get("kind") == "max" and not nodes_in([pool["scale"], pool["shift"]])
    if _wanted(user, x) == qparams:
        return True
    # A pool's qparams span only the values that it picks.
    spans_all = any(y.target in _CONVOLUTIONS and _wanted(y, x) == qparams for y in x.users)
    return spans_all and (user.kwargs["input"] is not x or dequantizes)


def _writers(x: Node) -> list[Node] | None:
    """The kernels that fill it, if all can write bytes."""
    if has_epilogue(x.target):
        return [x]
    parts = [_writers(part) if len(part.users) == 1 else None for part in concatenated(x)]
    if not parts or None in parts:
        return None
    return [*(each for part in parts for each in part or ()), x]


def _scaled(scale: Tensor | None, factor: float, shift: Tensor | None) -> Tensor:
    """scale · factor + shift."""
    scale = torch.ones(1, 1, 1, 1, dtype=torch.float32, device="cpu") if scale is None else scale
    return scale * factor + (0 if shift is None else shift)


def _store_as_bytes(graph: Graph, x: Node, writers: list[Node], qparams: QParams) -> None:
    for each in writers:
        each.meta["val"] = shapes.meta(each.meta["val"], dtype=torch.uint8)
        if has_epilogue(each.target):
            each.update_kwarg("output_qparams", qparams)
    for user in list(x.users):
        given, (step, zero_point) = user.kwargs, qparams
        if given["residual"] is x:
            user.update_kwarg("residual_qparams", qparams)
        if given["input"] is x and user.target is fused.pool2d:
            scale, shift = given["scale"], given["shift"]
            user.update_kwarg("scale", graph.call(_scaled, scale, step, None))
            user.update_kwarg("shift", graph.call(_scaled, scale, -step * zero_point, shift))


def _round_once(graph: Graph, x: Node, qparams: QParams) -> None:
    """A window would round each value again for each of its taps."""
    readers = [
        user for user in x.users if user.target in _CONVOLUTIONS and _wanted(user, x) == qparams
    ]
    reads = sum(math.prod(shape(y)[2:] + shape(y.kwargs["weight"])[2:]) for y in readers)
    if reads > 2 * math.prod(shape(x)[2:]):
        graph.layers = min(readers).meta["layers"]
        with graph.fx.inserting_before(min(readers)):
            rounded = graph.call(fused.affine, x, output_qparams=qparams)
        for each in readers:
            each.update_kwarg("input", rounded)


def apply(graph: Graph) -> None:
    """From the last layer back, so that a pool passes on what its readers want."""
    for x in reversed([*graph.inputs, *graph.nodes]):
        # A convolution's qparams come first, since a pool can read any.
        readers = sorted(x.users, key=lambda user: user.target not in _CONVOLUTIONS)
        qparams = next(filter(None, (_wanted(user, x) for user in readers)), None)
        if not (qparams and is_float32_on_cpu(x)):
            continue
        writers = _writers(x)
        if writers and all(_takes_bytes(user, x, qparams) for user in x.users):
            _store_as_bytes(graph, x, writers, qparams)
        else:
            _round_once(graph, x, qparams)
