"""softmax(scale · Q Kᵀ) V, however it was written, runs without its attention matrix."""

from pano_kernels.inference.graph import (
    Graph,
    Node,
    Value,
    arguments,
    is_float32_on_cpu,
    is_sole,
    match,
    match_sole,
    shape,
)
from pano_kernels.inference.operators import aten
from pano_kernels.inference.passes import tokens
from pano_kernels.ops import fused

_MATMULS = aten.matmul.default, aten.bmm.default
_SDPA = aten.scaled_dot_product_attention.default


def _unscaled(value: Value) -> tuple[Value, float]:
    given = match_sole(value, aten.mul.Tensor, aten.div.Tensor)
    if not (given and isinstance(factor := given["other"], int | float) and factor > 0):
        return value, 1.0
    return given["input"], factor if value.target is aten.mul.Tensor else 1 / factor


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

    if not (match(node, *_MATMULS) and is_float32_on_cpu(node) and len(shape(node)) in (3, 4)):
        return None
    weights, value = arguments(node).values()
    if by_channel := _is_transpose(value) and is_sole(value):  # V Aᵀ, as DANet has it
        weights, value = match(value, value.target)["input"], weights
    softmax = match_sole(weights, aten.softmax.int)
    if not softmax or softmax["dim"] not in (-1, len(shape(weights)) - 1) or softmax["dtype"]:
        return None
    scores, scale = _unscaled(softmax["input"])
    if not match_sole(scores, *_MATMULS):
        return None
    query, key = scores.kwargs.values()
    query, query_scale = _unscaled(query)
    if {shape(each)[:-2] for each in (query, key, value)} != {shape(node)[:-2]}:
        return None
    operands = query, transposed(key), transposed(value) if by_channel else value
    attended = graph.call(_SDPA, *operands, scale=scale * query_scale)
    return transposed(attended) if by_channel else attended


def select(graph: Graph, node: Node) -> Value | None:
    if not ((given := match(node, _SDPA)) and is_float32_on_cpu(node)):
        return None
    operands = [given[name] for name in ("query", "key", "value")]
    if given["attn_mask"] is not None or given["is_causal"]:
        node.meta["declined"] = "it has a mask or a bias"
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
        fused.attention, query, key, value, heads=heads, scale=scale, bf16=graph.options.bf16
    )
    sizes = (batch, count, heads, depth) if len(shape(node)) == 4 else shape(node)
    return graph.call(aten.transpose.int, tokens.as_tokens(graph, x, sizes), 1, -2)
