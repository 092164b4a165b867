"""1×1, depthwise and 1×1 convolutions run as one kernel if what lies between them is large."""

import math
from typing import Any

from pano_kernels.inference.graph import Graph, Node, Value, is_sole, match, match_sole, shape
from pano_kernels.inference.passes.epilogue import steps
from pano_kernels.inference.passes.prologue import behind_norm
from pano_kernels.inference.shapes import layer_of
from pano_kernels.ops import fused

# In floats. A smaller hidden feature map stays in the cache anyway, and more weights do not.
_SMALLEST_HIDDEN, _MOST_WEIGHTS = 2**16, 2**20
EPILOGUE = "residual", "activation", "parameters", "final_activation", "final_parameters"


def _layer(value: Value, kind: str, inner: bool = True) -> dict[str, Any]:
    """The arguments of a convolution that `is_<kind>`. An inner one only has an activation."""
    conv = match(value, fused.conv2d)
    if not conv or not getattr(layer := layer_of(value), f"is_{kind}") or layer.has_prologue:
        return {}
    return conv if not inner or (is_sole(value) and steps(conv) in ([], ["activation"])) else {}


def _fused(graph: Graph, node: Node, **layers: dict[str, Any]) -> Value | None:
    """`layers` are some of expand, depthwise and project, of which `node` is the last."""
    (first_name, first), *_, (last_name, last) = layers.items()
    hidden = max(math.prod(shape(each["input"])) for each in list(layers.values())[1:])
    # Calibration holds for one graph, whatever the input's size.
    is_small = hidden < _SMALLEST_HIDDEN and graph.options.quantized is None
    if is_small or sum(each["weight"].numel() for each in layers.values()) > _MOST_WEIGHTS:
        return None
    named = {
        "input": first["input"],
        "bf16": first["bf16"],
        **{name: last[name] for name in EPILOGUE},
    }
    for name, each in layers.items():
        named |= {name: each["weight"], f"{name}_bias": each["bias"]}
        if name != last_name:
            named |= {f"{name}_{part}": each[part] for part in ("activation", "parameters")}
        if name == "depthwise":
            named |= {part: each[part] for part in ("stride", "padding", "dilation")}
    norm = match_sole(first["input"], fused.layer_norm)
    if first_name == "expand" and norm and not steps(norm):
        named |= behind_norm(graph, first, norm)
        named["expand"], named["expand_bias"] = named.pop("weight"), named.pop("bias")
    return graph.call(fused.inverted_residual, **named)


def block(graph: Graph, node: Node) -> Value | None:
    project = _layer(node, "pointwise", inner=False)
    depthwise = _layer(project.get("input"), "depthwise")
    expand = _layer(depthwise.get("input"), "pointwise")
    if not expand or len(expand["weight"]) < expand["weight"].shape[1]:
        return None
    return _fused(graph, node, expand=expand, depthwise=depthwise, project=project)


def _feed_forward(graph: Graph, node: Node) -> Value | None:
    project = _layer(node, "pointwise", inner=False)
    expand = _layer(project.get("input"), "pointwise")
    widens = expand and len(expand["weight"]) > expand["weight"].shape[1]
    return _fused(graph, node, expand=expand, project=project) if widens else None


def _expansion(graph: Graph, node: Node) -> Value | None:
    depthwise = _layer(node, "depthwise", inner=False)
    expand = _layer(depthwise.get("input"), "pointwise")
    widens = expand and len(expand["weight"]) > expand["weight"].shape[1]
    return _fused(graph, node, expand=expand, depthwise=depthwise) if widens else None


def _separable(graph: Graph, node: Node) -> Value | None:
    project = _layer(node, "pointwise", inner=False)
    depthwise = _layer(project.get("input"), "depthwise")
    return _fused(graph, node, depthwise=depthwise, project=project) if depthwise else None


RULES = block, _feed_forward, _expansion, _separable  # Each takes what the earlier ones left.
