"""Finds out on fake tensors, before anything is allocated, what is too large to time."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from pano_models.pipeline.op_bench import catalogue, operands
from pano_models.pipeline.op_bench.peers import Peer
from pano_models.pipeline.op_bench.request import Request

MAX_ELEMENTS = 2**29  # of the operands, the result, and what the op keeps for its backward pass
MAX_FLOPS = 2 * 10**12  # of a forward pass
MAX_PEER_ELEMENTS = 2**30  # of all the tensors that a peer's forward pass makes
_FLOPS_A_SAMPLE = 8


class _ElementCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.elements = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not func.is_view:
            made = result if isinstance(result, tuple | list) else [result]
            self.elements += sum(each.numel() for each in made if isinstance(each, Tensor))
        return result


def _check(op: str, what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"{op}: {what.format(f'{count:,}')}; pano bench's limit is {limit:,}")


def check(request: Request, device: torch.device) -> None:
    """Raises ValueError past a limit, and the op's own for shapes that do not fit each other."""
    op, shapes = request.op, request.shapes
    elements = sum(map(math.prod, shapes.values()))
    _check(op, "the operands have {} elements", elements, MAX_ELEMENTS)
    with FakeTensorMode():
        arguments = operands.empty(request, device)
        with FlopCounterMode(display=False) as counter, _ElementCounter() as made:
            result = catalogue.find(op).function(**arguments)
    _check(op, "the operands and results have {} elements", elements + made.elements, MAX_ELEMENTS)
    flops = counter.get_total_flops()
    if "logits" in shapes:  # The counter knows only GEMMs.
        pixels = math.prod(shapes.get("target", result.shape))
        flops = _FLOPS_A_SAMPLE * shapes["logits"][1] * pixels
    _check(op, "a forward pass takes {} FLOPs", flops, MAX_FLOPS)


def peer_refusal(peer: Peer, request: Request, device: torch.device) -> str | None:
    """A peer may store every sample, or the whole attention matrix."""
    elements = peer.hidden_elements
    if not elements:
        with FakeTensorMode():
            arguments = peer.prepare(operands.empty(request, device))
            with _ElementCounter() as counter:
                peer.function(**arguments)
        elements = counter.elements
    if elements > MAX_PEER_ELEMENTS:
        return f"its tensors have {elements:,} elements, and the limit is {MAX_PEER_ELEMENTS:,}"
    return None
