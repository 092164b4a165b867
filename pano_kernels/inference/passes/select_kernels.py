"""Gives each operator the fused op that does its work, or notes why none can."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pano_kernels.inference.graph import (
    Graph,
    Node,
    Value,
    device_of,
    dtype_of,
    has_constant,
    has_kernel,
    is_sole,
    match,
    shape,
)
from pano_kernels.inference.operators import aten, is_view, item
from pano_kernels.inference.passes import patterns, tokens
from pano_kernels.inference.passes.patterns import pair
from pano_kernels.ops import fused
from pano_kernels.ops._core.registration import Op
from pano_kernels.ops.attention.functional import position_op
from pano_kernels.ops.fused.definition import FusedOp, has_epilogue

Arguments = dict[str, Any]
_NOT_A_MAP = "no operand is a feature map from a kernel"


def _no_kernel(node: Node) -> str:
    dtype = str(dtype_of(node)).removeprefix("torch.")
    return f"no kernel takes it in {dtype} on {device_of(node)}"


def _convolution(graph: Graph, node: Node, given: Arguments) -> Value:
    shared = {name: given[name] for name in ("input", "weight", "bias", "groups")}
    shared |= {name: pair(given[name]) for name in ("stride", "dilation")}
    padding, bf16 = pair(given["padding"]), graph.options.bf16
    if given["transposed"]:
        if not has_kernel(fused.conv_transpose2d, node):
            return _no_kernel(node)
        extra = pair(given["output_padding"])
        return graph.call(
            fused.conv_transpose2d, **shared, padding=padding, output_padding=extra, bf16=bf16
        )
    on_cpu = device_of(node).type == "cpu"
    return graph.call(fused.conv2d, **shared, padding=padding * 2, bf16=bf16, winograd=on_cpu)


def _is_map(value: Value) -> bool:
    """Other tensors of four axes, such as attention matrices, have no channels to put last."""
    while view := match(
        value, aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default, item
    ):
        value = view["input"]
    return isinstance(value, Node) and (
        isinstance(value.target, Op) or bool(patterns.concatenated(value))
    )


def _as_operand(value: Value, device: torch.device) -> Tensor:
    value = torch.as_tensor(value, dtype=torch.float32, device=device)
    return value[(None,) * (4 - value.dim())].contiguous(memory_format=torch.channels_last)


def _affine(graph: Graph, node: Node, given: Arguments) -> Value:
    if not (affine := patterns.affine(graph, node)):
        return "it is not a constant scale or shift, a gate or a sum"
    if node.target is not aten.batch_norm.default and not any(map(_is_map, affine)):
        return _NOT_A_MAP
    operands = {}
    for name, value in (("scale", affine.scale), ("shift", affine.shift)):
        if isinstance(value, Node):
            if (dtype_of(value), device_of(value)) != (dtype_of(node), device_of(node)):
                return "its operands differ in type"
            sizes = [*[1] * (4 - len(shape(value))), *shape(value)]
            operands[name] = (
                value if len(shape(value)) == 4 else graph.call(aten.reshape.default, value, sizes)
            )
        elif value is not None:
            operands[name] = graph.call(_as_operand, value, device_of(node))
    if shape(shift := operands.get("shift")) == shape(node) and dtype_of(shift) == dtype_of(node):
        operands["residual"] = operands.pop("shift")
    return graph.call(fused.affine, affine.input, **operands)


def _parameters(values: list[Value], device: torch.device) -> Tensor:
    return torch.cat([torch.as_tensor(x, dtype=torch.float32).flatten() for x in values]).to(device)


def _activation(graph: Graph, node: Node, given: Arguments) -> Value:
    name, *names = patterns.ACTIVATIONS[node.target]
    if not _is_map(given["input"]):
        return _NOT_A_MAP
    if (given.get("scale", 1), given.get("input_scale", 1)) != (1, 1):
        return "there is no kernel for a scaled ELU"
    name += "_tanh" * (given.get("approximate") == "tanh")
    values = [
        limit if given[each] is None else given[each]
        for each, limit in zip(names, (-math.inf, math.inf))
    ]
    if name == "clamp" and not values[0] <= values[1]:
        return "its bounds are out of order"
    parameters = graph.call(_parameters, values, device_of(node)) if values else None
    return graph.call(fused.affine, given["input"], activation=name, parameters=parameters)


def _pool(graph: Graph, node: Node, given: Arguments) -> Value:
    if {*given.get("dilation", [1])} != {1} or given.get("divisor_override"):
        return "it has a dilation or a divisor"
    kind = (
        "max" if "dilation" in given else "average" + " with padding" * given["count_include_pad"]
    )
    window = {
        "kernel": given["kernel_size"],
        "stride": given["stride"] or given["kernel_size"],
        "padding": given["padding"],
    }
    window = {name: pair(each) for name, each in window.items()}
    if kind != "max" and not any(window["padding"]) and not given["ceil_mode"]:
        kind = "average"
    return graph.call(
        fused.pool2d, given["input"], kind=kind, **window, ceil_mode=given["ceil_mode"]
    )


def _adaptive_pool(graph: Graph, node: Node, given: Arguments) -> Value:
    if shape(node)[2:] == (1, 1):
        return graph.call(fused.global_average, given["input"])
    return graph.call(
        fused.pool2d, given["input"], kind="adaptive average", kernel=list(shape(node)[2:])
    )


def _mean(graph: Graph, node: Node, given: Arguments) -> Value:
    if {axis % 4 for axis in given["dim"] or ()} != {2, 3}:
        return "it is not over height and width"
    mean = graph.call(fused.global_average, given["input"])
    return mean if given["keepdim"] else graph.call(aten.reshape.default, mean, list(shape(node)))


def _resize(graph: Graph, node: Node, given: Arguments) -> Value:
    size, corners = shape(node)[2:], given.get("align_corners", False)
    if not patterns.resizes_by_size(node):
        return "its scale factor does not give a whole size"
    nearest = node.target is aten.upsample_nearest2d.vec
    return graph.call(
        fused.resize, given["input"], size=list(size), nearest=nearest, align_corners=corners
    )


def _group_norm(graph: Graph, node: Node, given: Arguments) -> Value:
    x, channels = given["input"], shape(node)[1]
    if not given.get("use_input_stats", True):
        return "it uses running statistics"
    weights, groups = (
        tokens.weight_and_bias(graph, node, channels),
        given.get("num_groups", channels),
    )
    both = graph.call(fused.group_norm_affine, x, **weights, groups=groups, epsilon=given["eps"])
    scale, shift = (graph.call(aten.slice.Tensor, both, 3, first, first + 1) for first in range(2))
    return graph.call(fused.affine, x, scale=scale, shift=shift)


def _position_attention(graph: Graph, node: Node, given: Arguments) -> Value:
    *operands, heads, scale = given.values()
    return graph.call(fused.attention, *operands, heads=heads, scale=scale, bf16=graph.options.bf16)


def _deform_layer(graph: Graph, node: Node, given: Arguments) -> Value:
    wanted = {"bf16": graph.options.bf16, "keeps_format": device_of(node).type == "cpu"}
    is_set = all(given[name] == value for name, value in wanted.items())
    return None if is_set else graph.changed(node, **wanted)


# The op that each needs, and what gives a new node, or the reason for none.
_SELECTORS: dict[Any, tuple[FusedOp, Callable[[Graph, Node, Arguments], Value]]] = {
    aten.convolution.default: (fused.conv2d, _convolution),
    **dict.fromkeys((aten.batch_norm.default, *patterns.ARITHMETIC), (fused.affine, _affine)),
    **dict.fromkeys(patterns.ACTIVATIONS, (fused.affine, _activation)),
    **dict.fromkeys((aten.max_pool2d.default, aten.avg_pool2d.default), (fused.pool2d, _pool)),
    aten.adaptive_avg_pool2d.default: (fused.pool2d, _adaptive_pool),
    aten.mean.dim: (fused.global_average, _mean),
    **dict.fromkeys(patterns.RESIZES, (fused.resize, _resize)),
    **dict.fromkeys(
        (aten.group_norm.default, aten.instance_norm.default),
        (fused.group_norm_affine, _group_norm),
    ),
    position_op: (fused.attention, _position_attention),
    fused.deform_layer: (fused.deform_layer, _deform_layer),
}


def _follows_a_kernel(node: Node) -> bool:
    """Then it may join that one's epilogue, though it has no kernel of its own."""

    def ends_a_kernel(x: Node) -> bool:
        is_chained = x.target is fused.affine and any(map(ends_a_kernel, x.all_input_nodes))
        return (
            is_sole(x) and has_epilogue(x.target) and (x.target is not fused.affine or is_chained)
        )

    return any(map(ends_a_kernel, node.all_input_nodes))


def _declined(node: Node) -> str | None:
    x = node.all_input_nodes[0]
    if node.target not in _SELECTORS:
        return (
            None
            if isinstance(node.target, Op) or is_view(node.target)
            else "no kernel has this operator"
        )
    op = _SELECTORS[node.target][0]
    if not (has_kernel(op, node) or (op is fused.affine and _follows_a_kernel(node))):
        return _no_kernel(node)
    if (dtype_of(x), device_of(x)) != (dtype_of(node), device_of(node)):
        return "its operands differ in type"
    if not has_constant(node.kwargs, "weight", "bias"):
        return "its weights depend on the input"
    is_map = len(shape(x if node.target is aten.mean.dim else node)) == 4
    return (
        None if is_map and 0 not in (*shape(node), *shape(x)) else "its input is not [B, C, H, W]"
    )


def select(graph: Graph, node: Node) -> Value | None:
    result = _declined(node)
    if result is None and node.target in _SELECTORS:
        result = _SELECTORS[node.target][1](graph, node, node.kwargs)
    if isinstance(result, str):
        node.meta.setdefault("declined", result)
        return None
    return result
