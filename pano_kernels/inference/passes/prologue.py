"""What a kernel does to its input as it reads it: padding, gates, norms and activations."""

from typing import Any

from torch import Tensor

from pano_kernels.inference.graph import Graph, Node, Value, device_of, match, match_sole, shape
from pano_kernels.inference.operators import aten
from pano_kernels.inference.passes.epilogue import steps
from pano_kernels.inference.shapes import layer_of
from pano_kernels.ops import fused


def _padding(graph: Graph, node: Node) -> Value | None:
    """Zeros around a convolution's input, as TensorFlow's "same" adds them."""
    conv = match(node, fused.conv2d)
    pad = match(conv.get("input"), aten.pad.default, aten.constant_pad_nd.default)
    if (
        not pad
        or pad.get("mode", "constant") != "constant"
        or pad["value"]
        or layer_of(node).has_prologue
    ):
        return None
    sides: list[int] = [*pad["pad"], 0, 0]
    if any(sides[4:]) or min(sides) < 0:
        return None
    left, right, top, bottom = sides[:4]
    padding = [own + added for own, added in zip(conv["padding"], (top, left, bottom, right))]
    return graph.changed(node, input=pad["input"], padding=padding)


def _pointwise(graph: Graph, node: Node) -> Value | None:
    """Squeeze-and-excite's gate, or the BatchNorm and ReLU of a pre-activated block."""
    affine = match_sole(match(node, fused.conv2d).get("input"), fused.affine)
    if (
        not affine
        or steps(affine)[0] not in ("scale", "shift")
        or {"residual", "final_activation"} & {*steps(affine)}
    ):
        return None
    if not (layer := layer_of(node)).is_pointwise or layer.has_prologue:
        return None
    moved = {name: affine[name] for name in ("input", "scale", "shift")}
    return graph.changed(
        node, **moved, input_activation=affine["activation"], input_parameters=affine["parameters"]
    )


def _average(graph: Graph, node: Node) -> Value | None:
    """An average of normalized pixels is the normalized average."""
    pool = match(node, fused.pool2d)
    affine = match_sole(pool.get("input"), fused.affine)
    if (
        not affine
        or pool["kind"] not in ("average", "adaptive average")
        or steps(pool, ("scale", "shift"))
    ):
        return None
    if not all(
        name in ("scale", "shift") and shape(affine[name])[2:] == (1, 1) for name in steps(affine)
    ):
        return None
    return graph.changed(node, **{name: affine[name] for name in ("input", "scale", "shift")})


def _scaled_columns(weight: Tensor, gains: Tensor) -> Tensor:
    return weight * gains[:, None, None]


def _shifted_bias(weight: Tensor, bias: Tensor | None, shifts: Tensor) -> Tensor:
    return weight.flatten(1) @ shifts + (0 if bias is None else bias)


def behind_norm(graph: Graph, conv: dict[str, Any], norm: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a pointwise convolution that takes a LayerNorm's weights into its own."""
    return {
        "input": norm["input"],
        "epsilon": norm["epsilon"],
        "weight": graph.call(_scaled_columns, conv["weight"], norm["weight"]),
        "bias": graph.call(_shifted_bias, conv["weight"], conv["bias"], norm["bias"]),
    }


def layer_norm(graph: Graph, node: Node) -> Value | None:
    """On a GPU, where it saves a launch, if only pointwise convolutions read it."""
    x: Value = match(node, fused.conv2d).get("input")

    def takes_it(user: Node) -> bool:
        if match(user, fused.conv2d).get("input") is not x or user.kwargs["residual"] is x:
            return False
        return layer_of(user).is_pointwise and not layer_of(user).has_prologue

    norm = match(x, fused.layer_norm)
    if not norm or steps(norm) or device_of(node).type == "cpu" or not all(map(takes_it, x.users)):
        return None
    return graph.changed(node, **behind_norm(graph, node.kwargs, norm))


RULES = _padding, _pointwise, _average
