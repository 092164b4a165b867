"""Rewrites that leave plain layers, and less for them to do. They suit any device, and export."""

import copy
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

import pano_kernels as pk
from pano_kernels.nn.fused import batch_norm_affine
from pano_kernels.nn.units import resize
from pano_models.optimization.graph import (
    Graph,
    is_depthwise,
    is_pointwise,
    joined_maps,
    operands,
    reader,
    source,
)  # fmt: skip


def _with_weights(layer: Any, weight: Tensor, bias: Tensor | None) -> Any:
    layer = copy.copy(layer)
    layer._parameters = {
        "weight": nn.Parameter(weight),
        "bias": None if bias is None else nn.Parameter(bias),
    }
    if isinstance(layer, nn.Conv2d):
        layer.out_channels, layer.in_channels = len(weight), weight.shape[1] * layer.groups
    return layer


def _scaled(module: Any, factor: Tensor, term: Tensor | float) -> nn.Module | None:
    """A layer that gives `factor` times as much in each channel, plus `term`."""
    if isinstance(module, pk.nn.DeformablePatchEmbed | pk.nn.DeformableMLP):
        module, name = copy.deepcopy(module), "conv" if hasattr(module, "conv") else "linear"
        module.add_module(name, _scaled(getattr(module, name), factor, term))
        return module
    transposed = isinstance(module, nn.ConvTranspose2d) and module.groups == 1
    if not (transposed or isinstance(module, nn.Conv2d | pk.nn.DeformConv2d | nn.Linear)):
        return None
    weight = (module.weight.movedim(int(transposed), -1) * factor).movedim(-1, int(transposed))
    bias = (0 if module.bias is None else module.bias) * factor + term
    return _with_weights(module, weight.contiguous(), bias)


def _supersede(graph: Graph, first: fx.Node, last: fx.Node, new: fx.Node) -> bool:
    """`new` has the value of `last`, and the height and width of `first` too."""
    graph.replace(last, new)
    graph.replace(first, new)
    return True


def _fold_scaling(graph: Graph, node: fx.Node) -> bool:
    """A BatchNorm, or a constant for each channel, joins the layer before it."""
    norm, pair = graph.module(node, nn.BatchNorm2d), operands(node, operator.mul)
    affine: tuple[Tensor, Tensor | float]
    if norm is not None and norm.running_var is not None:
        affine = batch_norm_affine(norm)
    elif (
        pair
        and isinstance(gains := graph.constant(pair[1]), Tensor)
        and gains.shape[1:] == (1, 1)
        and len(gains) > 1
    ):
        affine = gains.flatten(), 0
    else:
        return False
    inner = source(node)
    layer = graph.module(inner, nn.Module)
    if isinstance(layer, nn.Linear) or reader(inner) is not node:
        return False
    layer = _scaled(layer, *affine)
    return layer is not None and _supersede(
        graph, inner, node, graph.add(layer, inner, *inner.args, **inner.kwargs)
    )


def _fold_shortcut(graph: Graph, node: fx.Node) -> bool:
    """x + conv(x) is one convolution."""
    if not (pair := operands(node, operator.add)):
        return False
    x, inner = sorted(pair)
    conv = graph.module(inner, nn.Conv2d)
    if conv is None or source(inner) is not x or reader(inner) is not node:
        return False
    weight = conv.weight.clone()
    if is_depthwise(conv):
        weight[..., 1, 1] += 1
    elif is_pointwise(conv) and conv.in_channels == conv.out_channels:
        weight.diagonal().add_(1)
    else:
        return False
    return _supersede(
        graph, inner, node, graph.add(_with_weights(conv, weight, conv.bias), inner, x)
    )


def _hides_resize(node: fx.Node) -> bool:
    parts = operands(node, operator.add) or joined_maps(node) or ()
    return node.target is resize or any(map(_hides_resize, parts))


def _width(graph: Graph, node: fx.Node) -> int | None:
    conv = graph.module(source(node) if node.target is resize else node, nn.Conv2d)
    return None if conv is None else conv.out_channels


def _hoist_pointwise(graph: Graph, node: fx.Node) -> bool:
    """A 1×1 convolution moves ahead of sums, joins and resizes, and into other convolutions."""
    conv = graph.module(node, nn.Conv2d)
    if conv is None or not is_pointwise(conv) or reader(inner := source(node)) is not node:
        return False
    matrix, (outputs, inputs) = conv.weight.flatten(1), conv.weight.shape[:2]
    if (first := graph.module(inner, nn.Conv2d)) and first.groups == 1:
        depth = first.weight[0].numel()
        if outputs * depth > inputs * (outputs + depth):
            return False
        weight = (matrix @ first.weight.flatten(1)).view(outputs, *first.weight.shape[1:])
        bias = (
            conv.bias if first.bias is None else nn.functional.linear(first.bias, matrix, conv.bias)
        )
        merged = graph.add(_with_weights(first, weight, bias), inner, source(inner))
        return _supersede(graph, inner, node, merged)
    if outputs > inputs or not _hides_resize(inner):
        return False
    if inner.target is resize:
        coarse = graph.add(conv, inner, source(inner))
        moved = graph.call(resize, coarse, coarse, *inner.args[1:], **inner.kwargs)
        return _supersede(graph, inner, node, moved)
    if parts := joined_maps(inner):
        widths: Any = [_width(graph, each) for each in parts]
        if None in widths:
            return False
        weights = [each.contiguous() for each in conv.weight.split(widths, 1)]
    else:
        parts, weights = inner.all_input_nodes, [conv.weight] * 2
    total = None
    for part, weight in zip(parts, weights):
        own = _with_weights(conv, weight, None if total else conv.bias)
        term = graph.add(own, total or inner, part)
        total = graph.call(operator.add, term, total, term) if total else term
    assert total is not None
    return _supersede(graph, inner, node, total)


@torch.no_grad()
def simplify(graph: Graph) -> None:
    for rules in ((_fold_scaling, _fold_shortcut), (_hoist_pointwise,)):
        while sum(any(rule(graph, node) for rule in rules) for node in graph.nodes()):
            graph.prune()
