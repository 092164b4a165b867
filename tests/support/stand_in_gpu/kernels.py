"""Our own kernels as launches on the stand-in: Triton's interpreted, and CUDA's on the shim."""

import functools
import threading

import torch
from torch import Tensor
from torch._C import TensorBase
from torch.utils._pytree import tree_leaves

from pano_kernels.ops._core import native, triton_launch
from support import interpreter
from support.stand_in_gpu import runtime, tensors

_interpreter = threading.Lock()  # It patches triton.language while it runs.


def _launch(name, operands, run):
    """What it writes is unknown, so an operand that is still unused is taken for a result."""
    if any(tensors.place_of(x) not in ("gpu", "any") for x in operands):
        raise RuntimeError(f"{name} was given the address of a CPU tensor")
    is_new = [not getattr(x.untyped_storage(), "uses", None) for x in operands]
    reads, writes = ([x for x, new in zip(operands, is_new) if new == kind] for kind in (0, 1))
    runtime.launch(name, reads, writes, run)


def _triton(kernel, operands, scalars, layer, call=triton_launch.Kernel.__call__):
    def run():
        with _interpreter, torch._C._DisableTorchDispatch():
            call(kernel, operands, scalars, layer)

    _launch(kernel.function.fn.__name__, [x for x in operands if x is not None], run)


def _interpret(kernel, operands, *rest, tune_and_run=triton_launch.Kernel._tune_and_run):
    """On the same memory, which the interpreter must take for the host's."""
    unplaced = [
        x if x is None else torch.from_dlpack(torch.to_dlpack(x.detach())) for x in operands
    ]
    return tune_and_run(kernel, unplaced, *rest)


def _first_two(kernel, layer):
    """Enough for the tuner to run."""
    return kernel.candidates(layer)[:2]


def _time(run, quantiles):
    run()
    return [1.0] * len(quantiles)


class _Addressed(threading.local):
    """Native kernels get only addresses, so each tensor is noted as it gives its own."""

    def __init__(self):
        self.tensors = {}

    def data_ptr(self, x):
        address = TensorBase.data_ptr(x)
        self.tensors[address] = x
        if len(self.tensors) > 64:
            del self.tensors[next(iter(self.tensors))]
        return address


_addressed = _Addressed()


class _Module:
    DEVICE_TYPE, ARCHITECTURES = "cuda", "the stand-in"

    def __init__(self, load):
        self._load = load

    def probe(self, device):
        return None

    def __getattr__(self, name):
        is_query = name.endswith("_floats")  # of a size, on the host
        return getattr(self._shim, name) if is_query else functools.partial(self._call, name)

    def _call(self, name, *arguments):
        if arguments[-1] != (0, runtime.current_stream().cuda_stream):
            raise runtime.Race(f"{name} is not on the caller's stream")
        numbers = {x for x in tree_leaves(arguments) if isinstance(x, int) and x}
        operands = [x for address, x in _addressed.tensors.items() if address in numbers]
        _launch(name, operands, lambda: getattr(self._shim, name)(*arguments))

    @functools.cached_property
    def _shim(self):
        if getattr(shim := self._load("cuda"), "DEVICE_TYPE", None) != "cpu":
            raise AssertionError("to run CUDA kernels, give the shim's folder as --native-modules")
        return shim


def patches():
    load, module = native._import, _Module(native._import)
    yield native, {"_import": lambda name: module if name == "cuda" else load(name)}
    yield Tensor, {"data_ptr": lambda x: _addressed.data_ptr(x)}
    yield triton_launch, {"_time": _time}
    yield from ((owner, {"__call__": call}) for owner, call in interpreter.CALLS.items())
    yield (
        triton_launch.Kernel,
        {"__call__": _triton, "_tune_and_run": _interpret, "configs": _first_two},
    )
