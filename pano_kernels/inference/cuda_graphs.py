"""Replays a plan from a CUDA graph, which spares a GPU the wait for Python."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pano_kernels.inference.gpu_replay import GpuReplay


class Casts(NamedTuple):
    """Floating-point inputs become `inner`, and results of that type become `outer`."""

    inner: torch.dtype
    outer: torch.dtype

    def input(self, x: Tensor, copy: bool = False) -> Tensor:
        return x.to(self.inner if x.is_floating_point() else x.dtype, copy=copy)

    def result(self, x: Tensor, copy: bool = False) -> Tensor:
        return x.to(self.outer if x.dtype == self.inner else x.dtype, copy=copy)


class CudaGraph:
    """Keeps the graph of the latest plan only, since each holds a frame's worth of memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._captured: GpuReplay | None = None

    @torch.inference_mode(False)
    @torch.no_grad()
    def _capture(self, replay: GpuReplay, inputs: list[Tensor]) -> None:
        self._inputs, stream = inputs, torch.cuda.Stream(priority=-1)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # Libraries tune and set up here, which a capture forbids.
            replay.forked(self._inputs)
        torch.cuda.synchronize()
        self._graph, self._finished = torch.cuda.CUDAGraph(), torch.cuda.Event()
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._outputs = replay.forked(self._inputs)

    def __call__(
        self, replay: GpuReplay, inputs: Sequence[Tensor], casts: Casts | None
    ) -> list[Tensor]:
        """The copies into and out of the graph's own memory are also the casts."""
        with self._lock, torch.cuda.device(inputs[0].get_device()):
            if self._captured is not replay:
                self._captured = None
                with torch.inference_mode(False):
                    copies = [casts.input(x, True) if casts else x.clone() for x in inputs]
                self._capture(replay, copies)
                self._captured = replay
            stream = torch.cuda.current_stream()
            self._finished.wait(stream)  # The last call may have been on another stream.
            for own, given in zip(self._inputs, inputs):
                own.copy_(given)
            self._graph.replay()
            results = [casts.result(x, True) if casts else x.clone() for x in self._outputs]
            self._finished.record(stream)
        return results
