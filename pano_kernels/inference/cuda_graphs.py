"""Replays a plan from a CUDA graph, which spares a GPU the wait for Python."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from pano_kernels.inference.replay import Replay

_WARM_UP_CALLS = 2  # Kernels are tuned and compiled in the first, which a capture forbids.


class CudaGraph:
    """Keeps the graph of the latest plan only, since each holds a frame's worth of memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._captured: Replay | None = None

    @torch.inference_mode(False)
    @torch.no_grad()
    def _capture(self, replay: Replay, inputs: Sequence[Tensor]) -> None:
        self._inputs, stream = [x.clone() for x in inputs], torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_CALLS):
                replay(self._inputs)
        torch.cuda.synchronize()
        self._graph, self._finished = torch.cuda.CUDAGraph(), torch.cuda.Event()
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._outputs = replay(self._inputs)

    def __call__(self, replay: Replay, inputs: Sequence[Tensor]) -> list[Tensor]:
        with self._lock, torch.cuda.device(inputs[0].device):
            if self._captured is not replay:
                self._captured = None
                self._capture(replay, inputs)
                self._captured = replay
            self._finished.wait()  # The last call may have been on another stream.
            for own, given in zip(self._inputs, inputs):
                own.copy_(given)
            self._graph.replay()
            results = [x.clone() for x in self._outputs]
            self._finished.record()
        return results
