"""Runs a graph on a GPU: fused layers without the dispatcher, and branches side by side."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pano_kernels.inference.graph import Graph, Node, device_of, dtype_of
from pano_kernels.inference.replay import Replay, Step, Values
from pano_kernels.inference.shapes import described
from pano_kernels.inference.streams import Schedule
from pano_kernels.ops._core.recording import recorded
from pano_kernels.ops._core.registration import on_device_of
from pano_kernels.ops.fused import FusedOp


def gpu_backend(node: Node) -> str | None:
    """The backend whose fused kernel runs it on a GPU."""
    if not isinstance(node.target, FusedOp) or device_of(node).type == "cpu":
        return None
    is_unfused = "unfused" in node.meta
    return None if is_unfused else node.target.backend_for(device_of(node), dtype_of(node))


class GpuReplay(Replay):
    def __init__(self, graph: Graph, likes: Sequence[Tensor]) -> None:
        self._graph = graph
        super().__init__(graph, likes)

    def _step(self, node: Node) -> Step:
        if not (backend := gpu_backend(node)):
            return super()._step(node)
        op: Any = node.target
        launch, like, device = op.gpu_launch(backend), described(node), device_of(node)
        names = [name for name, x in node.kwargs.items() if isinstance(x, Node)]
        sources: list[Any] = [node.kwargs[name] for name in names]
        seen: dict[Any, Any] = {}

        def run(operands: list[Tensor]) -> list[Tensor]:
            output = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
            launch(op.layer(**{**node.kwargs, **dict(zip(names, operands))}), output)
            return [output]

        def step(values: Values) -> None:
            operands = [values[x] for x in sources]
            with on_device_of(operands[0]):
                if backend == "triton":
                    (values[node],) = recorded(None, operands, lambda: run(operands), seen)
                else:
                    (values[node],) = run(operands)

        return step

    @functools.cached_property
    def _schedule(self) -> Schedule:
        return Schedule(self._graph)

    def forked(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """On several streams. That pays only in a CUDA graph, which records just the order."""
        main, values = torch.cuda.current_stream(), dict(zip(self._inputs, inputs))
        streams = [main, *(torch.cuda.Stream() for _ in range(self._schedule.streams - 1))]
        for side in streams[1:]:
            side.wait_stream(main)
        events: dict[Node, torch.Event] = {}
        for node, stream, waits, spent in self._schedule.steps:
            with torch.cuda.stream(streams[stream]):
                for each in waits:
                    events[each].wait()
                self._step(node)(values)
                events[node] = streams[stream].record_event()
            for each in spent:
                del values[each]
        for side in streams[1:]:
            main.wait_stream(side)
        return self._results(values)
