"""Spreads a graph over CUDA streams, so that branches fill what small kernels leave of a GPU."""

from typing import NamedTuple

from pano_kernels.inference.graph import Graph, Node, nodes_in
from pano_kernels.inference.memory import root

_MOST_STREAMS = 8


class Step(NamedTuple):
    node: Node
    stream: int
    waits: list[Node]  # on other streams
    spent: list[Node]  # whose memory may be used again after it


class Schedule:
    """The critical path stays on one stream. Sets of nodes are bit masks, by place in the graph."""

    def __init__(self, graph: Graph) -> None:
        nodes = graph.nodes
        self._bit = {node: 1 << index for index, node in enumerate(nodes)}
        self._remaining: dict[Node, int] = {}  # the longest path to a result
        for node in reversed(nodes):
            self._remaining[node] = 1 + max(self._remaining.get(each, 0) for each in node.users)
        self._stream: dict[Node, int] = {}
        self._done: dict[Node, int] = {}  # what has ended when a node has
        self._tails: list[Node] = []
        self.steps = [self._place(node) for node in nodes]
        self.streams = len(self._tails)
        self._free(nodes, {root(each) for each in nodes_in(graph.outputs)})

    def _choose(self, node: Node, sources: list[Node]) -> int:
        def heir(source: Node) -> Node:
            return max(source.users, key=lambda each: self._remaining.get(each, 0))

        if own := [i for i, x in enumerate(self._tails) if x in sources and heir(x) is node]:
            return own[0]
        ended = [
            i
            for i, x in enumerate(self._tails)
            if heir(x) in self._stream and any(self._done[each] & self._bit[x] for each in sources)
        ]
        if ended or len(self._tails) < _MOST_STREAMS:
            return ended[0] if ended else len(self._tails)
        return self._stream[sources[0]] if sources else 0

    def _place(self, node: Node) -> Step:
        sources = [each for each in node.all_input_nodes if each in self._bit]
        stream = self._stream[node] = self._choose(node, sources)
        done, waits = self._done[self._tails[stream]] if stream < len(self._tails) else 0, []
        for each in sorted(sources, reverse=True):
            if not done & self._bit[each]:
                waits.append(each)
                done |= self._done[each]
        self._done[node] = done | self._bit[node]
        self._tails[stream : stream + 1] = [node]
        return Step(node, stream, waits, [])

    def _free(self, nodes: list[Node], results: set[Node]) -> None:
        """The allocator gives memory back to its own stream, which must have seen each read end."""
        sharing: dict[Node, list[Node]] = {}
        for node in nodes:
            sharing.setdefault(root(node), []).append(node)
        for owner, views in sharing.items():
            if owner in results:
                continue
            readers = sum({self._bit[user] for each in views for user in each.users})
            # A view may be a copy, which its own stream owns.
            streams, safe = {self._stream[each] for each in views}, set()
            for step in self.steps[readers.bit_length() - 1 :]:
                if self._done[step.node] & readers == readers:
                    safe.add(step.stream)
                if streams <= safe:
                    step.spent.extend(views)
                    break
