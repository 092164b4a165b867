"""Plans where each kernel's result lies, in one arena whose bytes are used again and again."""

import collections
import math

import torch
from torch import Tensor

from pano_kernels.inference.graph import Graph, Node, Value, device_of, dtype_of, shape
from pano_kernels.inference.operators import is_view
from pano_kernels.inference.passes.patterns import concatenated
from pano_kernels.ops.fused import FusedOp
from pano_kernels.ops.fused.definition import has_epilogue

_ALIGNMENT = 16  # floats


def root(value: Value) -> Value:
    """What owns its memory."""
    while isinstance(value, Node) and is_view(value.target):
        value = value.all_input_nodes[0]
    return value


def is_concatenation(node: Node) -> bool:
    is_served = dtype_of(node) in (torch.float32, torch.uint8) and device_of(node).type == "cpu"
    return bool(concatenated(node)) and is_served


def _floats(buffer: Node) -> int:
    floats = -(-math.prod(shape(buffer)) * dtype_of(buffer).itemsize // 4)
    return floats + -floats % _ALIGNMENT


class MemoryPlan:
    """A buffer is a channels-last feature map, named by a node that fills it."""

    def __init__(self, graph: Graph) -> None:
        nodes, results = graph.nodes, {id(root(each)) for each in graph.outputs}
        self._first = {node: index for index, node in enumerate(nodes)}
        self._last = dict(self._first)
        for node in nodes:
            self._last.update({root(each): self._first[node] for each in node.all_input_nodes})
        # A call's results must outlive it.
        placed = [
            node
            for node in nodes
            if id(node) not in results
            and (isinstance(node.target, FusedOp) or is_concatenation(node))
        ]
        self._within = {node: (node, 0) for node in placed}  # a buffer, and its first channel there
        self._nest_parts(placed)
        self._overwrite_residuals(placed)
        self._offsets: dict[Node, int] = {}
        self.floats = 0
        self._pack()

    def holds(self, node: Node) -> bool:
        return node in self._within

    def place(self, node: Node, arena: Tensor) -> Tensor:
        buffer, channel = self._within[node]
        _, channels, height, width = shape(buffer)
        strides = height * width * channels, 1, width * channels, channels
        memory = arena[self._offsets[buffer] :].view(dtype_of(node))[channel:]
        return memory.as_strided(shape(node), strides)

    def _nest_parts(self, placed: list[Node]) -> None:
        """Kernels write a concatenation's parts where they belong."""
        for node in reversed(placed):
            buffer, channel = self._within[node]
            for part in concatenated(node):
                takes_any_layout = has_epilogue(part.target) or is_concatenation(part)
                if takes_any_layout and self._within.get(part) == (part, 0):
                    self._within[part] = buffer, channel
                channel += shape(part)[1]

    def _overwrite_residuals(self, placed: list[Node]) -> None:
        """A sum takes the place of a residual that nothing reads later, which is in the cache."""
        shared = {buffer for node, (buffer, _) in self._within.items() if node is not buffer}
        for node in placed:
            residual = node.kwargs.get("residual")
            if not isinstance(residual, Node) or residual not in self._within:
                continue
            if dtype_of(residual) != dtype_of(node):
                continue
            others = [
                root(x)
                for name, x in node.kwargs.items()
                if name != "residual" and isinstance(x, Node)
            ]
            buffer = self._within[residual][0]
            is_free = self._last[residual] == self._first[node] and residual not in others
            if is_free and not {buffer, self._within[node][0]} & shared:
                self._within[node] = buffer, 0

    def _pack(self) -> None:
        """The largest first, each at the lowest offset that is free while it lives."""
        steps: dict[Node, list[int]] = collections.defaultdict(list)
        for node, (buffer, _) in self._within.items():
            steps[buffer] += self._first[node], self._last[node]
        taken: list[tuple[int, int, int, int]] = []
        for buffer in sorted(steps, key=lambda each: -_floats(each)):
            size, offset = _floats(buffer), 0
            first, last = min(steps[buffer]), max(steps[buffer])
            for start, end, _, _ in sorted(x for x in taken if x[2] <= last and x[3] >= first):
                if offset + size <= start:
                    break
                offset = max(offset, end)
            taken.append((offset, offset + size, first, last))
            self._offsets[buffer], self.floats = offset, max(self.floats, offset + size)
