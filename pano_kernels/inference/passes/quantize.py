"""Runs the GEMMs that calibration chose in int8."""

import collections
import math
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pano_kernels import quantization
from pano_kernels.inference.graph import (
    Graph,
    Node,
    Statistics,
    is_float32_on_cpu,
    match,
    nodes_in,
    shape,
)
from pano_kernels.inference.operators import aten, is_op
from pano_kernels.inference.shapes import layer_of
from pano_kernels.ops import fused
from pano_kernels.ops.fused import FusedOp, int8, packing
from pano_kernels.ops.fused.conv2d import Conv2d

# Of a GEMM's multiplications, over float32's.
_RATES = {packing.INT8: 2, packing.INT8_IN_16_BITS: 2.5, packing.INT8_BY_DOT_PRODUCT: 4}
_INT16_RATE = 1.9


def _int8_rate() -> float:
    operands = packing.int8_operands()
    return 1 if operands == packing.INT8 and packing.is_arm() else _RATES[operands]


def _costs(conv: Conv2d) -> tuple[float, float]:
    """In int8, and through Winograd's transform in int16."""
    has_int16 = conv.can_be_int16 and conv.winograd and not packing.is_arm()
    int16 = conv.costs(_INT16_RATE)[packing.WINOGRAD_2D] if has_int16 else math.inf
    return conv.costs()[packing.DIRECT] / _int8_rate(), int16


class Gemm(NamedTuple):
    key: Hashable  # the same in the graphs for all sizes of input
    node: Node
    name: str  # of its weights

    def saving(self) -> float:
        """The time that int8 saves, in float32 multiply-adds."""
        layer, rate = layer_of(self.node), _int8_rate()
        if self.node.target is fused.conv2d:
            saved = min(layer.costs().values()) - min(_costs(layer))
            return packing.VECTOR * packing.merged_groups(len(layer.weight), layer.groups) * saved
        reads_input = self.name == "expand" or self.node.target is fused.conv_transpose2d
        batch, _, *sides = layer.input.shape if reads_input else shape(self.node)
        return batch * math.prod(sides) * getattr(layer, self.name).numel() * (1 - 1 / rate)


def _numbered(keys: Sequence[Hashable]) -> Iterator[Hashable]:
    """Tells equal ones apart, by their order and their count."""
    counts, seen = collections.Counter(keys), collections.Counter[Hashable]()
    for key in keys:
        seen[key] += 1
        yield key, seen[key], counts[key]


def number_calls(graph: Graph) -> None:
    """Names each layer's call in the graph as traced, since rewrites depend on the input's size."""
    targets = aten.convolution.default, aten.linear.default, fused.deform_layer
    nodes = [each for each in graph.nodes if each.target in targets]
    layers = [(each.meta["layers"], shape(each.kwargs["weight"])) for each in nodes]
    for node, call in zip(nodes, _numbered(layers)):
        node.meta["calls"] = (call,)


def _coordinates(node: Node) -> list[Node]:
    if is_op(node, "deform_conv2d", "deform_mlp", "remap"):
        return nodes_in([node.kwargs.get("offset"), node.kwargs.get("coords")])
    samples = node.target in (aten.grid_sampler.default, aten.grid_sampler_2d.default)
    return nodes_in(node.kwargs["grid"]) if samples else []


def gemms(graph: Graph) -> Iterator[Gemm]:
    """Those that can be int8, in order. The layers that predict coordinates are left out."""
    weights = {
        node: layer_of(node).gemms()
        for node in graph.nodes
        if isinstance(node.target, FusedOp) and is_float32_on_cpu(node)
    }
    spared: set[Node] = set()
    for node in reversed(graph.nodes):
        is_between = node in spared and not weights.get(node)
        spared.update(node.all_input_nodes if is_between else _coordinates(node))
    found = [
        Gemm((node.meta["calls"], name, shape(node.kwargs[name])), node, name)
        for node, names in weights.items()
        for name in names
        if node.meta["calls"] and node not in spared
    ]
    # A rewrite may make several GEMMs of one call.
    for each, key in zip(found, _numbered([each.key for each in found])):
        yield each._replace(key=key)


def _scales(weight: Tensor, in_16_bits: bool) -> Tensor:
    scales = quantization.weight_scales(weight)
    if not in_16_bits:
        return scales
    # Rounding may add a half to each of the four.
    sums = int8.partial_sums(weight.permute(0, 2, 3, 1).flatten(1))
    return scales.maximum(sums / (int8.LARGEST_PARTIAL_SUM - 2))


def _corrected(
    bias: Tensor | None, weight: Tensor, scales: Tensor, means: tuple[float, ...]
) -> Tensor:
    correction = quantization.bias_correction(weight, scales, weight.new_tensor(means))
    return correction if bias is None else bias + correction


def arguments(graph: Graph, gemm: Gemm, statistics: Statistics) -> dict[str, Any]:
    """Those of its node that make it int8."""
    name, given = gemm.name, gemm.node.kwargs
    if gemm.node.target is fused.conv2d and operator.gt(*_costs(layer_of(gemm.node))):
        return {"weight_qparams": statistics.qparams, "int16": True}
    is_transposed = gemm.node.target is fused.conv_transpose2d
    weight = (
        graph.call(fused.by_output, given[name], given["groups"]) if is_transposed else given[name]
    )
    scales = graph.call(_scales, weight, packing.int8_operands() == packing.INT8_IN_16_BITS)
    named = {f"{name}_scale": scales, f"{name}_qparams": statistics.qparams}
    if not is_transposed:  # There each pixel has only some of the taps.
        bias = "bias" if name == "weight" else f"{name}_bias"
        if gemm.node.target is fused.deform_layer:  # Its means are of each tap's samples.
            weight = graph.call(aten.flatten.using_ints, weight, 1)
        named[bias] = graph.call(_corrected, given[bias], weight, scales, statistics.means)
    return named


def apply(graph: Graph, chosen: Mapping[Hashable, Statistics]) -> None:
    for gemm in list(gemms(graph)):
        if gemm.key in chosen:
            gemm.node.kwargs = {**gemm.node.kwargs, **arguments(graph, gemm, chosen[gemm.key])}
    for node in graph.nodes:  # Attention needs no calibration. NEON gains nothing from int16.
        given = match(node, fused.attention)
        if given and given["bias"] is None and is_float32_on_cpu(node) and not packing.is_arm():
            node.update_kwarg("int16", True)
