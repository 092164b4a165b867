"""What the suites need to know of a piece of work, and the parts that its kinds share."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch

import pano_kernels as pk

_TOLERANCE = {"float32": 2e-3, "float16": 2e-2, "bfloat16": 5e-2, "uint8": 2e-3}


class Contender(NamedTuple):
    """One way to do the work. `prepare(operands)` gives a function of those keyword operands."""

    prepare: Callable
    devices: tuple[str, ...] = ("cpu", "cuda")
    backward: bool = True
    dtypes: tuple[str, ...] | None = None  # any


def plain(function, devices=("cpu", "cuda")):
    return Contender(lambda operands: function, devices)


def compiled(function, devices=("cpu", "cuda")):
    def prepare(operands):
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, dynamic=False)

    return Contender(prepare, devices)


def compiled_with_graphs(function, context=contextlib.nullcontext):
    """`torch.compile` with CUDA graphs. It is called in `context`, which it cannot trace."""
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    fast = torch.compile(function, fullgraph=True, dynamic=False, mode="reduce-overhead")

    def run(**operands):
        torch.compiler.cudagraph_mark_step_begin()
        with context():
            result = fast(**operands)
        assert not counters["inductor"]["cudagraph_skips"], "it runs without CUDA graphs"
        return result

    return run


def on_backend(name, function):
    """One of our GPU backends, where another would be chosen."""

    def run(**operands):
        with pk.use_backend(name):
            return function(**operands)

    return plain(run, ("cuda",))


class Case:
    """A subclass gives `draw`, `contenders`, `trusted` (which they must match) and any `flops`."""

    inexact = ()  # (contender, type) pairs that are timed although their results are wrong

    # Random weights amplify int8's rounding, so there each contender's error is shown, not bounded.
    shows_errors = False

    flops = None
    only_backward = False
    can_be_captured = True  # in a CUDA graph
    # What cuDNN's default, TF32, may add to the errors of the output and of the gradients.
    tf32_errors = (0, 0)

    def tolerance(self, dtype):
        return _TOLERANCE[dtype]

    def gradient_tolerance(self, dtype):
        """A sample that rounds across a pixel's edge, or a value across 0, gets another slope."""
        return max(2e-2, 2 * self.tolerance(dtype))

    def parameters(self):
        return []

    def error(self, output, expected):
        if expected.is_floating_point():
            return (output - expected).norm() / expected.norm()
        return (output != expected).float().mean()

    def operands(self, batch=1, device="cpu", dtype=torch.float32, layout="nchw"):
        generator = torch.Generator(device).manual_seed(0)
        values = self.draw(
            batch, lambda *shape: torch.randn(shape, generator=generator, device=device)
        )
        for name, each in values.items():
            if layout == "nhwc" and each.dim() == 4 and name not in ("weight", "coords"):
                each = each.contiguous(memory_format=torch.channels_last)
            values[name] = each.to(dtype) if each.is_floating_point() and name != "coords" else each
        return values
