"""Rules that give a plugin node to each layer that a plugin serves."""

import math
from typing import Any

import torch
from torch import Tensor

from pano_kernels.export.onnx.plugins import nodes
from pano_kernels.inference.graph import (
    Graph,
    Node,
    Value,
    dtype_of,
    has_constant,
    is_sole,
    match,
    match_sole,
    shape,
)
from pano_kernels.inference.operators import aten, is_op, item
from pano_kernels.inference.passes import inverted_residual
from pano_kernels.inference.passes.epilogue import steps
from pano_kernels.inference.shapes import layer_of
from pano_kernels.ops import fused

Arguments = dict[str, Any]
# The plugins' limits, and the tiles beyond which they repeat work: see docs/plugins.md.
_MAX_CHANNELS, _MAX_WINDOW, _MAX_HEAD_DEPTH = 16384, 31, 64
TILE_VALUES, TILE_OUTPUTS = 64, 128


def _activation(given: Arguments, prefix: str, channels: int) -> Arguments:
    name, parameters = given.get(f"{prefix}activation"), given.get(f"{prefix}parameters")
    if name == "prelu":
        parameters = given[f"{prefix}parameters"].expand(channels).contiguous()
    return {f"{prefix}activation": name, f"{prefix}parameters": parameters}


def _layer(
    graph: Graph, node: Node, op_type: str, inputs: list[Value], epilogue: Arguments,
    **attributes: Any,
) -> Value:  # fmt: skip
    """What replaces `node`, with the epilogue among those arguments of a fused op."""
    for prefix in ("", "final_"):
        attributes |= _activation(epilogue, prefix, shape(node)[1])
    inputs = [*inputs, epilogue.get("residual")]
    return nodes.call(graph, op_type, inputs, shape(node), **attributes)


def _only_epilogue(node: Node) -> tuple[Value, Arguments]:
    """The layer, and its epilogue, if the node is no more than one. Else itself, and none."""
    given = match(node, fused.affine)
    if given and is_sole(given["input"]) and not steps(given, ("scale", "shift")):
        return given["input"], given
    return node, {}


def _awaits_epilogue(node: Node) -> bool:
    return any(_only_epilogue(user)[0] is node for user in node.users)


def _deform_conv(graph: Graph, node: Node) -> Value | None:
    layer, epilogue = _only_epilogue(node)
    if not is_op(layer, "deform_conv2d", "deform_mlp") or _awaits_epilogue(node):
        return None
    given = layer.kwargs
    if not has_constant(given, "weight", "bias") or dtype_of(given["offset"]) != torch.float32:
        return None
    weight, window, channels = given["weight"], given["window"], shape(given["input"])[1]
    inputs = [given[name] for name in ("input", "offset", "mask")]
    return _layer(
        graph, node, nodes.DEFORM_CONV, inputs, epilogue,
        channels=channels, out_channels=len(weight), kernel_size=list(weight.shape[2:]),
        stride=list(window[:2]), padding=list(window[2:4]), dilation=list(window[4:]),
        groups=channels // weight.shape[1],
        offset_groups=shape(given["offset"])[1] // (2 * math.prod(weight.shape[2:])),
        has_mask=given["mask"] is not None, wrap=given["wrap"],
        weight=weight.permute(0, 2, 3, 1).contiguous(), bias=given["bias"],
    )  # fmt: skip


def _deform_layer(graph: Graph, node: Node) -> Value | None:
    names = "weight", "bias", "depthwise", "predictor", "predictor_bias"
    if not ((given := match(node, fused.deform_layer)) and has_constant(given, *names)):
        return None
    (outputs, channels), side = given["weight"].shape[:2], given["predictor"].shape[-1]
    if max(outputs, channels) > _MAX_CHANNELS or max(side, given["stride"]) > _MAX_WINDOW:
        return None
    return _layer(
        graph, node, nodes.DEFORM_LAYER, [given["input"]], given,
        channels=channels, out_channels=outputs, kernel_size=side,
        **{name: given[name] for name in ("stride", "wrap", *names)},
    )  # fmt: skip


def _layer_norm(graph: Graph, node: Node) -> Value | None:
    if not (given := match(node, fused.layer_norm)):
        return None
    return _layer(
        graph, node, nodes.LAYER_NORM, [given["input"]], given, channels=shape(node)[1],
        **{name: given[name] for name in ("epsilon", "weight", "bias")},
    )  # fmt: skip


def feed_forward(graph: Graph, node: Node) -> Value | None:
    """It goes ahead of the other rules, since it takes its LayerNorm along."""
    if not (given := match(inverted_residual.block(graph, node), fused.inverted_residual)):
        return None
    hidden, _, *kernel = given["depthwise"].shape
    window = {*given["stride"], *given["padding"], *given["dilation"]}
    if kernel != [3, 3] or window != {1} or shape(node)[1] > TILE_OUTPUTS:
        return None
    names = [name + part for name in ("expand", "depthwise", "project") for part in ("", "_bias")]
    return _layer(
        graph, node, nodes.FEED_FORWARD, [given["input"]], given,
        channels=shape(given["input"])[1], hidden_channels=hidden, out_channels=shape(node)[1],
        **{name: given[name] for name in ("epsilon", *names)},
        **_activation(given, "expand_", hidden), **_activation(given, "depthwise_", hidden),
    )  # fmt: skip


def _is_linear(value: Value) -> bool:
    return bool(match(value, fused.conv2d)) and layer_of(value).is_pointwise


def _plugin_attention(value: Value) -> Arguments:
    given = match(value, fused.attention)
    fits = given and shape(given["key"])[1] <= _MAX_HEAD_DEPTH * given["heads"]
    return given if fits and given["bias"] is None else {}


def project_values(graph: Graph, node: Node) -> Value | None:
    """With one head, the output projection commutes with attention, and there are fewer values."""
    conv = match(node, fused.conv2d)
    if not (_is_linear(node) and is_sole(x := conv["input"])):
        return None
    given = _plugin_attention(x)
    if not given or given["heads"] != 1 or shape(node)[1] > shape(x)[1]:
        return None
    if math.prod(shape(given["value"])) >= math.prod(shape(x)):
        return None
    # The bias moves too, since each query's weights sum to 1.
    value = graph.call(fused.conv2d, given["value"], weight=conv["weight"], bias=conv["bias"])
    attended = graph.changed(x, value=value)
    epilogue = {name: conv[name] for name in inverted_residual.EPILOGUE}
    return graph.call(fused.affine, attended, **epilogue) if steps(epilogue) else attended


def _with_first_channel(value: Value) -> tuple[Value, int]:
    """The feature map whose channels it was split from, and where among them it starts."""
    part = match(value, item)
    split = match(part.get("input"), aten.split.Tensor, aten.split_with_sizes.default)
    if not split or split["dim"] % 4 != 1:
        return value, 0
    before = part["input"].meta["val"][: part["index"]]
    return split["input"], sum(each.shape[1] for each in before)


def _attention(graph: Graph, node: Node) -> Value | None:
    layer, epilogue = _only_epilogue(node)
    if not (given := _plugin_attention(layer)) or _awaits_epilogue(node):
        return None
    x, heads = given["input"], given["heads"]
    query: dict[str, Tensor] = {}
    conv = match_sole(x, fused.conv2d)
    if conv and _is_linear(x) and not steps(conv) and shape(node)[1] <= TILE_VALUES * heads:
        x, query = conv["input"], {"query": conv["weight"].flatten(1), "query_bias": conv["bias"]}
    (key, key_first), (value, value_first) = map(
        _with_first_channel, (given["key"], given["value"])
    )
    return _layer(
        graph, node, nodes.ATTENTION, [x, key, value], epilogue,
        heads=heads, scale=float(given["scale"]), depth=shape(given["key"])[1],
        out_channels=shape(node)[1], key_first=key_first, value_first=value_first, **query,
    )  # fmt: skip


RULES = _deform_conv, _deform_layer, _layer_norm, _attention
