"""Turns runs of plain layers into the fused layers of `pano_kernels.nn.fused`."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from pano_kernels.nn import fused
from pano_kernels.nn.deform import PredictingLayer
from pano_kernels.nn.units import resize
from pano_models.networks.mit import ChannelNorm, attend
from pano_models.optimization.graph import (
    Graph,
    is_depthwise,
    is_plain,
    is_pointwise,
    joined_maps,
    operands,
    reader,
    source,
)  # fmt: skip


def _only_user(node: fx.Node | None) -> fx.Node | None:
    return next(iter(node.users)) if node is not None and len(node.users) == 1 else None


def _feed_forward(graph: Graph, node: fx.Node, dtype: torch.dtype) -> None:
    """Around a depthwise `node`."""
    depthwise = graph.module(node, nn.Conv2d)
    if depthwise is None or not is_depthwise(depthwise):
        return
    first, last = source(node), _only_user(node)
    activation = graph.module(last, nn.Module)
    activation, last = (
        (activation, _only_user(last)) if fused.is_activation(activation) else (None, last)
    )
    expand, project = graph.module(first, nn.Conv2d), graph.module(last, nn.Conv2d)
    if not (
        expand
        and project
        and last
        and _only_user(first)
        and is_pointwise(expand)
        and is_pointwise(project)
    ):
        return
    norm = graph.module(source(first), ChannelNorm) if _only_user(source(first)) else None
    layer = fused.FeedForward(norm, expand, depthwise, activation, project, dtype=dtype)
    graph.replace(last, graph.add(layer, last, source(source(first) if norm else first)))


def _before_unpooling(graph: Graph) -> set[fx.Node]:
    """Flat areas tie in ENet's pooling, and which pixel wins shows in the result."""
    found: set[fx.Node] = set()
    for node in reversed(graph.fx.nodes):
        with_indices = getattr(graph.module(node, nn.MaxPool2d), "return_indices", False)
        if node in found or with_indices or node.target is F.max_pool2d_with_indices:
            found.update(node.all_input_nodes)
    return found


def _single(
    graph: Graph, node: fx.Node, dtype: torch.dtype, keeps_ties: bool
) -> tuple[Any, ...] | None:
    """The fused layer for one node, and its arguments."""
    layer, arguments = graph.module(node, nn.Module), (*node.args, *node.kwargs.values())
    if isinstance(layer, nn.Conv2d) and is_plain(layer) and layer.groups == 1:
        return fused.Convolution(layer, dtype=dtype, keeps_ties=keeps_ties), *arguments
    if isinstance(layer, nn.ConvTranspose2d) and (layer.groups, layer.dilation) == (1, (1, 1)):
        return fused.TransposedConvolution(layer, dtype=dtype), *arguments
    if isinstance(layer, PredictingLayer):
        return fused.Deformable(layer, dtype=dtype), *arguments
    if isinstance(layer, ChannelNorm):
        return fused.Norm(layer), *arguments
    if isinstance(layer, nn.BatchNorm2d) and layer.running_var is not None:
        return fused.Scale(layer), *arguments
    if isinstance(layer, nn.MaxPool2d) and layer.dilation == 1 and not layer.return_indices:
        return fused.Pool(layer), *arguments
    if isinstance(layer, nn.AvgPool2d) and not (layer.count_include_pad or layer.divisor_override):
        norm = graph.module(source(node), nn.GroupNorm)
        if norm and norm.num_groups == 1 and norm.affine:
            return fused.Pool(norm, layer), source(source(node))
        return fused.Pool(layer), *arguments
    if node.target is attend and dtype == torch.bfloat16:
        return fused.PairedAttention(), *arguments
    if node.target is resize:
        return fused.Resize(), *(*arguments, True)[:3]
    if pair := operands(node, operator.mul):
        return fused.Scale(), *(pair if graph.constant(pair[0]) is None else pair[::-1])
    return None


def _open_end(graph: Graph, node: fx.Node, user: fx.Node) -> fused.Fused | None:
    layer = graph.module(node, fused.Fused)
    is_open = layer and layer.takes_activation and layer.after is None
    return layer if is_open and reader(node) is user else None


def _absorb(graph: Graph, node: fx.Node) -> None:
    """An activation or a sum joins the fused layer that it follows."""
    if fused.is_activation(activation := graph.module(node, nn.Module)):
        inner = source(node)
        if layer := _open_end(graph, inner, node):
            if layer.before is None and "residual" not in inner.kwargs:
                layer.before = activation
                graph.replace(node, inner)
            elif layer.takes_residual and isinstance(activation, fused.RECTIFIERS):
                layer.after = activation
                graph.replace(node, inner)
    elif pair := operands(node, operator.add):
        for inner, other in sorted((pair, pair[::-1]), reverse=True):
            layer = _open_end(graph, inner, node)
            if layer and layer.takes_residual and _only_user(inner) and not inner.kwargs:
                node.prepend(inner)
                inner.kwargs = {"residual": other}
                graph.replace(node, inner)
                return
        graph.replace(node, graph.add(fused.Scale(), node, pair[0], residual=pair[1]))


def fuse(graph: Graph, dtype: torch.dtype) -> None:
    for node in graph.nodes():
        _feed_forward(graph, node, dtype)
    graph.prune()
    tied = _before_unpooling(graph)
    for node in graph.nodes():
        if found := _single(graph, node, dtype, node in tied):
            graph.replace(node, graph.add(found[0], node, *found[1:]))
        elif maps := joined_maps(node):
            graph.replace(node, graph.call(fused.join_channels, node, maps))
    graph.prune()
    for node in graph.nodes():
        _absorb(graph, node)
