"""softmax(scale · Q Kᵀ) V, however it was written, runs without its attention matrix."""

import math

import torch
from torch import Tensor

from pano_kernels.inference.graph import (
    Graph,
    Node,
    Value,
    arguments,
    has_kernel,
    is_sole,
    match,
    match_sole,
    shape,
)
from pano_kernels.inference.operators import aten
from pano_kernels.inference.passes import tokens
from pano_kernels.inference.passes.patterns import is_like
from pano_kernels.ops import fused

_LARGEST_BIAS = 1e30
_MATMULS = aten.matmul.default, aten.bmm.default
_SDPA = aten.scaled_dot_product_attention.default


def _unscaled(value: Value) -> tuple[Value, float]:
    given = match_sole(value, aten.mul.Tensor, aten.div.Tensor)
    if not (given and isinstance(factor := given["other"], int | float) and factor > 0):
        return value, 1.0
    return given["input"], factor if value.target is aten.mul.Tensor else 1 / factor


def _unbiased(graph: Graph, value: Value) -> tuple[Value, Tensor | None]:
    """What constants were added to, and their sum. Swin adds its mask between two reshapes."""
    if view := match_sole(value, aten.reshape.default):
        scores, bias = _unbiased(graph, view["input"])
        if bias is not None:
            bias = graph.call(aten.expand.default, bias, list(shape(view["input"])))
            bias = graph.call(aten.reshape.default, bias, list(shape(value)))
        return scores, bias
    add = match_sole(value, aten.add.Tensor)
    if not (
        add
        and add["alpha"] == 1
        and isinstance(term := add["other"], Tensor)
        and is_like(add["input"], value)
    ):
        return value, None
    scores, bias = _unbiased(graph, add["input"])
    return scores, term if bias is None else graph.call(aten.add.Tensor, bias, term)


def _as_bias(mask: Tensor, scores: list[int]) -> Tensor | None:
    """For scores of this shape. None if it masks a whole row, for which torch gives zeros."""
    bias = torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask
    bias = bias.float().expand(*bias.shape[:-2], *scores[-2:])
    bias = bias[(None,) * (len(scores) - bias.dim())]
    usable = bias.amax(-1).abs().max() < _LARGEST_BIAS
    return (bias if len(scores) == 4 else bias[:, None]) if usable else None


def _is_transpose(value: Value) -> bool:
    if order := match(value, aten.permute.default):
        *others, last_but_one, last = range(len(shape(value)))
        return list(order["dims"]) == [*others, last, last_but_one]
    axes = match(value, aten.transpose.int)
    rank = len(shape(value))
    return bool(axes) and {axes["dim0"] % rank, axes["dim1"] % rank} == {rank - 2, rank - 1}


def recognize(graph: Graph, node: Node) -> Value | None:
    """Two matmuls around a softmax become `scaled_dot_product_attention`."""

    def transposed(x: Value) -> Value:
        return graph.call(aten.transpose.int, x, -2, -1)

    if not (
        match(node, *_MATMULS) and has_kernel(fused.attention, node) and len(shape(node)) in (3, 4)
    ):
        return None
    weights, value = arguments(node).values()
    if by_channel := _is_transpose(value) and is_sole(value):  # V Aᵀ, as DANet has it
        weights, value = match(value, value.target)["input"], weights
    softmax = match_sole(weights, aten.softmax.int)
    if not softmax or softmax["dim"] not in (-1, len(shape(weights)) - 1) or softmax["dtype"]:
        return None
    scores, bias = _unbiased(graph, softmax["input"])
    scores, scale = _unscaled(scores)
    if not match_sole(scores, *_MATMULS) or shape(scores) != shape(weights):
        return None
    query, key = scores.kwargs.values()
    query, query_scale = _unscaled(query)
    if {shape(each)[:-2] for each in (query, key, value)} != {shape(node)[:-2]}:
        return None
    operands = query, transposed(key), transposed(value) if by_channel else value
    attended = graph.call(_SDPA, *operands, bias, scale=scale * query_scale)
    return transposed(attended) if by_channel else attended


def select(graph: Graph, node: Node) -> Value | None:
    if not ((given := match(node, _SDPA)) and has_kernel(fused.attention, node)):
        return None
    operands = [given[name] for name in ("query", "key", "value")]
    if isinstance(bias := given["attn_mask"], Tensor):
        bias = graph.call(_as_bias, bias, [*shape(node)[:-1], shape(given["key"])[-2]])
    if given["is_causal"] or not (given["attn_mask"] is None or isinstance(bias, Tensor)):
        node.meta["declined"] = "its mask is causal, depends on the input, or hides a whole row"
        return None
    if len(shape(node)) not in (3, 4) or any(
        not isinstance(x, Node) or 0 in shape(x) or shape(x)[:-2] != shape(node)[:-2]
        for x in operands
    ):
        node.meta["declined"] = "its operands are not all [B, heads, tokens, depth]"
        return None
    batch, *_, count, depth = shape(node)
    heads = shape(node)[1] if len(shape(node)) == 4 else 1

    def joined(x: Node) -> Node:
        by_token = graph.call(aten.transpose.int, x, 1, -2)
        return graph.call(aten.reshape.default, by_token, [batch, shape(x)[-2], -1])

    query, key = (tokens.as_map(graph, joined(each)) for each in operands[:2])
    value = tokens.as_map(graph, joined(operands[2]), tokens.grid_of(key))
    if {shape(query)[0], shape(key)[0]} != {batch}:
        return None
    scale = shape(operands[0])[-1] ** -0.5 if given["scale"] is None else given["scale"]
    x = graph.call(
        fused.attention, query, key, value, bias, heads=heads, scale=scale, bf16=graph.options.bf16
    )
    sizes = (batch, count, heads, depth) if len(shape(node)) == 4 else shape(node)
    return graph.call(aten.transpose.int, tokens.as_tokens(graph, x, sizes), 1, -2)
