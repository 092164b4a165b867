"""Tokens [..., C] are the pixels of a channels-last feature map.

So a linear layer becomes a 1×1 convolution, and the views between such layers cancel. The later
passes then treat a transformer as they do a convolutional network.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pano_kernels.inference.graph import (
    Graph,
    Node,
    Value,
    arguments,
    device_of,
    dtype_of,
    has_constant,
    has_kernel,
    match,
    shape,
)
from pano_kernels.inference.operators import aten, invoke
from pano_kernels.inference.passes import patterns
from pano_kernels.ops import fused

_REORDERINGS = (
    aten.reshape.default, aten.permute.default, aten.transpose.int, aten.t.default,
    aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default,
)  # fmt: skip


def _as_view(value: Value) -> tuple[Node, Tensor] | None:
    """The feature map that it reorders, and itself as a view of a channels-last one."""
    chain = []
    while given := match(value, *_REORDERINGS):
        chain.append(value)
        value = given["input"]
    if not chain or len(shape(value)) != 4:
        return None
    view = torch.empty(shape(value), device="meta", memory_format=torch.channels_last)
    for each in reversed(chain):
        try:
            is_reshape = each.target is aten.reshape.default
            view = (
                view.view(shape(each))
                if is_reshape
                else invoke(each.target, {**each.kwargs, "input": view})
            )
        except RuntimeError:  # That reshape copies.
            return None
    return value, view


def _map_behind(tokens: Value) -> Node | None:
    found = _as_view(tokens)
    fits = found and found[1].is_contiguous() and shape(tokens)[-1:] == shape(found[0])[1:2]
    return found[0] if found and fits else None


def as_map(graph: Graph, tokens: Value, grid: Sequence[int] | None = None) -> Value:
    """`grid` is the batch, height and width. By default, tokens keep their own."""
    *axes, channels = shape(tokens)
    if (source := _map_behind(tokens)) and grid in (None, grid_of(source)):
        return source
    grid = grid or (
        (axes[0], math.prod(axes[1:-1]), axes[-1]) if len(axes) > 1 else (1, 1, math.prod(axes))
    )
    pixels = graph.call(aten.reshape.default, tokens, [*grid, channels])
    return graph.call(aten.permute.default, pixels, [0, 3, 1, 2])


def as_tokens(graph: Graph, x: Node, sizes: Sequence[int]) -> Node:
    return graph.call(
        aten.reshape.default, graph.call(aten.permute.default, x, [0, 2, 3, 1]), list(sizes)
    )


def grid_of(x: Node) -> tuple[int, ...]:
    return shape(x)[0], *shape(x)[2:]


def _cancel_views(graph: Graph, node: Node) -> Value | None:
    found = _as_view(node)
    same = found and shape(node) == shape(found[0])
    return found[0] if found and same and found[1].permute(0, 2, 3, 1).is_contiguous() else None


def _applies(node: Node) -> bool:
    return (
        has_kernel(fused.conv2d, node)
        and 0 not in shape(node)
        and has_constant(node.kwargs, "weight", "bias")
    )


def _linear(graph: Graph, node: Node) -> Value | None:
    if not ((given := match(node, aten.linear.default)) and _applies(node)):
        return None
    weight, bias = given["weight"], given["bias"]
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    weight = graph.call(aten.reshape.default, weight, [*weight.shape, 1, 1])
    window = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    x = graph.call(aten.convolution.default, as_map(graph, given["input"]), weight, bias, *window)
    return as_tokens(graph, x, shape(node))


def _filled(value: float, channels: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full([channels], value, dtype=dtype, device=device)


def weight_and_bias(graph: Graph, norm: Node, channels: int) -> dict[str, Tensor]:
    """A norm's, where it may have none."""
    return {
        name: graph.call(_filled, default, channels, dtype_of(norm), device_of(norm))
        if arguments(norm)[name] is None
        else arguments(norm)[name]
        for name, default in (("weight", 1), ("bias", 0))
    }


def _layer_norm(graph: Graph, node: Node) -> Value | None:
    given = match(node, aten.layer_norm.default)
    if not (given and _applies(node) and len(given["normalized_shape"]) == 1):
        return None
    weights = weight_and_bias(graph, node, shape(node)[-1])
    if {dtype_of(each) for each in weights.values()} != {dtype_of(node)}:
        return None
    x = graph.call(fused.layer_norm, as_map(graph, given["input"]), **weights, epsilon=given["eps"])
    return as_tokens(graph, x, shape(node))


def _elementwise(graph: Graph, node: Node) -> Value | None:
    if not (given := match(node, *patterns.ARITHMETIC, *patterns.ACTIVATIONS)) or not _applies(
        node
    ):
        return None
    if node.target is aten.prelu.default and given["weight"].numel() > 1:
        return None  # Its channels are axis 1.
    operands = {name: given[name] for name in ("input", "other") if shape(given.get(name))}
    maps = [
        x for each in operands.values() if shape(each) == shape(node) and (x := _map_behind(each))
    ]
    if not maps:
        return None
    # The latest can take the operator into its epilogue.
    grid, changes = grid_of(max(maps)), {}
    for name, each in operands.items():
        if shape(each) == shape(node):
            changes[name] = as_map(graph, each, grid)
        elif math.prod(shape(each)[:-1]) == 1:
            changes[name] = graph.call(aten.reshape.default, each, [1, -1, 1, 1])
        else:
            return None
    return as_tokens(graph, graph.changed(node, **changes), shape(node))


RULES = _cancel_views, _linear, _layer_norm, _elementwise
