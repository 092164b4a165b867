"""Lets kernels write a concatenation's parts in place, with what follows it already done."""

import itertools

from torch import Tensor

from pano_kernels.inference.graph import (
    Graph,
    Node,
    Value,
    has_constant,
    has_kernel,
    is_sole,
    match,
    shape,
)
from pano_kernels.inference.operators import aten
from pano_kernels.inference.passes import patterns
from pano_kernels.ops import fused

_WITH_EPILOGUE = aten.convolution.default, aten.max_pool2d.default, aten.avg_pool2d.default


def _channels(value: Value, axis: int, first: int, end: int) -> Value:
    broadcast = not isinstance(value, Tensor) or value.numel() == 1
    return value if broadcast else value.narrow(axis, first, end - first)


def _has_epilogue(value: Value) -> bool:
    while is_sole(value) and match(value, aten.mul.Tensor, aten.add.Tensor):
        value = value.kwargs["input"]
    return is_sole(value) and value.target in _WITH_EPILOGUE


def distribute(graph: Graph, node: Node) -> Value | None:
    """A BatchNorm or an activation moves into each part."""
    parts = patterns.concatenated(x := node.kwargs.get("input"))
    if not (
        parts and is_sole(x) and has_kernel(fused.pool2d, node) and all(map(_has_epilogue, parts))
    ):
        return None
    affine = patterns.affine(graph, node)
    is_activation = node.target in patterns.ACTIVATIONS and has_constant(node.kwargs, "weight")
    if not (is_activation or (affine and affine.input is x and affine.is_constant_by_channel)):
        return None

    def applied(part: Node, span: tuple[int, int]) -> Node:
        if affine is None:
            slopes = (
                {"weight": graph.call(_channels, node.kwargs["weight"], 0, *span)}
                if "weight" in node.kwargs
                else {}
            )
            return graph.changed(node, input=part, **slopes)
        for target, operand in ((aten.mul.Tensor, affine.scale), (aten.add.Tensor, affine.shift)):
            if operand is not None:
                part = graph.call(target, part, graph.call(_channels, operand, -3, *span))
        return part

    ends = itertools.accumulate((shape(each)[1] for each in parts), initial=0)
    results = list(map(applied, parts, itertools.pairwise(ends)))
    same_type = all(patterns.is_like(*each) for each in zip(results, parts))
    return graph.call(aten.cat.default, results, 1) if same_type else None


def nest(graph: Graph, node: Node) -> Value | None:
    """One that extends an earlier one takes that as a part, so DenseNet's share their memory."""
    if len(parts := patterns.concatenated(node)) == 1:
        return parts[0]
    for other in parts[0].users if parts else ():
        start = patterns.concatenated(other)
        if len(start) > 1 and start == parts[: len(start)] and other < node:
            return graph.call(aten.cat.default, [other, *parts[len(start) :]], 1)
    return None
