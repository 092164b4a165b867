"""A graph after some passes, as a module for an exporter to trace."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx.node import map_arg

from pano_kernels.inference import passes
from pano_kernels.inference.constants import Constants
from pano_kernels.inference.graph import Graph, Node, Options, Refusal
from pano_kernels.inference.operators import invoke, restrided
from pano_kernels.inference.plan import Plan, isolated
from pano_kernels.inference.signature import Placeholder
from pano_kernels.inference.snapshot import tensors_of


class _Scope(nn.Module):
    """Stands where a layer did, so that the exporter names its nodes after that layer."""

    def forward(self, work: Any) -> Any:
        return work()

    def inner(self, path: str) -> "_Scope":
        scope: Any = self
        for name in filter(None, path.split(".")):
            scope = scope._modules.setdefault(name, _Scope())
        return scope


class _Simplified(nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph, self.module = graph, _Scope()
        self._scopes = {
            node: self.module.inner(next(iter(node.meta["layers"]), "")) for node in graph.nodes
        }

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        values: dict[Node, Any] = dict(zip(self._graph.inputs, inputs))
        for node, scope in self._scopes.items():
            operands: Any = map_arg(node.kwargs, values.__getitem__)
            values[node] = scope(lambda node=node, operands=operands: invoke(node.target, operands))
        return [values[x] if isinstance(x, Node) else x for x in self._graph.outputs]


def simplified(
    module: nn.Module, inputs: Sequence[Tensor], int8: bool,
    rewrite: Callable[[Graph], None] = passes.simplify,
) -> nn.Module:  # fmt: skip
    """For these shapes only, with its results in a list. A Refusal if it would not export."""
    constants, options = Constants(), Options(int8=int8, for_export=True, gpu_kernels=False)
    call: Any = tuple(map(Placeholder.of, inputs)), {}
    for each in tensors_of(module):
        constants.own(each)
    graph = isolated(lambda: Plan(module, call, constants, options, rewrite)).graph
    if any(node.target is restrided for node in graph.nodes):
        raise Refusal("it writes through a view, or calls an operator that depends on strides")
    return _Simplified(graph)
