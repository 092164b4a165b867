"""Says which kernel runs each layer."""

from typing import NamedTuple

from pano_kernels.inference.graph import Graph, Node, has_kernel
from pano_kernels.inference.memory import MemoryPlan
from pano_kernels.inference.operators import is_view, name_of
from pano_kernels.inference.shapes import layer_of
from pano_kernels.ops._core.registration import Op
from pano_kernels.ops.fused import FusedOp


class Step(NamedTuple):
    layers: tuple[str, ...]  # as `named_modules` calls them; "" is the module's own `forward`
    operator: str
    kernel: str | None  # what ours does, or None where PyTorch's runs
    reason: str | None  # why there is none

    def __str__(self) -> str:
        what = f"PyTorch's, since {self.reason}" if self.kernel is None else self.kernel
        return f"{shortened(self.layers)}: {self.operator}" + f" ({what})" * bool(what)


def shortened(layers: tuple[str, ...]) -> str:
    """A parent's name is left out where its parts stand."""
    own = [
        x for x in layers if not any(y != x and y.startswith(f"{x}." if x else "") for y in layers)
    ]
    return ", ".join(own) or "forward"


class Explanation(list[Step]):
    """The steps of a call, in order."""

    def __str__(self) -> str:
        ours = sum(each.kernel is not None for each in self)
        return "\n".join([*map(str, self), f"{ours} of {len(self)} steps run on pano_kernels."])

    __repr__ = __str__


def explain_node(node: Node, in_place: bool = False, unfused: str | None = None) -> Step:
    kernel, reason = None, node.meta.get("unfused")
    if isinstance(node.target, FusedOp):
        is_served = node.kwargs.get("output_qparams") or has_kernel(node.target, node)
        reason = reason or (None if is_served else "it has no kernel here")
        kernel = None if reason else ", ".join(filter(None, layer_of(node).describe()))
    elif isinstance(node.target, Op):
        kernel = ""
    elif in_place and not unfused:
        kernel = "in place"
    else:
        reason = unfused or node.meta.get("declined", "no kernel has this operator")
    return Step(node.meta["layers"], name_of(node.target), kernel, reason)


def explain_graph(graph: Graph, memory: MemoryPlan, unfused: str | None) -> Explanation:
    """`unfused` is why no layer of the graph was fused."""
    launched = (node for node in graph.nodes if not is_view(node.target))
    return Explanation(explain_node(x, memory.holds(x), unfused) for x in launched)
