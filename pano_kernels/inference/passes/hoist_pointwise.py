"""A 1×1 convolution moves ahead of resizes, sums and concatenations, and into convolutions.

A decoder then resizes a few classes, and not a wide feature map.
"""

import functools
import itertools

import torch.nn.functional as F
from torch import Tensor

from pano_kernels.inference.graph import Graph, Node, Value, is_sole, match, shape
from pano_kernels.inference.operators import aten
from pano_kernels.inference.passes import patterns


def _merged_weight(second: Tensor, first: Tensor) -> Tensor:
    merged = second.flatten(1).double() @ first.flatten(1).double()
    return merged.to(first.dtype).view(len(second), *first.shape[1:])


def _merged_bias(second: Tensor, second_bias: Tensor | None, bias: Tensor | None) -> Tensor | None:
    return second_bias if bias is None else F.linear(bias, second.flatten(1), second_bias)


def _columns(weight: Tensor, first: int, end: int) -> Tensor:
    return weight[:, first:end].contiguous()


def _hides_enlargement(value: Node, outputs: int) -> bool:
    """Whether hoisting reaches a resize that it makes cheaper."""
    if not is_sole(value):
        return False
    if resize := match(value, *patterns.RESIZES):
        _, channels, height, width = shape(resize["input"])
        return outputs <= channels and height * width < shape(value)[2] * shape(value)[3]
    parts = patterns.summands(value) or patterns.concatenated(value)
    return any(_hides_enlargement(each, outputs) for each in parts)


def hoist(graph: Graph, node: Node) -> Value | None:
    if not ((conv := patterns.pointwise(node)) and is_sole(x := conv["input"])):
        return None
    weight, bias = conv["weight"], conv["bias"]
    outputs, inputs = weight.shape[:2]
    if (first := patterns.convolution(x)) and first["groups"] == 1:
        depth = first["weight"][0].numel()
        if outputs * depth > inputs * (outputs + depth):
            return None
        return graph.changed(
            x,
            weight=graph.call(_merged_weight, weight, first["weight"]),
            bias=graph.call(_merged_bias, weight, bias, first["bias"]),
        )
    if not _hides_enlargement(x, outputs):
        return None
    if resize := match(x, *patterns.RESIZES):
        return graph.changed(x, input=graph.changed(node, input=resize["input"]))
    if parts := patterns.concatenated(x):
        ends = itertools.accumulate((shape(each)[1] for each in parts), initial=0)
        weights = [graph.call(_columns, weight, *span) for span in itertools.pairwise(ends)]
    else:
        parts, weights = patterns.summands(x), [weight] * 2
    terms = [
        graph.changed(node, input=part, weight=own, bias=None if index else bias)
        for index, (part, own) in enumerate(zip(parts, weights))
    ]
    return functools.reduce(functools.partial(graph.call, aten.add.Tensor), terms)
