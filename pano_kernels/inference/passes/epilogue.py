"""Activations, residuals and scales join the kernel whose result they read."""

import itertools
from typing import Any

from pano_kernels.inference.graph import Graph, Node, Value, is_sole, match, match_sole
from pano_kernels.inference.operators import aten
from pano_kernels.ops import fused
from pano_kernels.ops.fused.definition import has_epilogue

# In the order in which a kernel does them.
_STEPS = "scale", "shift", "activation", "residual", "final_activation"
_PARAMETERS = {"activation": "parameters", "final_activation": "final_parameters"}


def steps(given: dict[str, Any], steps: tuple[str, ...] = _STEPS) -> list[str]:
    """Those that a fused op's arguments ask for."""
    return [name for name in steps if given.get(name) is not None and given.get(name) != ""]


def _open_steps(value: Value) -> tuple[str, ...]:
    """Those that its kernel could still add."""
    if not (is_sole(value) and has_epilogue(value.target)):
        return ()
    # A convolution's scale and shift come before its GEMM.
    own = _STEPS if value.target in (fused.affine, fused.pool2d) else _STEPS[2:]
    taken = steps(value.kwargs, own)
    return own[own.index(taken[-1]) + 1 :] if taken else own


def _absorb(graph: Graph, node: Node) -> Value | None:
    if not (given := match(node, fused.affine)):
        return None
    wanted, orders = steps(given), [given]
    if wanted[0] == "residual" and isinstance(given["residual"], Node):
        swapped = {**given, "input": given["residual"], "residual": given["input"]}
        orders = sorted([given, swapped], key=lambda each: each["input"], reverse=True)
    for each in orders:
        free = _open_steps(each["input"])
        names = {step: step for step in wanted}
        if wanted == ["activation"] and "activation" not in free:
            names = {"activation": "final_activation"}
        if {*names.values()} <= {*free}:
            names |= {
                _PARAMETERS[old]: _PARAMETERS[new]
                for old, new in names.items()
                if old in _PARAMETERS
            }
            return graph.changed(each["input"], **{new: each[old] for old, new in names.items()})
    return None


def recognize_silu(graph: Graph, node: Node) -> Value | None:
    """x · sigmoid(x), written out."""
    for x, gate in itertools.permutations(match(node, aten.mul.Tensor).values(), 2):
        if match_sole(gate, aten.sigmoid.default).get("input") is x and isinstance(x, Node):
            return graph.call(aten.silu.default, x) if x.meta["val"].is_floating_point() else None
    return None


RULES = (_absorb,)
