"""What several passes recognize among ATen's operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pano_kernels.inference.graph import Graph, Node, Value, has_constant, match, shape
from pano_kernels.inference.operators import aten
from pano_kernels.inference.shapes import described

RESIZES = aten.upsample_bilinear2d.vec, aten.upsample_nearest2d.vec
ARITHMETIC = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor
# Each one's name among the fused ops' activations, and its arguments that are parameters.
ACTIVATIONS: dict[Any, tuple[str, ...]] = {
    aten.relu.default: ("relu",),
    aten.leaky_relu.default: ("prelu", "negative_slope"),
    aten.prelu.default: ("prelu", "weight"),
    aten.hardtanh.default: ("clamp", "min_val", "max_val"),
    aten.clamp.default: ("clamp", "min", "max"),
    aten.gelu.default: ("gelu",),
    aten.silu.default: ("silu",),
    aten.hardswish.default: ("hardswish",),
    aten.sigmoid.default: ("sigmoid",),
    aten.hardsigmoid.default: ("hardsigmoid",),
    aten.tanh.default: ("tanh",),
    aten.elu.default: ("elu", "alpha"),
    aten.mish.default: ("mish",),
}


def pair(values: Sequence[int]) -> list[int]:
    return [values[0], values[-1]]


def convolution(value: Value) -> dict[str, Any]:
    """The arguments of a 2D convolution that has constant weights, and is not transposed."""
    conv = match(value, aten.convolution.default)
    fits = conv and not conv["transposed"] and len(shape(value)) == 4
    return conv if fits and has_constant(conv, "weight", "bias") else {}


def pointwise(value: Value) -> dict[str, Any]:
    conv = convolution(value)
    plain = conv and {*conv["weight"].shape[2:], *conv["stride"], conv["groups"]} == {1}
    return conv if plain and not any(conv["padding"]) else {}


def summands(value: Value) -> list[Node]:
    """Of a sum of two nodes of its own shape and type."""
    add = match(value, aten.add.Tensor)
    parts = [add["input"], add["other"]] if add and add["alpha"] == 1 else []
    return parts if all(is_like(each, value) for each in parts) else []


def concatenated(value: Value) -> list[Node]:
    """The feature maps that it joins along their channels."""
    cat = match(value, aten.cat.default)
    if not cat or len(shape(value)) != 4 or cat["dim"] % 4 != 1:
        return []
    dtype = described(value).dtype
    fits = (
        isinstance(x, Node) and described(x).dtype == dtype and described(x).numel()
        for x in cat["tensors"]
    )
    return list(cat["tensors"]) if all(fits) else []


def columns(value: Value) -> tuple[Node, range] | None:
    """What it slices along the last axis, and the positions that it takes."""
    given = match(value, aten.slice.Tensor)
    if not given or (given["dim"] + 1) % len(shape(value)):
        return None
    taken = slice(given["start"], given["end"], given["step"])
    return given["input"], range(shape(given["input"])[-1])[taken]


def resizes_by_size(node: Node) -> bool:
    """Whether a resize samples where it would if it had been given its size, not a scale factor."""
    given = match(node, *RESIZES)
    axes = zip(given["scale_factors"] or (), shape(given["input"])[2:], shape(node)[2:])
    return given.get("align_corners") or all(scale * old == new for scale, old, new in axes)


def is_like(value: Value, node: Node) -> bool:
    return (
        isinstance(value, Node)
        and shape(value) == shape(node)
        and described(value).dtype == described(node).dtype
    )


class Affine(NamedTuple):
    """input · scale + shift, where None is left out."""

    input: Node
    scale: Value = None
    shift: Value = None

    @property
    def is_constant_by_channel(self) -> bool:
        return all(
            not isinstance(each, Node) and {*shape(each)[-2:], *shape(each)[:-3]} <= {1}
            for each in (self.scale, self.shift)
        )


def _batch_norm(
    weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(mean.dtype, torch.float32)
    scale = (variance.to(wide) + eps).rsqrt() * (1 if weight is None else weight)
    return scale[:, None, None], ((0 if bias is None else bias) - mean * scale)[:, None, None]


def _reciprocal(value: Value) -> Tensor:
    return 1 / torch.as_tensor(value, dtype=torch.float64)


def _times(value: Value, factor: float) -> Value:
    return value * factor


def affine(graph: Graph, node: Node) -> Affine | None:
    """A BatchNorm, or arithmetic that keeps the shape and type of a feature map."""
    if len(shape(node)) != 4 or not described(node).is_floating_point():
        return None
    if norm := match(node, aten.batch_norm.default):
        names = "weight", "bias", "running_mean", "running_var"
        if norm["training"] or not has_constant(norm, *names):
            return None
        return Affine(norm["input"], *graph.call(_batch_norm, *map(norm.get, names), norm["eps"]))
    if not (given := match(node, *ARITHMETIC)):
        return None
    x, other, factor = given["input"], given["other"], given.get("alpha", 1)
    if node.target in (aten.add.Tensor, aten.mul.Tensor) and factor == 1:
        x, other = (x, other) if is_like(x, node) else (other, x)
    elif isinstance(other, Node):
        is_difference = node.target is aten.sub.Tensor and is_like(other, node)
        return Affine(other, -factor, x) if is_difference else None
    elif node.target is aten.div.Tensor:
        other = graph.call(_reciprocal, other)
    else:
        other = graph.call(_times, other, -factor if node.target is aten.sub.Tensor else factor)
    if not is_like(x, node):
        return None
    scales = node.target in (aten.mul.Tensor, aten.div.Tensor)
    return Affine(x, other) if scales else Affine(x, None, other)
