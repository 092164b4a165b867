"""Compares each fused kernel with its reference on the user's GPU, before it gives any result.

Compilers have faults, and few chips have run these kernels. A layer whose kernel fails keeps the
reason as its "unfused", and runs in plain PyTorch.
"""

import contextlib
import importlib
from typing import Any

import torch
from torch import Tensor

from pano_kernels.inference.gpu_replay import gpu_backend
from pano_kernels.inference.graph import Graph, Node, device_of
from pano_kernels.inference.shapes import described
from pano_kernels.ops._core import backends

_ROUNDINGS = 8  # that a result may be off by, as a share of the largest
_FLOAT32_ROUNDING, _TF32_ROUNDING = 1e-5, 1e-3


def _like(node: Node, generator: torch.Generator) -> Tensor:
    """Random values with its strides and alignment, which decide the kernel that is compiled."""
    x = described(node)
    size = 1 + x.storage_offset() + sum((n - 1) * step for n, step in zip(x.shape, x.stride()))
    values = torch.empty(size, dtype=x.dtype, device=device_of(node)).normal_(generator=generator)
    return values.as_strided(x.shape, x.stride(), x.storage_offset())


def _launch(node: Node, backend: str, generator: torch.Generator) -> tuple[dict[str, Any], Tensor]:
    op: Any = node.target
    given = {k: _like(x, generator) if isinstance(x, Node) else x for k, x in node.kwargs.items()}
    output = _like(node, generator).fill_(torch.nan)
    op.gpu_launch(backend)(op.layer(**given), output)
    return given, output


def _reference(node: Node, given: dict[str, Any]) -> Tensor:
    op: Any = node.target
    with backends.portable():
        return op(*(x.float() if isinstance(x, Tensor) else x for x in given.values()))


def _rounding(dtype: torch.dtype) -> float:
    has_tf32 = "tf32" in backends.float32_precisions()
    return max(torch.finfo(dtype).eps, _TF32_ROUNDING if has_tf32 else _FLOAT32_ROUNDING)


def _fault(node: Node, backend: str, generator: torch.Generator) -> str | None:
    try:
        given, actual = _launch(node, backend, generator)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton's have no common base.
        last_line = f"{type(failure).__name__} {failure}".strip().splitlines()[-1]
        return f"its kernel failed ({last_line})"
    expected, rounding = _reference(node, given), _rounding(actual.dtype)
    counted = expected.to(actual.dtype).isfinite()

    def distance(x: Tensor) -> float:
        return float(torch.where(counted, x - expected, 0).abs().max())

    error, largest = distance(actual), distance(torch.zeros_like(expected))
    if error <= _ROUNDINGS * rounding * largest:
        return None
    # Far samples and sharp softmaxes magnify any rounding, the reference's own too.
    x = given["input"].float()
    shaken = x + rounding * x * torch.empty_like(x).normal_(generator=generator)
    if error <= 2 * distance(_reference(node, {**given, "input": shaken})):
        return None
    return f"its kernel was off by {error / max(largest, 1e-30):.1e} of the largest value"


def check_kernels(graph: Graph) -> list[Node]:
    """Gives the layers that failed. Call it through `isolated`."""
    layers = {node: backend for node in graph.nodes if (backend := gpu_backend(node))}
    if not graph.options.gpu_kernels:
        for node in layers:
            node.meta["unfused"] = "its kernel was not asked for"
        return []
    generators = {x: torch.Generator(x).manual_seed(0) for x in set(map(device_of, layers))}
    if "triton" in layers.values():
        with importlib.import_module("pano_kernels.ops._core.triton_launch").compiling():
            for node, backend in layers.items():
                with torch.cuda.device(device_of(node)), contextlib.suppress(Exception):
                    _launch(node, backend, generators[device_of(node)])
    for node, backend in layers.items():
        with torch.cuda.device(device_of(node)):
            if fault := _fault(node, backend, generators[device_of(node)]):
                node.meta["unfused"] = fault
    return [node for node in layers if "unfused" in node.meta]
