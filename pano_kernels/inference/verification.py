"""Compares an optimized module's results with the module's own."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from pano_kernels.inference.graph import Graph, Refusal
from pano_kernels.inference.module import Optimized
from pano_kernels.inference.shapes import described
from pano_kernels.inference.snapshot import frozen_copy, structural_copy
from pano_kernels.ops._core import backends

_TOLERANCE, _TF32_TOLERANCE = 1e-4, 1e-2  # of a result's largest value
# A network that rounds worse than that by itself may differ by so many times its own error.
_OWN_ERRORS = 4
# Where rounding decides a tie, as in pooling with indices, a few values may differ by any amount.
_TIES_RMS, _TIES_SHARE = 0.02, 0.005


def _is_continuous(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _perturbed(x: Tensor) -> Tensor:
    """Other values in the same range, which show a module that remembers or bypasses its input."""
    return 0.45 * (x + x.flatten().roll(1).view(x.shape)) if x.is_floating_point() else x


def _has_ties(graph: Graph) -> bool:
    """Whether it makes indices, masks or labels of floating-point values."""

    def kinds(*values: Any) -> set[bool]:
        leaves = pytree.tree_leaves([*map(described, values)])
        return {_is_continuous(x) for x in leaves if isinstance(x, Tensor)}

    return any(
        False in kinds(node) and True in kinds(*node.all_input_nodes) for node in graph.nodes
    )


def _results(module: nn.Module, calls: list[Any], dtype: torch.dtype | None = None) -> list[Any]:
    """The leaves of each call's result, in one list."""

    def copied(x: Tensor) -> Tensor:
        return x.to(dtype if dtype and x.is_floating_point() else x.dtype, copy=True)

    results = (module(*pytree.tree_map_only(Tensor, copied, inputs)) for inputs in calls)
    return [
        x
        for each in results
        for x in pytree.tree_leaves(pytree.tree_map_only(Tensor, Tensor.clone, each))
    ]


def _errors(actual: Tensor, expected: Tensor) -> Tensor:
    return torch.where(actual == expected, 0, actual - expected).abs().double()


def _difference(actual: Any, expected: Any, exact: Any, ties: bool) -> str | None:
    if not isinstance(expected, Tensor):
        return None if actual == expected else f"is {actual!r}, and not {expected!r}"
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"has the wrong shape or type, {list(actual.shape)} {actual.dtype}"
    if not expected.numel():
        return None
    if not _is_continuous(expected):
        share = float((actual != expected).double().mean())
        return f"differs in {share:.1%} of its values" if share > ties * _TIES_SHARE else None
    errors, values = _errors(actual, expected), expected.abs().double().nan_to_num(0, 0, 0)
    has_tf32 = actual.is_cuda and torch.cuda.get_device_capability(actual.device) >= (8, 0)
    tolerance = max(_TF32_TOLERANCE if has_tf32 else _TOLERANCE, 16 * torch.finfo(actual.dtype).eps)
    allowed = max(tolerance * values.max(), _OWN_ERRORS * _errors(exact, expected).max())
    if errors.max() <= allowed or (ties and errors.norm() <= _TIES_RMS * values.norm()):
        return None
    return f"differs by {float(errors.max() / values.max()):.1e} of its largest value"


@torch.inference_mode(False)  # What the module caches may serve its training later.
@torch.no_grad()
def verify(fast: Optimized, example: tuple[Any, ...], device: torch.device) -> None:
    """Raises Refusal unless they agree, on the example and on a variation of it."""
    # Tracing comes first, since it refuses a module that would change its weights.
    ties, name = _has_ties(fast.plan(*example).graph), fast.module._get_name()
    calls = [example, pytree.tree_map_only(Tensor, _perturbed, example)]
    # No GPU kernel is compiled for this size and type, which may never be used.
    with contextlib.nullcontext() if device.type == "cpu" else backends.portable():
        expected, actual = _results(structural_copy(fast.module), calls), _results(fast, calls)
    for x in expected:  # Only −∞ is a result, which masks a class out.
        if isinstance(x, Tensor) and x.is_floating_point() and x.numel() and not x.max() < math.inf:
            raise Refusal(
                f"the results of {name} are not finite: its weights or the "
                "example are damaged, or it overflows"
            )

    def difference(exact: list[Any]) -> str | None:
        if len(actual) != len(expected):
            return "is missing"
        return next(
            filter(None, (_difference(*each, ties) for each in zip(actual, expected, exact))), None
        )

    if found := difference(expected):
        with contextlib.suppress(RuntimeError, TypeError):  # It may be written for float32 alone.
            found = difference(_results(frozen_copy(fast.module).double(), calls, torch.float64))
    if found:
        raise Refusal(
            f"optimize would change the results of {name}: one {found}. It keeps state between "
            "calls, or computes outside PyTorch"
        )
