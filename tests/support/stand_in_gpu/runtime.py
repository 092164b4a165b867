"""`torch.cuda`: streams, events and graphs.

Work runs when it is issued. Vector clocks say whether a real GPU would have kept that order.
"""

import collections
import contextlib
import itertools
import threading
import types
from collections.abc import Callable
from typing import NamedTuple

import torch

GPU = torch.device("cuda", 0)
PASCAL = types.SimpleNamespace(name="a stand-in GPU", major=6, minor=1, multi_processor_count=28)
HOPPER = types.SimpleNamespace(name="a stand-in GPU", major=9, minor=0, multi_processor_count=132)


class Race(AssertionError):
    """Nothing orders two uses of the same memory. No handler in the product takes this kind."""


class Launch(NamedTuple):
    name: str
    reads: list
    writes: list
    run: Callable[[], object]


_host = collections.Counter()  # for each stream, how much of its work the host has waited for
_streams, _handles, _lock = [], itertools.count(), threading.RLock()
waits = collections.Counter()  # how often each thread has blocked on the GPU


def _wait_on_host(clock):
    if _thread.stream.graph is not None:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    with _lock:
        _host.__ior__(clock)
    waits[threading.current_thread()] += 1


class Stream:
    def __init__(self, device=None, priority=0):
        self.cuda_stream, self.device = next(_handles), GPU
        self.clock, self.graph = collections.Counter(), None
        _streams.append(self)

    def wait_event(self, event):
        with _lock:
            self.clock |= event.clock
        if event.graph is not None and event.graph.is_capturing:  # A fork joins the capture.
            self.graph = event.graph

    def wait_stream(self, other):
        self.wait_event(other)

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def synchronize(self):
        _wait_on_host(self.clock)


class Event:
    def __init__(self, **_):
        self.clock, self.graph = collections.Counter(), None

    def record(self, stream=None):
        stream = stream or _thread.stream
        with _lock:
            self.clock, self.graph = stream.clock.copy(), stream.graph

    def wait(self, stream=None):
        (stream or _thread.stream).wait_event(self)

    def query(self):
        """The GPU is as slow as it may be: only what the host has waited for is done."""
        return self.clock <= _host

    def synchronize(self):
        _wait_on_host(self.clock)


class _Thread(threading.local):
    stream = Stream()  # The default one, which all threads share.


_thread = _Thread()


def current_stream(device=None):
    return _thread.stream


@contextlib.contextmanager
def _on_stream(stream):
    previous, _thread.stream = _thread.stream, stream or _thread.stream
    try:
        yield
    finally:
        _thread.stream = previous


def _synchronize(device=None):
    for each in _streams:
        _host.__ior__(each.clock)
    _thread.stream.synchronize()


def access(name, reads, writes, on_host=False):
    """Raises Race unless all conflicting uses of these tensors' memory are known to be over."""
    with _lock:
        clock, own = (_host, None) if on_host else (_thread.stream.clock, _thread.stream)
        if own:
            clock |= _host
            clock[own] += 1
        for tensors, is_write in ((reads, False), (writes, True)):
            for each in tensors:
                uses = vars(each.untyped_storage()).setdefault("uses", {})
                for (stream, wrote), (tick, other) in uses.items():
                    if (wrote or is_write) and clock[stream] < tick:
                        raise Race(f"{name} does not wait for {other}, on another stream")
                if own:
                    uses[own, is_write] = clock[own], name


def launch(name, reads, writes, run):
    """Runs a kernel on the current stream, or else adds it to the graph being captured."""
    access(name, reads, writes)
    if (graph := _thread.stream.graph) is None:
        run()
    else:
        graph.launches.append(Launch(name, reads, writes, run))


class CUDAGraph:
    """Replays the kernels that it captured, on the same memory, without the Python between them."""

    def __init__(self):
        self.launches, self.kept, self.is_capturing = [], [], False

    def capture_begin(self, **_):
        if _thread.stream is _Thread.stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        _thread.stream.graph, self.is_capturing = self, True

    def capture_end(self):
        origin, self.is_capturing = _thread.stream, False
        streams = [each for each in _streams if each.graph is self]
        for each in streams:
            each.graph = None
        if any(origin.clock[each] < each.clock[each] for each in streams):
            raise RuntimeError("CUDA error: capturing stream has unjoined work")
        with _lock:  # None of that work is pending, since none was queued.
            _host.__ior__(origin.clock)

    def replay(self):
        def run():
            with torch._C._DisableTorchDispatch(), torch.inference_mode():
                for each in self.launches:
                    each.run()

        reads = [x for each in self.launches for x in each.reads]
        launch("a CUDA graph", reads, [x for each in self.launches for x in each.writes], run)


@contextlib.contextmanager
def _capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    _synchronize()
    with _on_stream(stream or Stream()):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


def _nothing(*_, **__):
    pass


def patches():
    yield torch.cuda, {
        "Stream": Stream, "Event": Event, "CUDAGraph": CUDAGraph, "graph": _capturing,
        "default_stream": lambda device=None: _Thread.stream,
        "stream": _on_stream, "current_stream": current_stream, "synchronize": _synchronize,
        "is_current_stream_capturing": lambda: _thread.stream.graph is not None,
        "is_available": lambda: True, "device_count": lambda: 1, "current_device": lambda: 0,
        "device": lambda _: contextlib.nullcontext(),
        "_lazy_init": _nothing, "_sleep": _nothing, "empty_cache": _nothing,
    }  # fmt: skip
    yield torch._C, {
        "_cuda_getDevice": lambda: 0,
        "_cuda_getCurrentRawStream": lambda _: _thread.stream.cuda_stream,
    }  # fmt: skip
