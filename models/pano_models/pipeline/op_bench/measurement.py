"""Times an op and its peers on the same operands, forward and backward."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pano_models.errors import is_out_of_memory
from pano_models.pipeline.op_bench import catalogue, limits, operands
from pano_models.pipeline.op_bench.peers import Arguments, Peer
from pano_models.pipeline.op_bench.request import Request
from pano_models.progress import track
from pano_models.timing import Summary, latencies

OURS = "pano_kernels"


class Timing(NamedTuple):
    implementation: str
    passes: dict[str, Summary]  # "forward", and any "forward+backward"
    difference: float | None = None  # of a peer's result from ours


class Outcome(NamedTuple):
    timings: list[Timing]  # ours first
    skipped: dict[str, str]  # why, for each peer that is not timed


def _difference(theirs: Tensor, ours: Tensor) -> float:
    """The relative L2 distance, or for labels the share that differ."""
    if not ours.is_floating_point():
        return float((theirs != ours).count_nonzero()) / ours.numel()
    return float((theirs.float() - ours).norm() / ours.float().norm().clamp(min=1e-30))


def _with_backward(peer: Peer, arguments: Arguments, result: Tensor) -> Callable[[], object]:
    leaves = {
        name: each.detach().requires_grad_()
        for name, each in arguments.items()
        if isinstance(each, Tensor) and each.is_floating_point()
    }
    if arguments.get("mode") == "nearest":  # Our op has no gradient by these, so no peer pays.
        del leaves["coords"]
    forward = functools.partial(peer.function, **arguments | leaves)
    gradient, inputs = torch.randn_like(result), list(leaves.values())
    return lambda: torch.autograd.grad(forward(), inputs, gradient)


def _time(
    peer: Peer, arguments: Arguments, ours: Tensor, device: torch.device, seconds: float
) -> Timing:
    arguments = peer.prepare(arguments)
    forward = functools.partial(peer.function, **arguments)
    result = ours if peer.name == OURS else forward()
    difference = None if result is ours else _difference(result, ours)
    calls: dict[str, Callable[[], object]] = {"forward": forward}
    if result.is_floating_point():
        calls["forward+backward"] = _with_backward(peer, arguments, result)
    share = seconds / len(calls)
    passes = {name: Summary.of(latencies(call, device, share)) for name, call in calls.items()}
    return Timing(peer.name, passes, difference)


def run(request: Request, device: torch.device, seconds: float) -> Outcome:
    limits.check(request, device)
    entry, arguments = catalogue.find(request.op), operands.draw(request, device)
    ours, outcome = entry.function(**arguments), Outcome([], {})
    for peer in track([Peer(OURS, entry.function), *entry.peers(arguments)], "Timing"):
        if peer.name != OURS and (refusal := limits.peer_refusal(peer, request, device)):
            outcome.skipped[peer.name] = refusal
            continue
        try:
            outcome.timings.append(_time(peer, arguments, ours, device, seconds))
        except (ImportError, MemoryError, RuntimeError) as error:  # such as a type that it lacks
            if peer.name == OURS:
                raise
            cause = "out of memory" if is_out_of_memory(error) else str(error)
            outcome.skipped[peer.name] = cause.partition("\n")[0]
    return outcome
