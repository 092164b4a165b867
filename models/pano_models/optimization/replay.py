"""Replays a network from a CUDA graph, which spares a GPU the wait for Python."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_WARM_UP_CALLS = 2  # Kernels are tuned and compiled in the first, which a capture forbids.


class Replay:
    """Keeps the graph of the latest shape only, since each holds a frame's worth of memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._key: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, ()

    @torch.inference_mode(False)
    @torch.no_grad()
    def _capture(self, function: Callable[[Tensor], Tensor], x: Tensor) -> None:
        self._input, stream = x.clone(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_CALLS):
                function(self._input)
        torch.cuda.synchronize()
        self._graph, self._finished = torch.cuda.CUDAGraph(), torch.cuda.Event()
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._output = function(self._input)

    def __call__(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        with self._lock, torch.cuda.device(x.device):
            if self._key != (key := (x.shape, x.dtype, x.device)):
                self._key = None
                self._capture(function, x)
                self._key = key
            self._finished.wait()  # The last call may have been on another stream.
            self._input.copy_(x)
            self._graph.replay()
            result = self._output.clone()
            self._finished.record()
        return result
