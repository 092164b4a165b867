"""Makes a plan for each shape of input, and picks the way to run it."""

import collections
import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from pano_kernels.inference import passes
from pano_kernels.inference.constants import Constants
from pano_kernels.inference.cuda_graphs import CudaGraph
from pano_kernels.inference.graph import Options
from pano_kernels.inference.plan import Arena, Plan, isolated
from pano_kernels.inference.signature import PLAIN_TYPES, Placeholder
from pano_kernels.inference.snapshot import tensors_of
from pano_kernels.ops._core import backends, native

_MOST_PLANS = 16


def why_unfused(tensors: Sequence[Tensor] | Sequence[Placeholder]) -> str | None:
    if others := {x.device.type for x in tensors} - {"cpu"}:
        return f"the fused kernels take no {others.pop()} tensors"
    failure = native.load_failure("cpu")
    return failure and f"the CPU kernels are unavailable: {failure}"


def _is_watched() -> bool:
    """Whether something wants to see each op, or to choose its backend."""
    return (
        backends.requested() not in (backends.AUTO, "cpu")
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._autograd._profiler_enabled()
    )


class Engine:
    """Serves a module that no longer changes. Any number of threads may call it."""

    def __init__(self, module: nn.Module, options: Options, cuda_graphs: bool) -> None:
        self._module, self._options, self._constants = module, options, Constants()
        for each in tensors_of(module):
            self._constants.own(each)
        self._plans: collections.OrderedDict[object, Plan] = collections.OrderedDict()
        self._lock, self._planning = threading.Lock(), threading.Lock()
        self._uses_cuda_graphs = cuda_graphs
        self.release_memory()

    def release_memory(self) -> None:
        self._idle: list[Arena] = []
        self._cuda_graph = CudaGraph()

    def plan(self, leaves: Sequence[Any], structure: pytree.TreeSpec) -> Plan:
        """For a call's flattened args and kwargs."""
        leaves = [Placeholder.of(x) if isinstance(x, Tensor) else x for x in leaves]
        for each in leaves:
            if not isinstance(each, (Placeholder, *PLAIN_TYPES)):
                raise TypeError(
                    "an optimized module takes tensors, numbers and strings, also in tuples, lists "
                    f"and dicts; got a {type(each).__name__}"
                )
        key = repr(structure), *leaves, *map(type, leaves)
        if plan := self._known(key):
            return plan
        with self._planning:
            if not (plan := self._known(key)):
                unfused = why_unfused([x for x in leaves if isinstance(x, Placeholder)])
                inputs, chosen = (
                    pytree.tree_unflatten(leaves, structure),
                    passes.simplify if unfused else passes.fuse,
                )
                plan = isolated(
                    lambda: Plan(self._module, inputs, self._constants, self._options, chosen)
                )
                with self._lock:
                    self._plans[key] = plan
                    if len(self._plans) > _MOST_PLANS:
                        self._plans.popitem(last=False)
        return plan

    def _known(self, key: object) -> Plan | None:
        with self._lock:
            if key in self._plans:
                self._plans.move_to_end(key)
            return self._plans.get(key)

    @torch.no_grad()
    def run(self, plan: Plan, inputs: Sequence[Tensor]) -> list[Tensor]:
        casts = torch._C._is_any_autocast_enabled()
        with torch._C._DisableAutocast() if casts else contextlib.nullcontext():
            if self._uses_cuda_graphs and all(x.is_cuda for x in inputs):
                return self._cuda_graph(plan.replay, inputs)
            if why_unfused(inputs) or _is_watched():
                return plan.replay(inputs)
            with self._lock:
                arena = idle.pop() if (idle := self._idle) else Arena()
            try:
                return arena.run(plan, inputs)
            finally:
                idle.append(arena)
