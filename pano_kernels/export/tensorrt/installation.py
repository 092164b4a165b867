"""Finds TensorRT, and collects its error log."""

import functools
import importlib
import importlib.util
from typing import Any

import torch

from pano_kernels.export import targets

RTX = "tensorrt_rtx"


class TensorRTUnavailable(ImportError):
    """It is installed, but broken or too old."""


def library() -> Any:
    """TensorRT or, without it, TensorRT-RTX."""
    if (name := next(filter(importlib.util.find_spec, ("tensorrt", RTX)), None)) is None:
        raise ImportError(
            "an engine needs tensorrt: pip install tensorrt or tensorrt-rtx. A Pascal GPU needs "
            "TensorRT 8.6, whose bindings end at Python 3.11; there, use trtexec and the C++ "
            "runtime, as docs/deploy-gtx1080ti.md shows"
        )
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise TensorRTUnavailable(f"{name} is installed, but fails to load: {error}") from None


def describe(trt: Any) -> str:
    name = "TensorRT-RTX" if trt.__name__ == RTX else "TensorRT"
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{name} {trt.__version__} and {gpu}"


def target_of(trt: Any) -> targets.Target:
    """The target that describes this release."""
    version = tuple(map(int, trt.__version__.split(".")[:2]))
    if trt.__name__ == RTX or version >= (10, 0):
        return targets.named("modern")
    if version < (8, 6):
        raise TensorRTUnavailable(f"an engine needs TensorRT 8.6 or later, found {trt.__version__}")
    return targets.named("gtx1080ti")


@functools.cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""

    class Errors(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.messages: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.messages.append(message)

        def take(self) -> str:
            taken, self.messages = self.messages, []
            return " ".join(taken)

    return Errors()
