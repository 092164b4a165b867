"""Replays a frame's GPU work from a CUDA graph, for as long as frames keep their size."""

import copy
import dataclasses
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pano_kernels.ops._core import backends
from pano_models.networks.segmenter import Preprocessing, Segmenter, check_finite
from pano_models.optimization import Frozen

Work = Callable[[Sequence[Tensor]], list[Tensor]]

# An override of one of these may wait for the GPU, or keep state, and a graph repeats neither.
_STEPS = "coarse_logits", "predict", "predict_with_uncertainty", "labels_of", "as_labels"


def can_replay(model: Segmenter) -> bool:
    """Whether it is optimized for a GPU, and has no graph of its own."""
    is_optimized = isinstance(model, Frozen) and not model._engine._cuda_graphs
    return is_optimized and model.device.type == "cuda"


def has_usual_steps(model: Segmenter) -> bool:
    """Whether what surrounds its network can be captured too."""
    is_usual = all(getattr(type(model), name) is getattr(Segmenter, name) for name in _STEPS)
    return is_usual and type(model.preprocessing) is Preprocessing


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ResidentPreprocessing(Preprocessing):
    """With its constants on the GPU, since a capture forbids the copy."""

    constants: Tensor

    def _tensors(self, like: Tensor) -> Tensor:
        return self.constants


class _NetworkCall(NamedTuple):
    plan: object  # owns the packed weights that the graph reads, and may leave the model's cache
    peak: Tensor  # the largest logit, for the check that a capture leaves out


def _watched(model: Any, calls: list[_NetworkCall]) -> Segmenter:
    """A shallow copy, which notes the network's calls in a capture."""

    def main_logits(x: Tensor) -> Tensor:
        logits = model.main_logits(x)
        if torch.cuda.is_current_stream_capturing():
            plan = model._engine.plan(*model._engine.placeholders([x]))
            calls.append(_NetworkCall(plan, logits.amax()))
        return logits

    own, usual = copy.copy(model), model.preprocessing
    own.main_logits = main_logits
    constants = usual._tensors(torch.empty(0, device=model.device))
    own.preprocessing = _ResidentPreprocessing(usual.mean, usual.std, constants=constants)
    return own


class Launched(NamedTuple):
    results: list[Tensor]
    peaks: Tensor
    finished: torch.cuda.Event

    def wait(self) -> list[Tensor]:
        """The frame's only synchronisation."""
        self.finished.synchronize()
        check_finite(self.peaks)
        for each in self.results:
            if each.is_cuda:
                each.record_stream(torch.cuda.current_stream(each.device))
        return self.results


class _Graph(NamedTuple):
    key: Hashable
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]
    peaks: Tensor
    kept: object  # what owns the memory that it reads


def _key(inputs: Sequence[Tensor], variant: Hashable) -> Hashable:
    return variant, *((x.shape, x.dtype) for x in inputs)


class Replayer:
    """Keeps one graph, since each holds a frame's worth of memory. Any thread may call it.

    It captures the second of two equal frames in a row, and each later capture takes a run twice
    as long. So frames of changing sizes cause only logarithmically many.
    """

    def __init__(self, model: Segmenter) -> None:
        self._calls: list[_NetworkCall] = []
        self.model = _watched(model, self._calls)  # for the work to use
        # torch hands out few streams, in turn. An optimized model's are of the usual priority.
        self._stream = torch.cuda.Stream(model.device, priority=-1)
        self._lock = threading.RLock()
        self._graph: _Graph | None = None
        self._last_key: Hashable = None
        self._run_length, self._needed_run = 0, 2

    @torch.inference_mode(False)
    @torch.no_grad()
    def _capture(self, key: Hashable, work: Work, given: Sequence[Tensor]) -> _Graph:
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            inputs, graph = [x.clone() for x in given], torch.cuda.CUDAGraph()
            work(inputs)  # Libraries set themselves up for each stream, which a capture forbids.
            self._calls.clear()
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                outputs = work(inputs)
                peaks = torch.stack([each.peak for each in self._calls])
        return _Graph(key, graph, inputs, outputs, peaks, (work, *self._calls))

    def launch(
        self, inputs: Sequence[Tensor], variant: Hashable = None, *, to_host: bool = False
    ) -> Launched | None:
        """Starts the graph if it fits these inputs, and does not wait for it."""
        with self._lock:
            if (graph := self._graph) is None or graph.key != _key(inputs, variant):
                return None
            self._run_length, stream = 0, self._stream
            stream.wait_stream(torch.cuda.current_stream(stream.device))
            with torch.cuda.stream(stream):
                for own, given in zip(graph.inputs, inputs):
                    own.copy_(given)
                    given.record_stream(stream)
                graph.graph.replay()
                results = [_pinned(x) if to_host else x.clone() for x in graph.outputs]
                return Launched(results, _pinned(graph.peaks), stream.record_event())

    def __call__(
        self, work: Work, inputs: Sequence[Tensor], variant: Hashable = None, *,
        to_host: bool = False,
    ) -> list[Tensor]:  # fmt: skip
        """work(inputs), which may depend only on their values and on `variant`."""
        launched = None
        if is_allowed():
            with self._lock:
                if not (launched := self.launch(inputs, variant, to_host=to_host)):
                    self._note(_key(inputs, variant), work, inputs)
                    launched = self.launch(inputs, variant, to_host=to_host)
        return launched.wait() if launched else [x.cpu() if to_host else x for x in work(inputs)]

    def _note(self, key: Hashable, work: Work, inputs: Sequence[Tensor]) -> None:
        self._run_length = 1 + (self._run_length if key == self._last_key else 0)
        self._last_key = key
        if self._run_length >= self._needed_run:
            self._graph, self._needed_run = None, 2 * self._needed_run
            self._graph = self._capture(key, work, inputs)


def _pinned(x: Tensor) -> Tensor:
    return x.to("cpu", non_blocking=True)


def is_allowed() -> bool:
    """A backend that was asked for by name must see each op."""
    return backends.requested() == backends.AUTO


def with_replayed_network(model: Segmenter) -> Segmenter:
    """Where it can be, a shallow copy whose network, but no step around it, runs from a graph."""
    if not can_replay(model):
        return model
    replayer, own = Replayer(model), copy.copy(model)

    def network(inputs: Sequence[Tensor], run: Any = replayer.model.main_logits) -> list[Tensor]:
        return [run(*inputs)]

    vars(own)["main_logits"] = lambda x: replayer(network, [x])[0]
    return own


def replayed_predict(model: Segmenter) -> Callable[[Tensor], Tensor]:
    """`model.predict`, from a graph as far as it can be."""
    if not (can_replay(model) and has_usual_steps(model)):
        return with_replayed_network(model).predict
    replayer = Replayer(model)
    predict = replayer.model.predict
    return lambda x: replayer(lambda inputs: [predict(inputs[0])], [x])[0]
