"""Checks one contender on one case, then times it."""

import contextlib
import functools
import itertools
from typing import NamedTuple

import pytest
import torch

from harness import jobs, machine

OURS = ("ours", "ours-cuda")
HALF_TOO = ("float32", "float16")


class Run(NamedTuple):
    case: str
    device: str
    batch: int
    dtype: str
    layout: str
    backward: bool
    who: str

    @property
    def work(self):
        passes = "backward" if self.backward else "forward"
        return f"{self.device}-{self.case}-b{self.batch}-{self.dtype}-{self.layout}-{passes}"


def runs(cases, device, batches=(1,), dtypes=("float32",), layouts=("nchw",), only=None):
    """pytest parameters (case, run) for each contender that can do the work."""
    parameters = []
    for (name, case), *rest in itertools.product(cases.items(), batches, dtypes, layouts):
        for backward, (who, contender) in itertools.product(
            (True,) if case.only_backward else (False, True), case.contenders().items()
        ):
            able = device in contender.devices and (contender.backward or not backward)
            able &= contender.dtypes is None or rest[1] in contender.dtypes
            able &= not (backward and rest[1] == "uint8")
            if able and (only is None or who in only):
                run = Run(name, device, *rest, backward, who)
                parameters.append(pytest.param(case, run, id=f"{run.work}-{who}"))
    return parameters


@functools.cache
def _side_stream():
    return torch.cuda.Stream()


def measure(benchmark, case, run):
    if run.device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    # A graph needs a side stream, and autograd goes back to the stream of the forward pass.
    is_captured = run.device == "cuda" and case.can_be_captured
    with torch.cuda.stream(_side_stream()) if is_captured else contextlib.nullcontext():
        _measure(benchmark, case, run)


@contextlib.contextmanager
def without_tf32():
    """cuDNN's convolutions round float32 operands to TF32 unless told not to."""
    convolutions = torch.backends.cudnn.conv
    previous, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = previous


@without_tf32()
def _check(case, run, operands, output, gradients, upstream):
    """`gradients` are by the operands that need one, and then by the case's parameters."""
    if (run.who, run.dtype) in case.inexact:
        return
    exact = {
        name: each.detach().float().requires_grad_(run.backward)
        if each.is_floating_point()
        else each
        for name, each in operands.items()
    }
    with torch.set_grad_enabled(run.backward):
        expected = case.trusted(**exact)
    of_output, of_gradients = case.tf32_errors if run.device == "cuda" else (0, 0)
    assert case.error(output, expected.detach()) < case.tolerance(run.dtype) + of_output
    if not run.backward:
        return
    leaves = {name: each for name, each in exact.items() if each.requires_grad}
    sources = [*leaves.values(), *case.parameters()]
    wanted = torch.autograd.grad(expected, sources, upstream.to(expected.dtype))
    pairs = dict(zip(leaves, zip(gradients, wanted)))
    if case.parameters():  # As one, since some, such as a bias before a norm, get only noise.
        pairs["parameters"] = [
            torch.cat([each.flatten() for each in side[len(leaves) :]])
            for side in (gradients, wanted)
        ]
    for name, pair in pairs.items():
        tolerance = case.gradient_tolerance(run.dtype) + of_gradients
        assert case.error(*pair) < tolerance, f"the gradient by {name}"


def _measure(benchmark, case, run):
    dtype = getattr(torch, run.dtype)
    operands = case.operands(run.batch, run.device, dtype, run.layout)
    sources = [each for each in operands.values() if each.is_floating_point() and run.backward]
    function = case.contenders()[run.who].prepare(operands)
    for each in sources:
        each.requires_grad_()
    output = function(**operands).detach().clone()  # A CUDA graph would write over it.
    sources += case.parameters() if run.backward else []
    upstream = torch.randn_like(output) if run.backward else None

    def call():
        result = function(**operands)
        return torch.autograd.grad(result, sources, upstream) if run.backward else result

    start = machine.clock()
    gradients = call()
    seconds = machine.clock() - start
    if benchmark.disabled:
        return
    if case.shows_errors:
        benchmark.extra_info["error"] = float(case.error(output, case.trusted(**operands)))
    else:
        _check(case, run, operands, output, gradients, upstream)
    del gradients
    results = output.nbytes + sum(each.nbytes for each in sources)
    flops = case.flops and run.who == "ours" and not run.backward and case.flops(run.batch)
    with jobs.alone():
        metadata = _time(benchmark, case, run, function, call, seconds)
        if flops:
            moved = results + sum(each.nbytes for each in operands.values())
            gemm_dtype = getattr(torch, getattr(case, "precision", run.dtype))
            gemm_dtype = gemm_dtype if gemm_dtype.is_floating_point else torch.float32
            metadata["roofline"] = machine.roofline_seconds(flops, moved, run.device, gemm_dtype)
    benchmark.extra_info.update(run._asdict(), **metadata, results=results)


def _time(benchmark, case, run, function, call, seconds):
    """`seconds` are those of a first call."""
    if seconds < 0.5 or run.device == "cuda" or run.who == "compiled":
        seconds = machine.median_seconds(call, rounds=3 if run.device == "cuda" else 1)
    calls = max(1, min(20, int(0.004 / seconds)))
    budget = 0.04 if run.device == "cuda" else 1.0
    benchmark.group = run.work
    rounds = max(3, min(100, int(budget / seconds / calls)))
    benchmark.pedantic(call, rounds=rounds, iterations=calls)
    getattr(function, "release", lambda: None)()  # Memory that it keeps would be used unseen.
    metadata = {"peak": machine.peak_bytes(call, run.device)}
    if run.device == "cuda" and case.can_be_captured:
        metadata["graph"] = machine.graph_seconds(call, calls)
    return metadata
