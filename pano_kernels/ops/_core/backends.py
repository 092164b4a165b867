"""Which implementation serves a call, and why the others do not."""

import contextlib
import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from pano_kernels.ops._core import native

AUTO = "auto"
BACKENDS = ("triton", "cuda", "cpu", "reference")
_AUTOMATIC_ORDER = {"cuda": ("triton", "cuda"), "cpu": ("cpu",)}
_OLDEST_TRITON = (3, 6)
_OLDEST_TRITON_CHIP = (8, 0)


class BackendError(RuntimeError):
    """A backend that was asked for by name cannot serve the call."""


# Thread-local, like torch's own switches: torch.compile guards on it in every supported release.
class _Request(threading.local):
    def __init__(self) -> None:
        self.backend = AUTO
        self.lowering = self.tracing = self.portable = False


_request = _Request()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops, and later their backward passes, on `name`, or raise BackendError.

    `name` is "cpu", "cuda", "triton", "reference", or "auto" for the default choice.
    """
    if name != AUTO and name not in BACKENDS:
        raise ValueError(f"use_backend: name must be one of {(*BACKENDS, AUTO)}, got {name!r}")
    previous, _request.backend = _request.backend, name
    try:
        yield
    finally:
        _request.backend = previous


def in_torch_onnx_export() -> bool:
    """Whether torch's own exporter is tracing, which knows none of our registered ops."""
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def requested() -> str:
    if _request.tracing:
        return AUTO
    return "reference" if in_torch_onnx_export() else _request.backend


@contextlib.contextmanager
def lowering() -> Iterator[None]:
    """Runs the references, in the forms that suit an exported graph."""
    previous, _request.lowering = _request.lowering, True
    try:
        with use_backend("reference"):
            yield
    finally:
        _request.lowering = previous


def is_lowering() -> bool:
    return _request.lowering


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """For the inference tracer, which records each op whole, even in a lowered graph."""
    _request.tracing = True
    try:
        yield
    finally:
        _request.tracing = False


def is_tracing() -> bool:
    return _request.tracing


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Runs what stands in for the kernels where none can run: plain PyTorch, in little memory."""
    previous, _request.portable = _request.portable, True
    try:
        with use_backend("reference"):
            yield
    finally:
        _request.portable = previous


def is_portable() -> bool:
    return _request.portable


def float32_precisions() -> tuple[str, str]:
    """torch's switches for a GPU's matmuls and convolutions. By default, the second is "tf32"."""
    get: Any = torch._C._get_fp32_precision_getter
    return get("cuda", "matmul"), get("cuda", "conv")


def triton_is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _triton_refusal(device: torch.device) -> str | None:
    if device.type != "cuda" and not (device.type == "cpu" and triton_is_interpreted()):
        return f"takes CUDA tensors (CPU ones under TRITON_INTERPRET=1), not {device.type} tensors"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    version = importlib.import_module("triton").__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
        return "needs Triton {}.{} or later, found {}".format(*_OLDEST_TRITON, version)
    if device.type == "cuda":
        if torch.version.hip:
            return "needs an NVIDIA GPU"
        chip = torch.cuda.get_device_capability(device)
        if chip < _OLDEST_TRITON_CHIP:
            return "needs sm_{}{} or later, found sm_{}{}".format(*_OLDEST_TRITON_CHIP, *chip)
    return None


def _native_refusal(name: str, device: torch.device) -> str | None:
    if failure := native.load_failure(name):
        return failure
    module = native.module(name)
    if device.type != module.DEVICE_TYPE:
        return f"takes {module.DEVICE_TYPE} tensors, not {device.type} tensors"
    if name == "cuda" and (error := module.probe(device.index or 0)):
        return (
            f"built for {module.ARCHITECTURES}, and cannot run on {device} ({error}); "
            "reinstall on this machine, or with TORCH_CUDA_ARCH_LIST naming this GPU"
        )
    return None


def _refusal(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if name == "reference":
        return None
    if dtype not in native.DTYPES:
        return f"takes float32, float16 and bfloat16, not {dtype}"
    return _triton_refusal(device) if name == "triton" else _native_refusal(name, device)


def backend_status(
    device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> dict[str, str | None]:
    """Map each backend to why it refuses such tensors, or to None if it takes them."""
    return {name: _refusal(name, torch.device(device), dtype) for name in BACKENDS}


def automatic(offered: tuple[str, ...], device: torch.device, dtype: torch.dtype) -> str | None:
    """The first of these backends that takes such tensors."""
    candidates = (each for each in _AUTOMATIC_ORDER.get(device.type, ()) if each in offered)
    return next((each for each in candidates if not _refusal(each, device, dtype)), None)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def choose(
    op: str, offered: tuple[str, ...], name: str, device: torch.device, dtype: torch.dtype
) -> str:
    """Resolve a request to "reference" or one of the backends `offered` by the op."""
    if name == "reference":
        return name
    if name != AUTO:
        reason = _refusal(name, device, dtype) if name in offered else "has no kernel for this op"
        if reason:
            raise BackendError(f"{op}: backend {name!r} cannot run: {reason}")
        return name
    candidates = [each for each in _AUTOMATIC_ORDER.get(device.type, ()) if each in offered]
    if not candidates or dtype not in native.DTYPES:
        return "reference"
    if not native.is_built():
        raise BackendError(f"{op}: {native.UNBUILT}")
    if found := automatic(offered, device, dtype):
        return found
    # The last choice's reason is the same for every op, so this is said once.
    reason = _refusal(candidates[-1], device, dtype)
    _warn_once(
        f"pano_kernels runs on plain PyTorch on {device}. Its {candidates[-1]} kernels: {reason}"
    )
    return "reference"
