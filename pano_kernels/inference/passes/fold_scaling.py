"""A BatchNorm, or a constant for each channel, joins the weights of the layer before it."""

import torch
from torch import Tensor

from pano_kernels.inference.graph import Graph, Node, Value, has_constant, is_sole, shape
from pano_kernels.inference.operators import aten, is_op
from pano_kernels.inference.passes import patterns

_OWN_LAYERS = "deform_conv2d", "deform_mlp", "fused_deform_layer"


def _by_channel(value: Value, default: float, channels: int, like: Tensor) -> Tensor:
    wide = torch.promote_types(like.dtype, torch.float32)
    values = torch.as_tensor(default if value is None else value, dtype=wide, device=like.device)
    return values.flatten().expand(channels)


def _weight(weight: Tensor, scale: Value, transposed_groups: int) -> Tensor:
    if not transposed_groups:
        scale = _by_channel(scale, 1, len(weight), weight)
        return (weight * scale.view(-1, *[1] * (weight.dim() - 1))).to(weight.dtype)
    scale = _by_channel(scale, 1, weight.shape[1] * transposed_groups, weight)
    scale = scale.view(transposed_groups, -1).repeat_interleave(len(weight) // transposed_groups, 0)
    return (weight * scale[..., None, None]).to(weight.dtype)


def _bias(bias: Tensor | None, scale: Value, shift: Value, channels: int, like: Tensor) -> Tensor:
    bias, scale, shift = (
        _by_channel(x, default, channels, like)
        for x, default in ((bias, 0), (scale, 1), (shift, 0))
    )
    return (bias * scale + shift).to(like.dtype)


def fold(graph: Graph, node: Node) -> Value | None:
    affine = patterns.affine(graph, node)
    if not (affine and affine.is_constant_by_channel and is_sole(layer := affine.input)):
        return None
    if not (is_op(layer, *_OWN_LAYERS) or layer.target is aten.convolution.default):
        return None
    if not has_constant(given := dict(layer.kwargs), "weight", "bias"):
        return None
    weight, groups = given["weight"], given["groups"] if given.get("transposed") else 0
    bias = graph.call(_bias, given["bias"], affine.scale, affine.shift, shape(node)[1], weight)
    if affine.scale is not None:
        weight = graph.call(_weight, weight, affine.scale, groups)
    return graph.changed(layer, weight=weight, bias=bias)
