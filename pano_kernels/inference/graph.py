"""The graph that passes rewrite: `torch.fx` nodes of pure operators, with known shapes.

A node has only keyword arguments. Constants stand in them as tensors.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg

from pano_kernels.inference import shapes
from pano_kernels.inference.constants import Constants
from pano_kernels.inference.operators import bind, invoke, is_view
from pano_kernels.inference.shapes import described
from pano_kernels.ops.fused import FusedOp

Node = fx.Node
Value = Any  # a node, a constant tensor or a number
# Gives what replaces a node, or None to leave it.
Rule = Callable[["Graph", Node], Value | None]


class Refusal(ValueError):
    """The module does something that a graph cannot repeat."""


class Statistics(NamedTuple):
    """Of a GEMM's left operand, over the calibration batches."""

    qparams: tuple[float, float]
    means: tuple[float, ...]  # by channel


@dataclasses.dataclass(frozen=True)
class Options:
    bf16: bool = False
    int8: bool = False
    # The GEMMs that run in int8 on a CPU, by the keys of passes/quantize.py.
    quantized: Mapping[Hashable, Statistics] | None = None
    for_export: bool = False
    gpu_kernels: bool = True  # Without them, a GPU's fused layers run as their references.


class Graph:
    def __init__(self, constants: Constants, options: Options) -> None:
        self.fx, self.constants, self.options = fx.Graph(), constants, options
        self.inputs: list[Node] = []
        self.layers: tuple[str, ...] = ()  # that new nodes stand for
        self._created: list[Node] = []

    @property
    def nodes(self) -> list[Node]:
        return [each for each in self.fx.nodes if each.op == "call_function"]

    @property
    def outputs(self) -> list[Value]:
        return list(arguments(next(iter(reversed(self.fx.nodes))))["values"])

    def last_readers(self) -> dict[Node, Node]:
        return {source: node for node in self.fx.nodes for source in node.all_input_nodes}

    def add_input(self, like: Tensor, device: torch.device) -> Node:
        self.inputs.append(node := self.fx.placeholder("input"))
        node.meta.update(val=like, device=device, layers=())
        return node

    def finish(self, outputs: Sequence[Value]) -> None:
        self.fx.create_node("output", "output", kwargs={"values": list(outputs)})
        for node in reversed(self.nodes):
            if not node.users:
                self.fx.erase_node(node)

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Value:
        """A new node or, if no argument is a node, the result."""
        named = bind(target, *args, **kwargs)
        if not (sources := nodes_in(named)):
            return self.constants.derive(target, named, lambda: invoke(target, named))
        moved = named.get("device")
        device = moved if isinstance(moved, torch.device) else sources[0].meta["device"]
        result = shapes.infer(target, named, device)
        node = self.fx.create_node(
            "call_function", target, (), named, name=f"n{len(self._created)}"
        )
        node.meta.update(val=result, device=device, layers=self.layers, calls=())
        self._created.append(node)
        return node

    def changed(self, node: Node, /, **changes: Any) -> Value:
        """A new node like this one."""
        return self.call(node.target, **{**node.kwargs, **changes})

    def rewrite(self, *rules: Rule) -> None:
        """Applies the rules to each node in turn, until none matches."""
        while sum(any(self._apply(rule, node) for rule in rules) for node in self._living()):
            pass

    def _living(self) -> Iterator[Node]:
        return (each for each in self.nodes if not each._erased)

    def _apply(self, rule: Rule, node: Node) -> bool:
        first, self.layers = len(self._created), ()
        with self.fx.inserting_before(node):
            new = rule(self, node)
        erased: list[Node] = []
        if new is not None:
            for user in list(node.users):
                user.kwargs = map_arg(user.kwargs, lambda each: new if each is node else each)
            erased = self._erase(node)
        for each in reversed(self._created[first:]):
            for key in ("layers", "calls"):
                each.meta[key] = tuple(dict.fromkeys(x for old in erased for x in old.meta[key]))
            self._erase(each)
        return new is not None

    def _erase(self, node: Node) -> list[Node]:
        """If it is unused, with all that only it needed. Gives those of them that are no views."""
        if node.users or node._erased or node.op != "call_function":
            return []
        sources = node.all_input_nodes
        self.fx.erase_node(node)
        own = [] if is_view(node.target) else [node]
        return [*(x for each in sources for x in self._erase(each)), *own]


def arguments(node: Node) -> dict[str, Any]:
    return node.kwargs


def nodes_in(values: Any) -> list[Node]:
    found: list[Node] = []
    map_aggregate(values, lambda each: found.append(each) if isinstance(each, Node) else None)
    return found


def shape(value: Value) -> tuple[int, ...]:
    return tuple(getattr(described(value), "shape", ()))


def match(value: Value, *targets: Any) -> dict[str, Any]:
    """The arguments of a call of one of the targets, and else none."""
    return value.kwargs if isinstance(value, Node) and value.target in targets else {}


def match_sole(value: Value, *targets: Any) -> dict[str, Any]:
    """The same, if its result is read in one place only."""
    return match(value, *targets) if is_sole(value) else {}


def is_sole(value: Value) -> bool:
    if not isinstance(value, Node) or len(value.users) != 1:
        return False
    return nodes_in(next(iter(value.users)).kwargs).count(value) == 1


def has_constant(named: dict[str, Any], *names: str) -> bool:
    return not nodes_in([named.get(name) for name in names])


def device_of(value: Value) -> torch.device:
    return value.meta["device"] if isinstance(value, Node) else value.device


def dtype_of(value: Value) -> Any:
    return getattr(described(value), "dtype", None)


def is_float32_on_cpu(value: Value) -> bool:
    return dtype_of(value) == torch.float32 and device_of(value).type == "cpu"


def has_kernel(op: FusedOp, value: Value) -> bool:
    """Whether the op has one for the value's device and type."""
    return op.backend_for(device_of(value), dtype_of(value)) is not None
