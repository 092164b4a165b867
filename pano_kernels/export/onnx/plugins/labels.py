"""The rule that finds a decoder's tail: resizes, their sum, an argmax, and what maps its labels."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_arg

from pano_kernels.export.onnx.plugins import nodes
from pano_kernels.geometry.projection import UNSEEN
from pano_kernels.inference.graph import Graph, Node, Value, dtype_of, match, shape
from pano_kernels.inference.operators import aten, invoke, is_op, packets
from pano_kernels.inference.passes import patterns

_MAX_MAPS, _MAX_CLASSES = 8, 256
_BY_PIXEL = packets("_to_copy add clamp eq ge gt le lt masked_fill mul ne sub where")


class _Argmax(NamedTuple):
    logits: Node
    size: tuple[int, ...]
    align_corners: bool
    margin: int = 0


class _Tail(NamedTuple):
    argmax: _Argmax
    labels: Tensor  # what each class has become
    seen: Tensor | None = None


def _resized(value: Value) -> tuple[Node, bool] | None:
    """What it resizes bilinearly, and whether corners are aligned."""
    given = match(value, aten.upsample_bilinear2d.vec)
    if not given or not patterns.resizes_by_size(value):
        return None
    return given["input"], given["align_corners"]


def _argmax(node: Node) -> _Argmax | None:
    if is_op(node, "upsample_argmax"):
        given = match(node, node.target)
        found = given["logits"], given["align_corners"]
    elif (given := match(node, aten.argmax.default)) and len(shape(given["input"])) == 4:
        if given["dim"] not in (1, -3) or given["keepdim"]:
            return None
        found = _resized(given["input"]) or (given["input"], False)
    else:
        return None
    fits = dtype_of(found[0]) == torch.float32 and shape(found[0])[1] <= _MAX_CLASSES
    return _Argmax(found[0], shape(node)[1:], found[1]) if fits else None


def _cropped(source: Node, columns: range) -> _Tail | None:
    tail, margin = _parse(source), columns.start
    if not tail or tail.seen is not None or columns != range(margin, shape(source)[-1] - margin):
        return None
    return tail._replace(argmax=tail.argmax._replace(margin=tail.argmax.margin + margin))


def _mapped(node: Node) -> _Tail | None:
    """An operator that treats each pixel alike is a table, found by running it on the classes."""
    tails = {each: tail for each in node.all_input_nodes if (tail := _parse(each))}
    if len(tails) < len(node.all_input_nodes) or len({x.argmax for x in tails.values()}) != 1:
        return None
    first, given = next(iter(tails.values())), match(node, node.target)
    if node.target is aten._to_copy.default and dtype_of(node) in (torch.int32, torch.int64):
        return first._replace(labels=first.labels.to(dtype_of(node)))
    if any(each.seen is not None for each in tails.values()) or dtype_of(node).is_floating_point:
        return None
    if isinstance(mask := given.get("mask"), Tensor) and isinstance(given["value"], int):
        is_one_image = mask.shape[-2:].numel() == mask.numel()
        if given["value"] == UNSEEN and is_one_image and dtype_of(node) != torch.bool:
            return first._replace(seen=~mask.reshape(mask.shape[-2:]).expand(shape(node)[1:]))
    if any(isinstance(each, Tensor) and each.dim() for each in given.values()):
        return None
    labels = invoke(node.target, dict(map_arg(given, lambda each: tails[each].labels)))
    return first._replace(labels=labels) if all(0 <= x <= UNSEEN for x in labels.tolist()) else None


def _parse(node: Node) -> _Tail | None:
    if node.op != "call_function" or len(shape(node)) != 3 or dtype_of(node).is_floating_point:
        return None
    if argmax := _argmax(node):
        return _Tail(argmax, torch.arange(shape(argmax.logits)[1]))
    if crop := patterns.columns(node):
        return _cropped(*crop)
    return _mapped(node) if getattr(node.target, "overloadpacket", None) in _BY_PIXEL else None


def _terms(value: Node) -> list[Node]:
    parts = patterns.summands(value)
    return [term for each in parts for term in _terms(each)] if parts else [value]


def _maps(logits: Node) -> tuple[list[Node], bool]:
    """Those that the plugin should resize and add, and whether it aligns their corners."""
    terms = _terms(logits)
    whole = [each for each in terms if not _resized(each)]
    coarse = [found for each in terms if (found := _resized(each))]
    corners = {aligned for _, aligned in coarse}
    if not whole or len(corners) != 1 or len(terms) > _MAX_MAPS:
        return [logits], False
    return [*whole, *(each for each, _ in coarse)], corners.pop()


def select(graph: Graph, node: Node) -> Value | None:
    if (tail := _parse(node)) is None or all(map(_parse, node.users)):
        return None
    maps, align_corners_sum = _maps(tail.argmax.logits)
    labels = nodes.call(
        graph, nodes.LABELS, maps, shape(node), torch.int32,
        size=list(tail.argmax.size), align_corners=tail.argmax.align_corners,
        align_corners_sum=align_corners_sum, margin=tail.argmax.margin,
        labels=tail.labels.long().tolist(), seen=None if tail.seen is None else tail.seen.int(),
    )  # fmt: skip
    if dtype_of(node) == torch.int32:
        return labels
    return graph.call(aten._to_copy.default, labels, dtype=dtype_of(node))
